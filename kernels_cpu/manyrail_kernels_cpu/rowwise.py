"""Norms, activations and RoPE."""

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.native import (
    ACTIVATION_CODES,
    Vector,
    address,
    floats,
    native_of,
    strided_rows,
)


class _Normalizer:
    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._native = native_of(context)
        self.width = len(weights.weight)
        self._vectors = Vector(weights.weight, self.width), Vector(weights.bias, self.width)
        self.arguments = (*(v.address for v in self._vectors), weights.kind == "layer", weights.eps)

    def apply(self, x: Tensor, residual: Tensor | None) -> Tensor:
        native, width, rows = self._native, self.width, strided_rows(x, self.width)
        total = 0 if residual is None else address(residual, torch.float32, rows[1], width)
        out = floats(rows[1], width)
        native.library.norm(native.threads, *rows, total, width, *self.arguments, out.data_ptr())
        return out


class _Rotator:
    def __init__(self, context: sdk.OpContext, table: Tensor, norm: sdk.NormWeights | None) -> None:
        self._native, self._table = native_of(context), table
        num_positions, self._head_size = table.shape
        self._norm = None if norm is None else _Normalizer(context, norm)
        if self._norm and self._norm.width != self._head_size:
            raise ValueError(f"a norm of {self._norm.width} for heads of {self._head_size}")
        self._arguments = (
            address(table, torch.float32, num_positions, self._head_size),
            num_positions,
            *(self._norm.arguments if self._norm else (0, 0, False, 0.0)),
        )

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        native, heads = self._native, (x.shape[1], self._head_size)
        rows = strided_rows(x, *heads)
        where = address(positions, torch.int32, rows[1])
        if not native.library.rope(native.threads, *rows, *heads, where, *self._arguments):
            raise IndexError(f"a position lies outside the table's {len(self._table)} rows")
        return x


class Norm(sdk.Norm):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = _Normalizer(context, weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm.apply(x.flatten(0, -2), None).view(x.shape)


class AddNorm(sdk.AddNorm):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = _Normalizer(context, weights)

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual.contiguous()
        return self._norm.apply(x, residual), residual


class Activation(sdk.Activation):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationKind, gated: bool) -> None:
        self._native, self._code, self._gated = native_of(context), ACTIVATION_CODES[kind], gated

    def __call__(self, x: Tensor) -> Tensor:
        native, rows = self._native, strided_rows(x, x.shape[-1])
        width = x.shape[-1] // 2 if self._gated else x.shape[-1]
        out = floats(rows[1], width)
        native.library.activation(
            native.threads, *rows, width, self._code, self._gated, out.data_ptr()
        )
        return out


class Rope(sdk.Rope):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._rotator = _Rotator(context, table, None)

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotator.apply(query, positions), self._rotator.apply(key, positions)


class QkNormRope(sdk.QkNormRope):
    invariant = capturable = True

    def __init__(
        self,
        context: sdk.OpContext,
        query_norm: sdk.NormWeights,
        key_norm: sdk.NormWeights,
        table: Tensor,
    ) -> None:
        self._query = _Rotator(context, table, query_norm)
        self._key = _Rotator(context, table, key_norm)

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._query.apply(query, positions), self._key.apply(key, positions)
