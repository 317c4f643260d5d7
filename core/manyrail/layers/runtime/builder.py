"""Loads one rank's shard of each layer's weights, and builds the layer on the platform's ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.checkpoints.projection import Projection, merge_projections
from manyrail.checkpoints.rope_config import MropeAxis, RopeConfig
from manyrail.checkpoints.weights import Weights
from manyrail.layers.image_tokens import StepImages
from manyrail.layers.runtime import vocabulary
from manyrail.layers.runtime.lora import LoraLayers, LoraShard
from manyrail.layers.runtime.ngram_hash import NgramHash
from manyrail.layers.runtime.op_factory import Layer, OpFactory
from manyrail.layers.runtime.rope_table import (
    build_cos_sin_cache,
    build_grid_tables,
    inverse_frequencies,
)
from manyrail.layers.runtime.soft_cap import soft_cap
from manyrail.layers.runtime.tensor_parallel import TensorParallelGroup
from manyrail.layers.sharding import Shard, Split, slice_length


class CacheScales(NamedTuple):
    """What an FP8 cache's keys and values are multiplied by, to give the true ones."""

    key: float
    value: float


@dataclass(frozen=True, kw_only=True)
class LayerBuilder:
    """All that a module needs to load: the weights, the platform's ops and this rank's place."""

    weights: Weights
    build_op: sdk.OpBuilder
    """Builds the platform's best kernel for an op."""
    device: torch.device
    dtype: torch.dtype
    """The activations' dtype."""
    cache_dtype: torch.dtype
    block_size: int
    max_model_len: int
    shard: Shard = field(default_factory=Shard)
    tp_group: TensorParallelGroup = field(default_factory=TensorParallelGroup)
    round_inputs: bool = False
    """Whether quantized layers may quantize their activations. See `sdk.QuantizedWeights`."""
    lora_layers: LoraLayers | None = None
    """None unless LoRA is enabled."""
    computes_on_host: bool = False
    """The platform's `Capabilities.computes_on_host`."""
    max_tensor_bytes: int | None = None
    """The platform's `Limits.tensor_bytes`."""
    step_images: StepImages = field(default_factory=StepImages)
    with_lm_head: bool = True
    """False for a pooling model."""
    on_layer_loaded: Callable[[], object] = lambda: None
    """A model calls this after each of its layers."""
    _cos_sin_caches: dict[RopeConfig, Tensor] = field(default_factory=dict)
    _grid_caches: dict[RopeConfig, list[Tensor]] = field(default_factory=dict)

    @cached_property
    def ops(self) -> OpFactory:
        return OpFactory(self.build_op, self.device, self.max_tensor_bytes)

    @property
    def soft_cap(self) -> Callable[[Tensor, float], Tensor]:
        return partial(soft_cap, computes_on_host=self.computes_on_host)

    @property
    def ngram_hash(self) -> Callable[..., NgramHash]:
        return partial(NgramHash, device=self.device)

    def host_tensor(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def cos_sin_cache(self, rope: RopeConfig) -> Tensor:
        """RoPE's table, on the device. Layers with equal tables share one."""
        rope = replace(rope, interleaved=False, mrope_axes=())  # neither changes the table
        if rope not in self._cos_sin_caches:
            table = build_cos_sin_cache(self.max_model_len, rope)
            self._cos_sin_caches[rope] = table.to(self.device)
        return self._cos_sin_caches[rope]

    def grid_cos_sin_caches(self, rope: RopeConfig) -> list[Tensor]:
        """The tables for rows and for columns: see `GridRope`."""
        if rope not in self._grid_caches:
            frequencies = inverse_frequencies(rope, self.max_model_len)
            self._grid_caches[rope] = self.grid_tables(frequencies, rope.mrope_axes, rope.head_size)
        return self._grid_caches[rope]

    def grid_tables(
        self, frequencies: Sequence[float], axes: Sequence[MropeAxis], head_size: int
    ) -> list[Tensor]:
        return [table.to(self.device) for table in build_grid_tables(frequencies, axes, head_size)]

    def load_cache_scales(self, attention_path: str) -> CacheScales | None:
        """The checkpoint's scales for a layer, if it has any and the cache is FP8."""
        if self.cache_dtype != torch.float8_e4m3fn:
            return None
        scales = self.weights.load_cache_scales(attention_path)
        return None if scales is None else CacheScales(*scales)

    def load_embedding_and_lm_head(
        self, vocab_size: int, hidden_size: int, tied: bool
    ) -> tuple[Layer | None, Layer | None]:
        """The embedding, on the first pipeline stage only, and the LM head, on the last."""
        return vocabulary.load_embedding_and_lm_head(self, vocab_size, hidden_size, tied)

    def load_column_parallel(
        self, input_size: int, outputs: Mapping[str, Split], bias: bool, fused_path: str | None
    ) -> list[Projection]:
        """Loads this rank's output features of each projection, by path, and merges them.

        `fused_path` is the single module that holds them all, in a checkpoint that has one.
        """
        fused = None
        if fused_path is not None:
            fused_size = sum(split.size for split in outputs.values())
            fused = self.load_linear(fused_path, fused_size, input_size, bias)

        projections = []
        offset = 0
        for path, split in outputs.items():
            rows = split.local(self.shard)
            if fused is None:
                projection = self.load_linear(path, split.size, input_size, bias, rows)
            else:
                projection = fused.select_outputs(slice(offset + rows.start, offset + rows.stop))
            order = self._row_order(split)
            projections.append(projection if order is None else projection.select_outputs(order))
            offset += split.size
        return merge_projections(projections)

    def load_linear(
        self,
        path: str,
        output_size: int,
        input_size: int,
        bias: bool = False,
        rows: slice | None = None,
    ) -> Projection:
        """Loads a linear layer's weight and bias: all of its output features, or only `rows`."""
        if rows is None or slice_length(rows) == output_size:
            rows = slice(None)
            projection = self.weights.load_projection(path, output_size, input_size)
        else:
            projection = self.weights.load_rows(path, output_size, input_size, rows)
        projection = projection.with_round_inputs(self.round_inputs)
        if bias:
            full_bias = self.weights.load(f"{path}.bias", output_size)
            projection = projection.with_bias(full_bias[rows])
        return projection

    def dense_linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        """A linear layer of these host tensors, which is never quantized."""
        return self.ops.linear([Projection(sdk.LinearWeights(weight, bias))])

    def load_float32(self, name: str, split: Split, *shape: int) -> Tensor:
        """Loads this rank's rows of a small parameter of shape `[split.size, *shape]`."""
        return self.weights.load_float32(name, split.size, *shape)[list(split.rows(self.shard))]

    def with_lora(self, linear: Layer, inputs: Split, outputs: Mapping[str, Split]) -> Layer:
        """Adds LoRA, if it is enabled, to a layer that merges these projections."""
        if self.lora_layers is None:
            return linear
        input_slice = inputs.local(self.shard)
        shards = [
            LoraShard(path, input_slice, split.local(self.shard), self._row_order(split))
            for path, split in outputs.items()
        ]
        return self.lora_layers.wrap(self.build_op, linear, shards)

    def _row_order(self, split: Split) -> Tensor | None:
        order = split.row_order(self.shard)
        return None if order is None else torch.tensor(order, device="cpu")
