"""Quantized layers in plain torch. They decode a slice of the weight for each product."""

import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail.reference.fp8 import Fp8Decoder

_DECODED_VALUES = 1 << 22  # at a time


class Matrix:
    """Quantized weights on a device."""

    def __init__(self, weights: sdk.QuantizedWeights, device: torch.device) -> None:
        def place(tensor: Tensor) -> Tensor:  # the original may be a view of a mapped file
            return tensor.clone(memory_format=torch.contiguous_format).to(device)

        self._layout, self._group_size = weights.layout, weights.group_size
        self.outputs, self.inputs = weights.shape
        self._codes = place(weights.codes.view(torch.int8))  # a type that every device has
        self._scales = place(weights.scales)
        self._offsets = None if weights.offsets is None else place(weights.offsets)
        self._decode_fp8 = Fp8Decoder(device)

    def rows(self, ids: Tensor) -> Tensor:
        """Those outputs' weights, in float32."""
        values = self._decode(self._codes.index_select(0, ids)) * self._spread(self._scales, ids)
        return values if self._offsets is None else values + self._spread(self._offsets, ids)

    def _decode(self, codes: Tensor) -> Tensor:
        if self._layout == "fp8":
            return self._decode_fp8(codes)
        if self._layout == "int4":
            codes = torch.stack([codes & 15, codes >> 4 & 15], dim=-1).flatten(1) - 8
        return codes.float()

    def _spread(self, by_group: Tensor, ids: Tensor) -> Tensor:
        chosen = by_group.index_select(0, ids).float().unsqueeze(-1)
        return chosen.expand(-1, -1, self._group_size).flatten(1)[:, : self.inputs]


class QuantizedLinear(sdk.QuantizedLinear):
    capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.QuantizedWeights) -> None:
        self.matrix = matrix = Matrix(weights, context.device)
        outputs = torch.arange(matrix.outputs).to(context.device)
        self._slices = outputs.split(max(1, _DECODED_VALUES // matrix.inputs))
        bias = weights.bias
        self._bias = None if bias is None else bias.to(torch.float32, copy=True).to(context.device)

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.float()
        y = torch.cat([functional.linear(wide, self.matrix.rows(ids)) for ids in self._slices], 1)
        return (y if self._bias is None else y + self._bias).to(x.dtype)


class QuantizedTable(sdk.QuantizedTable):
    capturable = True

    def __init__(self, context: sdk.OpContext, table: sdk.QuantizedWeights) -> None:
        self._head = QuantizedLinear(context, table)
        self._dtype = context.dtype

    def embed(self, ids: Tensor) -> Tensor:
        return self._head.matrix.rows(ids).to(self._dtype)

    def project(self, x: Tensor) -> Tensor:
        return self._head(x)
