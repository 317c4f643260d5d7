"""A linear layer's weights, packed into the panels of csrc/dense.cpp or csrc/quantized.h."""

import ctypes

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.activation import ActivationFunction, activation_function
from manyrail_kernels_cpu.arithmetic import ceil_div, round_up
from manyrail_kernels_cpu.code_storage import narrowest_storage
from manyrail_kernels_cpu.native import (
    INT16_GROUPS,
    LAYOUT_CODES,
    SCALE_CODES,
    Float32Vector,
    checked_data_ptr,
    dtype_code,
    empty_float32,
    get_runtime,
    strided_rows,
)
from manyrail_kernels_cpu.scale_storage import smallest_scales

_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CODE_DTYPES = {
    "int4": torch.uint8,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
    "mxfp4": torch.uint8,
    "nvfp4": torch.uint8,
}
_VALUES_PER_READ = 1 << 20  # of streamed weights: few enough to stay in the CPU's cache
_WIDEST_PANEL = 32

LAYOUT_FEATURES: tuple[sdk.Feature, ...] = ("mxfp4", "nvfp4")
Weights = sdk.LinearWeights | sdk.QuantizedWeights | sdk.StreamedWeights


class PackedLayer(ctypes.Structure):
    """The C++ struct of this name, field for field: see csrc/layer.h."""

    _fields_ = (
        ("packed", ctypes.c_int64),
        ("bias", ctypes.c_int64),
        ("columns", ctypes.c_int64),
        ("depth", ctypes.c_int64),
        ("dtype", ctypes.c_int64),
        ("gated", ctypes.c_int64),
        ("activation", ActivationFunction),
        ("group_size", ctypes.c_int64),
        ("scale_dtype", ctypes.c_int64),
        ("has_offsets", ctypes.c_int64),
        ("code_shift", ctypes.c_int64),
        ("quantize_inputs", ctypes.c_int64),
        ("row_scales", ctypes.c_int64),
        ("codebook", ctypes.c_int8 * 16),
    )


