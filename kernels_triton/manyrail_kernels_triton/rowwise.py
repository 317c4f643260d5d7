"""Norms, activations and RoPE."""

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton import rowwise_kernels as kernels
from manyrail_kernels_triton.launch import ceil_div, launcher_of


def place(tensor: Tensor, context: sdk.OpContext, dtype: torch.dtype = torch.float32) -> Tensor:
    """A dense copy on the device."""
    return tensor.to(context.device, dtype, copy=True, memory_format=torch.contiguous_format)


class _Normalizer:
    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._launch, self._width = launcher_of(context), len(weights.weight)
        self._tile = self._launch.table.whole_rows(self._width)
        self._weight = place(weights.weight, context)
        self._bias = None if weights.bias is None else place(weights.bias, context)
        self._eps, self._centred = weights.eps, weights.kind == "layer"

    def apply(self, x: Tensor, residual: Tensor | None) -> Tensor:
        out, num_rows = x.new_empty(x.shape), x.numel() // self._width
        self._launch(
            kernels.norm,
            (ceil_div(num_rows, self._tile.rows),),
            self._tile,
            *(x, x.stride(0), residual, 0 if residual is None else residual.stride(0)),
            *(self._weight, self._bias, out, num_rows, self._eps),
            HEADS=num_rows // len(x),
            WIDTH=self._width,
            CENTRED=self._centred,
        )
        return out


class _Rotator:
    def __init__(self, context: sdk.OpContext, table: Tensor, norm: sdk.NormWeights | None) -> None:
        if norm is not None and (norm.kind != "rms" or norm.bias is not None):
            raise sdk.Unsupported("only an RMS norm without a bias is fused with RoPE")
        self._launch, self._table = launcher_of(context), table
        self._tile = self._launch.table.whole_rows(table.shape[1] // 2)
        self._weight = place(norm.weight, context) if norm else None
        self._eps = norm.eps if norm else 0.0

    def apply(self, x: Tensor, positions: Tensor) -> Tensor:
        tokens, heads, head_size = x.shape
        out = x.new_empty(x.shape)
        self._launch(
            kernels.rope,
            (ceil_div(tokens * heads, self._tile.rows),),
            self._tile,
            *(x, x.stride(0), positions, self._table, self._weight, out, tokens * heads, self._eps),
            HEADS=heads,
            HALF=head_size // 2,
        )
        return out


class Norm(sdk.Norm):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = _Normalizer(context, weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm.apply(x, None)


class AddNorm(sdk.AddNorm):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = _Normalizer(context, weights)

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self._norm.apply(x, residual), residual


class Activation(sdk.Activation):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationKind, gated: bool) -> None:
        self._launch, self._kind, self._gated = launcher_of(context), kind, gated

    def __call__(self, x: Tensor) -> Tensor:
        width = x.shape[1] // 2 if self._gated else x.shape[1]
        out, tile = x.new_empty(len(x), width), self._launch.table.along_rows(width, warps=4)
        self._launch(
            kernels.activation,
            (ceil_div(len(x), tile.rows), ceil_div(width, tile.columns)),
            tile,
            *(x, x.stride(0), out, len(x)),
            WIDTH=width,
            KIND=self._kind,
            GATED=self._gated,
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
