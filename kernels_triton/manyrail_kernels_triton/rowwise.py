"""Norms, activations and RoPE."""

from functools import cache

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton import rowwise_kernels as kernels
from manyrail_kernels_triton.bound_kernel import BoundKernel
from manyrail_kernels_triton.launch import ceil_div, get_launcher


def copy_to_device(
    tensor: Tensor, context: sdk.OpContext, dtype: torch.dtype = torch.float32
) -> Tensor:
    """A contiguous copy on the device."""
    return tensor.to(context.device, dtype, copy=True, memory_format=torch.contiguous_format)


def _new_output(x: Tensor) -> Tensor:
    """A contiguous tensor like `x`. This takes half the host time of `x.new_empty(x.shape)`."""
    return torch.empty_like(x, memory_format=torch.contiguous_format)


class _NormKernel:
    """RMSNorm or LayerNorm, with an optional fused residual add."""

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        launcher = get_launcher(context)
        width = len(weights.weight)
        config = launcher.table.whole_row_config(width)
        constants = {"WIDTH": width, "SUBTRACT_MEAN": weights.kind == "layer"}

        @cache
        def kernel_for(num_heads: int) -> BoundKernel:
            return launcher.bind(kernels.norm, config, NUM_HEADS=num_heads, **constants)

        self._kernel_for = kernel_for
        self._width = width
        self._weight = copy_to_device(weights.weight, context)
        self._bias = None if weights.bias is None else copy_to_device(weights.bias, context)
        self._eps = weights.eps

    def apply(self, x: Tensor, residual: Tensor | None) -> Tensor:
        out = _new_output(x)
        num_rows = x.numel() // self._width
        kernel = self._kernel_for(num_rows // x.shape[0])
        kernel.launch(
            (ceil_div(num_rows, kernel.block_m),),
            x,
            x.stride()[0],
            residual,
            0 if residual is None else residual.stride()[0],
            self._weight,
            self._bias,
            out,
            num_rows,
            self._eps,
        )
        return out


class _RopeKernel:
    """RoPE of queries and keys, in place and in one launch. It may first normalize each head."""

    def __init__(
        self,
        context: sdk.OpContext,
        table: Tensor,
        query_norm: sdk.NormWeights | None = None,
        key_norm: sdk.NormWeights | None = None,
    ) -> None:
        launcher = get_launcher(context)
        half_head_size = table.shape[1] // 2
        config = launcher.table.whole_row_config(half_head_size)

        @cache
        def kernel_for(num_heads: int, num_kv_heads: int) -> BoundKernel:
            heads = {"NUM_HEADS": num_heads, "NUM_KV_HEADS": num_kv_heads}
            return launcher.bind(kernels.rope, config, HALF_HEAD_SIZE=half_head_size, **heads)

        self._kernel_for = kernel_for
        self._weights = (table, *_head_norm(context, query_norm), *_head_norm(context, key_norm))

    def apply(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        num_tokens, num_heads, _ = query.shape
        num_kv_heads = key.shape[1]
        kernel = self._kernel_for(num_heads, num_kv_heads)
        num_query_tiles = ceil_div(num_tokens * num_heads, kernel.block_m)
        num_key_tiles = ceil_div(num_tokens * num_kv_heads, kernel.block_m)
        kernel.launch(
            (num_query_tiles + num_key_tiles,),
            query,
            query.stride()[0],
            key,
            key.stride()[0],
            positions,
            num_tokens,
            *self._weights,
        )
        return query, key


def _head_norm(context: sdk.OpContext, norm: sdk.NormWeights | None) -> tuple[Tensor | None, float]:
    """The weight and epsilon of the norm that is fused with RoPE, if there is one."""
    if norm is None:
        return None, 0.0
    if norm.kind != "rms" or norm.bias is not None:
        raise sdk.Unsupported("only an RMS norm without a bias is fused with RoPE")
    return copy_to_device(norm.weight, context), norm.eps


class Norm(sdk.Norm):
    """RMSNorm or LayerNorm."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = _NormKernel(context, weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm.apply(x, None)


class AddNorm(sdk.AddNorm):
    """A norm, fused with the residual add before it."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = _NormKernel(context, weights)

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self._norm.apply(x, residual), residual


class GatedNorm(sdk.GatedNorm):
    """An RMSNorm of each group, fused with its gate."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, spec: sdk.GatedNormSpec, weight: Tensor) -> None:
        self._launcher = get_launcher(context)
        self._spec = spec
        self._config = self._launcher.table.whole_row_config(spec.group_size)
        self._weight = copy_to_device(weight, context)

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        spec = self._spec
        out = _new_output(x)
        num_groups = len(self._weight) // spec.group_size
        num_rows = len(x) * num_groups
        self._launcher.launch(
            kernels.gated_norm,
            (ceil_div(num_rows, self._config.block_m),),
            self._config,
            x,
            x.stride(0),
            gate,
            gate.stride(0),
            self._weight,
            out,
            num_rows,
            spec.eps,
            NUM_GROUPS=num_groups,
            WIDTH=spec.group_size,
            ACTIVATION=spec.activation,
            NORM_BEFORE_GATE=spec.norm_before_gate,
        )
        return out


class Activation(sdk.Activation):
    """An activation; if gated, of the first half of each row, times the second half."""

    invariant = capturable = True
    features = frozenset({"sigmoid", "clamped_swiglu", "squared_relu", "up_offset"})

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationSpec, gated: bool) -> None:
        launcher = get_launcher(context)
        constants = _activation_constants(kind)

        @cache
        def kernel_for(width: int) -> BoundKernel:
            config = launcher.table.chunked_row_config(width, num_warps=4)
            return launcher.bind(kernels.activation, config, WIDTH=width, GATED=gated, **constants)

        self._kernel_for = kernel_for
        self._gated = gated

    def __call__(self, x: Tensor) -> Tensor:
        num_rows, input_width = x.shape
        width = input_width // 2 if self._gated else input_width
        out = x.new_empty(num_rows, width)
        kernel = self._kernel_for(width)
        grid = (ceil_div(num_rows, kernel.block_m), ceil_div(width, kernel.block_n))
        kernel.launch(grid, x, x.stride()[0], out, num_rows)
        return out


def _activation_constants(kind: sdk.ActivationSpec) -> dict[str, object]:
    if isinstance(kind, sdk.ClampedSwiglu):
        return {
            "KIND": "clamped_swiglu",
            "ALPHA": kind.alpha,
            "LIMIT": kind.limit,
            "UP_OFFSET": kind.up_offset,
        }
    name = "squared_relu" if isinstance(kind, sdk.SquaredRelu) else kind
    return {"KIND": name, "ALPHA": None, "LIMIT": None, "UP_OFFSET": None}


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
