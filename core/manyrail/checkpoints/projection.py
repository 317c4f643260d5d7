"""A linear layer's loaded weights, dense or quantized, and how to slice and merge them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from manyrail.checkpoints.quantized import sharding
from manyrail.checkpoints.quantized.factors import carry_factors
from manyrail.reference.quantized import QuantizedMatrix
from manyrail.sdk import LinearWeights, QuantizedWeights, SuperBlocks


@dataclass(frozen=True)
class Projection:
    """The host tensors of one linear layer, such as `q_proj`, or of an embedding table."""

    weights: LinearWeights | QuantizedWeights
    input_order: Tensor | None = None
    """GPTQ's activation order: the weight's column `i` multiplies input `input_order[i]`.

    Where that is -1, the column is padding, and multiplies zero.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """`(output_size, input_size)`."""
        if isinstance(self.weights, LinearWeights):
            return tuple(self.weights.weight.shape)
        return self.weights.shape

    @property
    def weight_format(self) -> Hashable:
        """A key that is equal for projections that can be merged into one."""
        order = None if self.input_order is None else self.input_order.numpy().tobytes()
        weights = self.weights
        if isinstance(weights, LinearWeights):
            return order, weights.weight.dtype
        tensor_names = tuple(self._tensors())
        return order, weights.layout, weights.group_size, weights.scales.dtype, tensor_names

    def equals(self, other: "Projection") -> bool:
        """Whether both have the same format and the same values."""
        if self.weight_format != other.weight_format:
            return False
        pairs = zip(self._tensors().values(), other._tensors().values(), strict=False)
        return all(torch.equal(ours, theirs) for ours, theirs in pairs)

    def dequantize(self) -> Tensor:
        """Returns the `[outputs, inputs]` weight: in float32, or as it is if it is dense."""
        if isinstance(self.weights, LinearWeights):
            weight = self.weights.weight
        else:
            matrix = QuantizedMatrix(self.weights, torch.device("cpu"))
            weight = matrix.dequantize_rows(torch.arange(matrix.output_size))
        if self.input_order is None:
            return weight
        num_padding = int((self.input_order < 0).sum())  # which sorts first
        return weight[:, self.input_order.argsort()[num_padding:]]

    def select_outputs(self, rows: slice | Tensor) -> "Projection":
        """Returns the projection onto only these output features."""
        return _combine_rows([self], lambda tensors: tensors[0][rows])

    def select_inputs(self, inputs: slice) -> "Projection":
        """Returns the projection from only these input features. Nothing is requantized."""
        if inputs.start == 0 and inputs.stop == self.shape[1]:
            return self
        weights = self.weights
        order = self.input_order
        if isinstance(weights, LinearWeights):
            columns = inputs if order is None else order.argsort()[inputs]
            return Projection(replace(weights, weight=weights.weight[:, columns]))
        if order is None:
            return Projection(sharding.slice_inputs(weights, inputs))
        sliced, new_order = sharding.slice_permuted_inputs(weights, order, inputs)
        return Projection(sliced, new_order)

    def with_bias(self, bias: Tensor | None) -> "Projection":
        return self._with_same_matrix(bias=bias)

    def with_round_inputs(self, round_inputs: bool) -> "Projection":
        """Sets `QuantizedWeights.round_inputs`. A dense projection stays as it is."""
        if isinstance(self.weights, LinearWeights):
            return self
        return self._with_same_matrix(round_inputs=round_inputs)

    def _with_same_matrix(self, **changes: Any) -> "Projection":
        """Changes fields that have no bearing on any weight's value."""
        weights = replace(self.weights, **changes)
        if isinstance(self.weights, QuantizedWeights) and isinstance(weights, QuantizedWeights):
            weights = carry_factors([self.weights], weights, lambda parts: parts[0])
        return replace(self, weights=weights)

    def _tensors(self) -> dict[str, Tensor]:
        """Returns the weights' tensors by field name. Each has one row per output feature."""
        fields = vars(self.weights)
        return {name: value for name, value in fields.items() if isinstance(value, Tensor)}


def merge_projections(projections: Sequence[Projection]) -> list[Projection]:
    """Concatenates adjacent projections of one format along their output features.

    The result is usually one projection, but a GGUF file may mix formats within a layer.
    """
    groups = groupby(projections, key=lambda projection: projection.weight_format)
    return [_concatenate(list(group)) for _, group in groups]


def _concatenate(projections: list[Projection]) -> Projection:
    return projections[0] if len(projections) == 1 else _combine_rows(projections, torch.cat)


def _combine_rows(
    projections: Sequence[Projection], combine: Callable[[list[Tensor]], Tensor]
) -> Projection:
    """Makes one projection from the rows of some of one format, treating every tensor alike."""
    first = projections[0]
    sources: list[Any] = [projection.weights for projection in projections]
    tensors: dict[str, Any] = {
        name: combine([getattr(source, name) for source in sources]) for name in first._tensors()
    }
    weights = replace(first.weights, **tensors)

    def combine_factors(parts: list[SuperBlocks]) -> SuperBlocks:
        coarse = combine([part.coarse for part in parts])
        return SuperBlocks(coarse, combine([part.fine for part in parts]))

    if isinstance(weights, QuantizedWeights):
        weights = carry_factors(sources, weights, combine_factors)
    return replace(first, weights=weights)
