"""A linear layer's weights, packed into the panels that csrc/layer.h describes."""

import ctypes

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.narrow_codes import narrowest_storage
from manyrail_kernels_cpu.native import (
    ACTIVATION_CODES,
    DTYPE_CODES,
    LAYOUT_CODES,
    Vector,
    address,
    dtype_code,
    floats,
    native_of,
    strided_rows,
)

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_CODE_TYPES = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_INTEGER_FIELDS = (
    *("packed", "bias", "columns", "depth", "dtype", "gated", "activation"),
    *("group_size", "scale_dtype", "has_offsets", "round_inputs"),
)


class Layer(ctypes.Structure):
    """As in csrc/layer.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in _INTEGER_FIELDS),
        ("levels", ctypes.c_int8 * 16),
    )


class PackedMatrix:
    """With a `gate`, the two halves of the outputs are interleaved, and come out multiplied."""

    def __init__(
        self,
        context: sdk.OpContext,
        weights: sdk.LinearWeights | sdk.QuantizedWeights,
        gate: sdk.ActivationKind | None = None,
    ) -> None:
        self._native = native_of(context)
        matrix = weights.weight if isinstance(weights, sdk.LinearWeights) else weights
        outputs, self.depth = matrix.shape
        self.columns = outputs // 2 if gate else outputs
        self._bias = Vector(weights.bias, outputs)
        self.layer = Layer(bias=self._bias.address, columns=self.columns, depth=self.depth)
        if gate:
            self.layer.gated, self.layer.activation = True, ACTIVATION_CODES[gate]
        self._address = ctypes.addressof(self.layer)
        if isinstance(weights, sdk.LinearWeights):
            self._pack_dense(context, weights.weight.contiguous())
        else:
            self._pack_quantized(weights)

    def multiply(self, x: Tensor) -> Tensor:
        native, rows = self._native, strided_rows(x, self.depth)
        out = floats(rows[1], self.columns)
        native.library.linear(native.threads, self._address, *rows, out.data_ptr())
        return out

    def look_up(self, ids: Tensor) -> Tensor:
        native, count = self._native, ids.numel()
        out, source = floats(count, self.depth), address(ids, torch.int32, count)
        if not native.library.embed(native.threads, self._address, source, count, out.data_ptr()):
            raise IndexError(f"an id lies outside the table's {self.columns} rows")
        return out

    def _pack_dense(self, context: sdk.OpContext, weight: Tensor) -> None:
        if weight.dtype not in _FLOATS:
            raise sdk.Unsupported(f"weights of type {weight.dtype}")
        self.layer.dtype = dtype_code(context, weight.dtype)
        self._allocate()
        source = address(weight, weight.dtype, *weight.shape)
        self._native.library.pack_dense(self._native.threads, self._address, source)

    def _pack_quantized(self, weights: sdk.QuantizedWeights) -> None:
        layer, (outputs, inputs), scale_dtype = self.layer, weights.shape, weights.scales.dtype
        groups = -(-inputs // weights.group_size)
        layer.group_size = weights.group_size if groups > 1 else inputs + -inputs % 32
        if layer.group_size % 16 or scale_dtype not in (torch.float16, torch.float32):
            raise sdk.Unsupported(f"groups of {weights.group_size} with {scale_dtype} scales")
        storage = narrowest_storage(weights, layer.group_size)
        layer.dtype = LAYOUT_CODES[storage.layout]
        layer.levels[: len(storage.levels)] = storage.levels
        layer.scale_dtype = DTYPE_CODES[scale_dtype]
        layer.has_offsets, layer.round_inputs = weights.offsets is not None, weights.round_inputs
        self._allocate()
        codes, scales = weights.codes.contiguous(), weights.scales.contiguous()
        offsets = None if weights.offsets is None else weights.offsets.contiguous()
        self._native.library.pack_quantized(
            self._native.threads,
            self._address,
            address(codes, _CODE_TYPES[weights.layout], *codes.shape),
            address(scales, scale_dtype, outputs, groups),
            0 if offsets is None else address(offsets, scale_dtype, outputs, groups),
        )

    def _allocate(self) -> None:
        self._packed = self._native.arena.take(self._native.library.packed_bytes(self._address))
        self.layer.packed = self._packed.data_ptr()