class PackedMatrix:
    """A weight matrix, packed once at load for the GEMM kernels.

    With an `activation` f, they are an MLP's merged gate and up projection, and `multiply` returns
    `f(x @ W_gate) * (x @ W_up)`, or `f(x @ W_up)` if f is not gated. With `allow_int16`, that is
    the only method that may be called.
    """

    def __init__(
        self,
        context: sdk.OpContext,
        weights: Weights,
        activation: sdk.ActivationSpec | sdk.Ungated | None = None,
        allow_int16: bool = False,
    ) -> None:
        self._runtime = get_runtime(context)
        matrix = weights.weight if isinstance(weights, sdk.LinearWeights) else weights
        num_rows, self.in_features = matrix.shape
        if self.in_features == 0:
            raise sdk.Unsupported("a matrix with no input features")
        gated = activation is not None and not isinstance(activation, sdk.SquaredRelu | sdk.Ungated)
        self.out_features = num_rows // 2 if gated else num_rows
        self._num_rows = num_rows
        self._bias = Float32Vector(weights.bias, num_rows)
        self.layer = PackedLayer(
            bias=self._bias.data_ptr,
            columns=self.out_features,
            depth=self.in_features,
            gated=gated,
            activation=activation_function(activation),
        )
        self._layer_ptr = ctypes.addressof(self.layer)
        if isinstance(weights, sdk.LinearWeights):
            self._pack_dense(context, weights.weight.contiguous(), allow_int16)
        elif isinstance(weights, sdk.StreamedWeights):
            self._pack_streamed(weights)
        else:
            self._allocate_quantized(weights, weights.codes, weights.round_inputs)
            self._pack_columns(range(self.out_features), weights)

    def multiply(self, x: Tensor) -> Tensor:
        runtime = self._runtime
        x_ptr, num_rows, x_stride = strided_rows(x, self.in_features)
        out = empty_float32(num_rows, self.out_features)
        runtime.library.linear(
            runtime.num_threads, self._layer_ptr, x_ptr, num_rows, x_stride, out.data_ptr()
        )
        return out

    def embedding_lookup(self, ids: Tensor) -> Tensor:
        """The weights' rows for these token ids, as float32."""
        runtime = self._runtime
        num_tokens = ids.numel()
        out = empty_float32(num_tokens, self.in_features)
        ids_ptr = checked_data_ptr(ids, torch.int32, num_tokens)
        if not runtime.library.embed(
            runtime.num_threads, self._layer_ptr, ids_ptr, num_tokens, out.data_ptr()
        ):
            raise IndexError(f"an id lies outside the table's {self.out_features} rows")
        return out

    def _pack_dense(self, context: sdk.OpContext, weight: Tensor, allow_int16: bool) -> None:
        if weight.dtype not in _FLOAT_DTYPES:
            raise sdk.Unsupported(f"weights of type {weight.dtype}")
        library = self._runtime.library
        self.layer.dtype = dtype_code(context, weight.dtype)
        pack = library.pack_dense
        if allow_int16 and library.has_int16_dots():
            self.layer.dtype = INT16_GROUPS
            pack = library.pack_int16
            weight = weight.float()
        self._allocate()
        weight_ptr = checked_data_ptr(weight, weight.dtype, *weight.shape)
        pack(self._runtime.num_threads, self._layer_ptr, weight_ptr)

    def _pack_streamed(self, weights: sdk.StreamedWeights) -> None:
        """Reads and packs a few panels at a time."""
        possible_codes = torch.tensor([weights.code_values], dtype=torch.int8, device="cpu")
        self._allocate_quantized(weights.template, possible_codes, weights.round_inputs)
        all_rows = range(self._num_rows)
        all_columns = range(self.out_features)
        projections = [all_rows[start:] for start in all_rows[:: self.out_features]]  # gate, up
        values_per_column = len(projections) * self.in_features
        step = round_up(ceil_div(_VALUES_PER_READ, values_per_column), _WIDEST_PANEL)
        for start in all_columns[::step]:
            columns = all_columns[start : start + step]
            rows = [projection[columns.start : columns.stop] for projection in projections]
            self._pack_columns(columns, weights.read(rows))

    def _allocate_quantized(
        self, template: sdk.QuantizedWeights, codes: Tensor, round_inputs: bool
    ) -> None:
        """Chooses and allocates the storage for weights of `template`'s format with such codes."""
        layer = self.layer
        scaling = smallest_scales(template)
        storage = narrowest_storage(template.layout, codes, scaling.group_size)
        layer.dtype = LAYOUT_CODES[storage.layout]
        layer.codebook[: len(storage.codebook)] = storage.codebook
        layer.group_size = scaling.group_size
        scale_dtype = None if scaling.scales is None else scaling.scales.dtype
        layer.scale_dtype = SCALE_CODES[scale_dtype]
        layer.has_offsets = scaling.offsets is not None
        layer.code_shift = template.code_shift
        layer.quantize_inputs = round_inputs
        if scaling.row_scales is not None:
            self._row_scales = empty_float32(self._num_rows)
            layer.row_scales = self._row_scales.data_ptr()
        self._allocate()

    def _pack_columns(self, columns: range, weights: sdk.QuantizedWeights) -> None:
        """Packs the rows of these output features, the first of which starts a panel."""
        part = PackedLayer.from_buffer_copy(self.layer)
        part_ptr = ctypes.addressof(part)
        part.columns = columns.start
        part.packed += self._runtime.library.packed_bytes(part_ptr)
        part.columns = len(columns)

        num_rows = self._num_rows // self.out_features * len(columns)
        in_features = self.in_features
        scaling = smallest_scales(weights)
        scale_dtype = None if scaling.scales is None else scaling.scales.dtype
        if scaling.row_scales is not None:
            by_column = self._row_scales.view(-1, self.out_features)
            by_column[:, columns.start : columns.stop] = scaling.row_scales.view(-1, len(columns))

        alive = []

        def address(tensor: Tensor | None, dtype: torch.dtype | None, row_size: int) -> int:
            if tensor is None or dtype is None:
                return 0
            alive.append(tensor.contiguous())
            return checked_data_ptr(alive[-1], dtype, num_rows, row_size)

        num_groups = ceil_div(in_features, scaling.group_size)
        num_super_blocks = ceil_div(in_features, sdk.SuperBlocks.SIZE)
        self._runtime.library.pack_quantized(
            self._runtime.num_threads,
            part_ptr,
            address(weights.codes, _CODE_DTYPES[weights.layout], weights.codes.shape[1]),
            address(scaling.scales, scale_dtype, num_groups),
            address(scaling.offsets, scale_dtype, num_groups),
            address(scaling.coarse_scales, torch.float16, num_super_blocks),
            address(scaling.coarse_offsets, torch.float16, num_super_blocks),
        )

    def _allocate(self) -> None:
        num_bytes = self._runtime.library.packed_bytes(self._layer_ptr)
        self._packed = self._runtime.arena.allocate(num_bytes)
        self.layer.packed = self._packed.data_ptr()


class PackedLayerArray:
    """The same projection of every expert or head, as a C array of `PackedLayer`."""

    def __init__(self, matrices: list[PackedMatrix], out_features: int, in_features: int) -> None:
        for matrix in matrices:
            if (matrix.out_features, matrix.in_features) != (out_features, in_features):
                raise ValueError(f"every expert must map {in_features} features to {out_features}")
        self._matrices = matrices  # owns the memory that the array points to
        array_type = PackedLayer * len(matrices)
        self._array = array_type(*(matrix.layer for matrix in matrices))
        self.data_ptr = ctypes.addressof(self._array)
