"""Linear layers, sharded over the tensor-parallel ranks as in Megatron-LM, with LoRA."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Self

from manyrail import sdk
from manyrail.checkpoints.model_config import LoraTarget
from manyrail.layers.sharding import Replicated, Shard, Split

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.checkpoints.projection import Projection
    from manyrail.layers.runtime.builder import LayerBuilder


class Parts:
    """Views `[tokens, features]` as consecutive parts, given each one's shape for a token."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes]
        # Heads of one size need only one view, which saves host time in every layer.
        self._head_counts = [shape[0] for shape in shapes]
        head_shapes = {shape[1:] for shape in shapes}
        self._view_shape = None
        if len(head_shapes) == 1:
            self._view_shape = (-1, sum(self._head_counts), *head_shapes.pop())

    @classmethod
    def of(cls, splits: Sequence[Split], shard: Shard) -> Self:
        return cls([shape for split in splits for shape in split.output_shapes(shard)])

    def __call__(self, x: Tensor) -> list[Tensor]:
        if self._view_shape:
            return list(x.view(*self._view_shape).split_with_sizes(self._head_counts, 1))
        parts = x.split_with_sizes(self._sizes, dim=1)
        return [part.view(-1, *shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def divide(self, sizes: Sequence[int]) -> list[Parts]:
        """The parts within each consecutive run of so many features. No part may span two."""
        starts = list(accumulate(self._sizes, initial=0))
        bounds = [starts.index(start) for start in accumulate(sizes, initial=0)]
        return [Parts(self._shapes[first:last]) for first, last in pairwise(bounds)]


class ParallelLinear(sdk.Module, ABC):
    """A linear layer, as the engine sees it when it plans shards and adapters."""

    @property
    @abstractmethod
    def splits(self) -> list[Split]: ...

    @abstractmethod
    def lora_targets(self, path: str) -> dict[str, LoraTarget]:
        """The modules in it that an adapter may target, by their paths."""


class ColumnParallelLinear(ParallelLinear):
    """A linear layer whose output features are split over the ranks.

    `outputs` may name several projections beside this module, such as `q_proj` and `k_proj`, which
    then run as one. `stored_fused` says that the checkpoint has them as one, under its own path.
    `parts` is how to view the outputs, if not as one part for each projection.
    """

    def __init__(
        self,
        input_size: int,
        outputs: Split | Mapping[str, Split],
        bias: bool = False,
        stored_fused: bool = False,
        parts: Sequence[Split] | None = None,
    ) -> None:
        self.input_size = input_size
        self.outputs = outputs
        self.bias = bias
        self.stored_fused = stored_fused
        self._part_splits = parts or self.splits
        self.activation_size = 2 * sum(split.size for split in self.splits)

    @property
    def splits(self) -> list[Split]:
        return list(self._outputs_by_path("").values())

    def lora_targets(self, path: str) -> dict[str, LoraTarget]:
        sizes = {name: split.size for name, split in self._outputs_by_path(path).items()}
        if self.stored_fused:
            return {path: LoraTarget(self.input_size, sizes)}
        return {name: LoraTarget(self.input_size, {name: size}) for name, size in sizes.items()}

    def load(self, builder: LayerBuilder, path: str) -> None:
        projections = self.load_weights(builder, path)
        linears = [builder.ops.linear([projection]) for projection in projections]
        inputs = Replicated(self.input_size)
        outputs = self._outputs_by_path(path)
        self._linear = builder.with_lora(builder.ops.concatenate(linears), inputs, outputs)

        parts = Parts.of(self._part_splits, builder.shard)
        if builder.lora_layers is None:  # `parts` need not copy several results into one
            sizes = [projection.shape[0] for projection in projections]
            self._runs = list(zip(linears, parts.divide(sizes), strict=True))
        else:
            self._runs = [(self._linear, parts)]

    def load_weights(self, builder: LayerBuilder, path: str) -> list[Projection]:
        """This rank's weights: one projection, unless they are stored in different formats."""
        fused_path = path if self.stored_fused else None
        outputs = self._outputs_by_path(path)
        return builder.load_column_parallel(self.input_size, outputs, self.bias, fused_path)

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x)

    def parts(self, x: Tensor) -> list[Tensor]:
        """The result as a view for each part: `[tokens, heads, head_size]` for heads."""
        return [part for linear, parts in self._runs for part in parts(linear(x))]

    def _outputs_by_path(self, path: str) -> dict[str, Split]:
        if isinstance(self.outputs, Split):
            return {path: self.outputs}
        return {sibling(path, name): split for name, split in self.outputs.items()}


class RowParallelLinear(ParallelLinear):
    """A linear layer whose input features are split over the ranks, which sum their results."""

    def __init__(self, inputs: Split, output_size: int, bias: bool = False) -> None:
        self.inputs = inputs
        self.output_size = output_size
        self.bias = bias

    @property
    def splits(self) -> list[Split]:
        return [self.inputs]

    def lora_targets(self, path: str) -> dict[str, LoraTarget]:
        return {path: LoraTarget(self.inputs.size, {path: self.output_size})}

    def load(self, builder: LayerBuilder, path: str) -> None:
        linear = builder.ops.linear([self.load_weights(builder, path)])
        self._linear = builder.with_lora(linear, self.inputs, {path: Replicated(self.output_size)})
        self._tp_group = builder.tp_group

    def load_weights(self, builder: LayerBuilder, path: str) -> Projection:
        whole = builder.load_linear(path, self.output_size, self.inputs.size, self.bias)
        local = whole.select_inputs(self.inputs.local(builder.shard))
        # The ranks' outputs are summed, so only the first adds the bias.
        return local if builder.shard.tp_rank == 0 else local.with_bias(None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._tp_group.all_reduce(self._linear(x))

    def local_output(self, x: Tensor) -> Tensor:
        """This rank's term of the result."""
        return self._linear(x)


def sibling(path: str, name: str) -> str:
    """The path of the module `name` that has the same parent as the one at `path`."""
    parent, dot, _ = path.rpartition(".")
    return f"{parent}{dot}{name}"
