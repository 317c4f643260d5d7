"""A linear layer's loaded weights, dense or quantized, and how to slice and merge them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from manyrail.checkpoints.quantized import sharding, streaming
from manyrail.checkpoints.quantized.factors import have_like_factors, replace_options
from manyrail.checkpoints.rows import concatenate_rows, select_rows, tensors_of
from manyrail.reference.quantized import QuantizedMatrix
from manyrail.sdk import LinearWeights, QuantizedWeights, StreamedWeights


@dataclass(frozen=True)
class Projection:
    """The weights of one linear layer, such as `q_proj`, or of an embedding table."""

    weights: LinearWeights | QuantizedWeights | StreamedWeights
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
    def is_dense(self) -> bool:
        return isinstance(self.weights, LinearWeights)

    @property
    def weight_format(self) -> Hashable:
        """A key that is equal for projections that can be merged into one."""
        order = None if self.input_order is None else self.input_order.numpy().tobytes()
        weights = self.weights
        if isinstance(weights, LinearWeights):
            return order, weights.weight.dtype
        template = streaming.template_of(weights)
        options = template.offsets is None, weights.bias is None
        return order, template.layout, template.group_size, template.scales.dtype, options

    def read(self) -> LinearWeights | QuantizedWeights:
        """Returns the weights as host tensors, reading them if they are streamed."""
        weights: LinearWeights | QuantizedWeights = streaming.read_whole(self.weights)
        return weights

    def equals(self, other: "Projection") -> bool:
        """Whether both have the same format and the same values."""
        if self.weight_format != other.weight_format:
            return False
        ours = tensors_of(self.read()).values()
        theirs = tensors_of(other.read()).values()
        return all(map(torch.equal, ours, theirs))

    def dequantize(self) -> Tensor:
        """Returns the `[outputs, inputs]` weight: in float32, or as it is if it is dense."""
        weights = self.read()
        if isinstance(weights, LinearWeights):
            weight = weights.weight
        elif weights.codes.is_meta:  # `WeightShapes` has no values to decode
            weight = torch.empty(self.shape, dtype=torch.float32, device="meta")
        else:
            matrix = QuantizedMatrix(weights, torch.device("cpu"))
            weight = matrix.dequantize_rows(torch.arange(matrix.output_size))
        if self.input_order is None:
            return weight
        num_padding = int((self.input_order < 0).sum())  # which sorts first
        return weight[:, self.input_order.argsort()[num_padding:]]

    def select_outputs(self, rows: slice | Tensor) -> "Projection":
        """Returns the projection onto only these output features."""
        if isinstance(self.weights, StreamedWeights):
            return replace(self, weights=streaming.select_outputs(self.weights, rows))
        return replace(self, weights=select_rows(self.weights, rows))

    def select_inputs(self, inputs: slice) -> "Projection":
        """Returns the projection from only these input features. Nothing is requantized."""
        if inputs.start == 0 and inputs.stop == self.shape[1]:
            return self
        weights = self.weights
        order = self.input_order
        if isinstance(weights, LinearWeights):
            columns = inputs if order is None else order.argsort()[inputs]
            return Projection(replace(weights, weight=weights.weight[:, columns]))
        if isinstance(weights, StreamedWeights):  # which have no activation order
            return Projection(streaming.slice_inputs(weights, inputs))
        if order is None:
            return Projection(sharding.slice_inputs(weights, inputs))
        sliced, new_order = sharding.slice_permuted_inputs(weights, order, inputs)
        return Projection(sliced, new_order)

    def with_bias(self, bias: Tensor | None) -> "Projection":
        return self._with_options(bias=bias)

    def with_round_inputs(self, round_inputs: bool) -> "Projection":
        """Sets `QuantizedWeights.round_inputs`. A dense projection stays as it is."""
        return self if self.is_dense else self._with_options(round_inputs=round_inputs)

    def _with_options(self, **options: Any) -> "Projection":
        if isinstance(self.weights, QuantizedWeights):
            return replace(self, weights=replace_options(self.weights, **options))
        return replace(self, weights=replace(self.weights, **options))


def merge_projections(projections: Sequence[Projection]) -> list[Projection]:
    """Concatenates adjacent projections of one format along their output features.

    The result is usually one projection, but a GGUF file may mix formats within a layer.
    """
    groups = groupby(projections, key=lambda projection: projection.weight_format)
    return [_concatenate(list(group)) for _, group in groups]


def _concatenate(projections: list[Projection]) -> Projection:
    first = projections[0]
    if len(projections) == 1:
        return first
    streams = [each.weights for each in projections if isinstance(each.weights, StreamedWeights)]
    if len(streams) == len(projections) and have_like_factors([each.template for each in streams]):
        return Projection(streaming.concatenate(streams))
    return replace(first, weights=concatenate_rows([each.read() for each in projections]))
