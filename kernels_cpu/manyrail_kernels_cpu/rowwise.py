"""Norms, activations and RoPE."""

import ctypes

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.activation import ACTIVATION_FEATURES, activation_function
from manyrail_kernels_cpu.native import (
    Float32Vector,
    checked_data_ptr,
    empty_float32,
    get_runtime,
    strided_rows,
)


class _NormLayer(ctypes.Structure):
    """Mirrors `NormLayer` in csrc/rowwise.cpp."""

    _fields_ = (
        ("weight", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("subtract_mean", ctypes.c_bool),
        ("eps", ctypes.c_float),
    )


class _NormKernel:
    """RMSNorm or LayerNorm, with an optional fused residual add."""

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._runtime = get_runtime(context)
        self.width = len(weights.weight)
        self._weight = Float32Vector(weights.weight, self.width)
        self._bias = Float32Vector(weights.bias, self.width)
        subtract_mean = weights.kind == "layer"
        self._layer = _NormLayer(
            self._weight.data_ptr, self._bias.data_ptr, subtract_mean, weights.eps
        )
        self.address = ctypes.addressof(self._layer)

    def apply(self, x: Tensor, residual: Tensor | None) -> Tensor:
        runtime = self._runtime
        width = self.width
        x_ptr, num_rows, x_stride = strided_rows(x, width)
        residual_ptr = (
            0 if residual is None else checked_data_ptr(residual, torch.float32, num_rows, width)
        )
        out = empty_float32(num_rows, width)
        runtime.library.norm(
            runtime.num_threads,
            self.address,
            x_ptr,
            num_rows,
            x_stride,
            residual_ptr,
            width,
            out.data_ptr(),
        )
        return out


class _RopeKernel:
    """RoPE of queries and keys in place, with an optional fused norm of each head."""

    def __init__(
        self,
        context: sdk.OpContext,
        table: Tensor,
        query_norm: sdk.NormWeights | None = None,
        key_norm: sdk.NormWeights | None = None,
    ) -> None:
        self._runtime = get_runtime(context)
        self._cos_sin_table = table
        num_positions, self._head_size = table.shape
        table_ptr = checked_data_ptr(table, torch.float32, num_positions, self._head_size)
        self._table_args = (table_ptr, num_positions, self._head_size)
        self._query_norm = self._head_norm(context, query_norm)
        self._key_norm = self._head_norm(context, key_norm)

    def apply(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        num_tokens = len(query)
        if len(key) != num_tokens:
            raise ValueError(f"{len(key)} keys were given for {num_tokens} queries")
        in_range = self._runtime.library.rope(
            self._runtime.num_threads,
            checked_data_ptr(positions, torch.int32, num_tokens),
            num_tokens,
            *self._table_args,
            *self._heads_args(query, self._query_norm),
            *self._heads_args(key, self._key_norm),
        )
        if not in_range:
            raise IndexError(f"a position lies outside the table's {len(self._cos_sin_table)} rows")
        return query, key

    def _head_norm(
        self, context: sdk.OpContext, weights: sdk.NormWeights | None
    ) -> _NormKernel | None:
        if weights is None:
            return None
        norm = _NormKernel(context, weights)
        if norm.width != self._head_size:
            raise ValueError(f"a norm of {norm.width} for heads of {self._head_size}")
        return norm

    def _heads_args(self, x: Tensor, norm: _NormKernel | None) -> tuple[int, ...]:
        num_heads = x.shape[1]
        x_ptr, _, x_stride = strided_rows(x, num_heads, self._head_size)
        return x_ptr, x_stride, num_heads, norm.address if norm else 0


class Norm(sdk.Norm):
    """RMSNorm or LayerNorm."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = _NormKernel(context, weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm.apply(x.flatten(0, -2), None).view(x.shape)


class AddNorm(sdk.AddNorm):
    """A norm, fused with the residual add before it."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = _NormKernel(context, weights)

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual.contiguous()
        return self._norm.apply(x, residual), residual


class GatedNorm(sdk.GatedNorm):
    """An RMSNorm of each group, fused with its gate."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, spec: sdk.GatedNormSpec, weight: Tensor) -> None:
        self._runtime = get_runtime(context)
        self._spec = spec
        self._width = len(weight)
        if self._width % spec.group_size:
            raise ValueError(f"{self._width} features cannot form groups of {spec.group_size}")
        self._weight = Float32Vector(weight, self._width)
        self._function = activation_function(spec.activation)

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        spec = self._spec
        x_ptr, num_rows, x_stride = strided_rows(x, self._width)
        gate_ptr, num_gates, gate_stride = strided_rows(gate, self._width)
        if num_gates != num_rows:
            raise ValueError(f"{num_gates} gates were given for {num_rows} tokens")
        out = empty_float32(num_rows, self._width)
        self._runtime.library.gated_norm(
            self._runtime.num_threads,
            x_ptr,
            num_rows,
            x_stride,
            gate_ptr,
            gate_stride,
            self._width,
            spec.group_size,
            self._weight.data_ptr,
            spec.eps,
            ctypes.addressof(self._function),
            spec.norm_before_gate,
            out.data_ptr(),
        )
        return out


class Activation(sdk.Activation):
    """An activation; if gated, of the first half of each row, times the second half."""

    invariant = capturable = True
    features = ACTIVATION_FEATURES

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationSpec, gated: bool) -> None:
        self._runtime = get_runtime(context)
        self._function = activation_function(kind)
        self._gated = gated and not isinstance(kind, sdk.SquaredRelu)

    def __call__(self, x: Tensor) -> Tensor:
        runtime = self._runtime
        x_ptr, num_rows, x_stride = strided_rows(x, x.shape[-1])
        width = x.shape[-1] // 2 if self._gated else x.shape[-1]
        out = empty_float32(num_rows, width)
        runtime.library.activation(
            runtime.num_threads,
            x_ptr,
            num_rows,
            x_stride,
            width,
            ctypes.addressof(self._function),
            self._gated,
            out.data_ptr(),
        )
        return out


class Rope(sdk.Rope):
    """Rotary position embedding."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._rope = _RopeKernel(context, table)

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rope.apply(query, key, positions)


class QkNormRope(sdk.QkNormRope):
    """RoPE, fused with the per-head norm of queries and keys."""

    invariant = capturable = True

    def __init__(
        self,
        context: sdk.OpContext,
        query_norm: sdk.NormWeights,
        key_norm: sdk.NormWeights,
        table: Tensor,
    ) -> None:
        self._rope = _RopeKernel(context, table, query_norm, key_norm)

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rope.apply(query, key, positions)
