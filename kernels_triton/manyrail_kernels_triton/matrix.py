"""A weight matrix on the device, dense or quantized, and the launches that read it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton import matmul_kernels as kernels
from manyrail_kernels_triton.bound_kernel import BoundKernel
from manyrail_kernels_triton.launch import LaunchConfig, ceil_div, get_launcher
from manyrail_kernels_triton.quantization import prepare_fp8_weights, storage_dtype
from manyrail_kernels_triton.rowwise import copy_to_device

Weights = sdk.LinearWeights | sdk.QuantizedWeights

_GROUP_MULTIPLE = 16


class ExpertAssignment(NamedTuple):
    """Which expert computes each (token, choice) pair."""

    expert_rows: Tensor  # [experts, tokens]: each row lists its expert's pairs first
    counts: Tensor  # [experts]
    num_pairs: int


class WeightMatrix:
    """One linear layer's weights, or the stacked weights of several experts."""

    def __init__(self, context: sdk.OpContext, layers: Sequence[Weights]) -> None:
        self._launcher = get_launcher(context)
        self._dtype = context.dtype
        first = layers[0]
        self._layout: str | None = None
        if isinstance(first, sdk.QuantizedWeights):
            self._layout = first.layout
            self._group_size = first.group_size
            self._out_features, self._in_features = first.shape
            if self._group_size % _GROUP_MULTIPLE and self._group_size < self._in_features:
                raise sdk.Unsupported(
                    f"groups of {self._group_size}, which is neither a whole row nor a multiple of "
                    f"{_GROUP_MULTIPLE}"
                )
        else:
            self._out_features, self._in_features = first.weight.shape
            self._group_size = self._in_features
        table = self._launcher.table
        element_size = context.dtype.itemsize
        if self._layout:
            # One tile, since the compiler might fuse the dequantization differently for another.
            self._config = self._short_config = table.quantized_matmul[element_size]
        else:
            self._config = table.matmul[element_size]
            self._short_config = table.short_matmul_config(element_size)
        codes, *scales_and_offsets = _stack(context, layers)
        if codes is not None and self._layout == "fp8":
            codes = prepare_fp8_weights(codes, table)
        self._weight_tensors = (codes, *scales_and_offsets)
        biases = [layer.bias for layer in layers if layer.bias is not None]
        if 0 < len(biases) < len(layers):
            raise sdk.Unsupported("only some of the experts have a bias")
        self._bias = copy_to_device(torch.stack(biases), context) if biases else None
        self._dense_kernel = self._bind_matmul(self._config)
        self._short_dense_kernel = self._bind_matmul(self._short_config)

    def multiply(self, x: Tensor, assignment: ExpertAssignment | None = None) -> Tensor:
        """x @ weights.T + bias.

        With an assignment, the result has a row for each (token, expert) pair, and `x` has a row
        for each pair or for each token.
        """
        max_short_rows = self._short_config.block_m
        if assignment is None:
            expert_rows = counts = None
            num_rows = num_tokens = x.shape[0]
            kernel = self._short_dense_kernel if num_rows <= max_short_rows else self._dense_kernel
            num_tiles = ceil_div(num_rows, kernel.block_m)
        else:
            expert_rows, counts, num_rows = assignment
            num_experts, num_tokens = expert_rows.shape
            is_short = num_rows <= num_experts * max_short_rows  # for the average expert
            config = self._short_config if is_short else self._config
            kernel = self._bind_matmul(config, num_experts, pairs_per_row=num_rows // x.shape[0])
            block_m = kernel.block_m
            # A bound from shapes alone, for graph capture: each expert may have a partial tile.
            num_tiles = min(num_rows, (num_rows + num_experts * (block_m - 1)) // block_m)
        out = x.new_empty(num_rows, self._out_features)
        kernel.launch(
            (num_tiles, ceil_div(self._out_features, kernel.block_n)),
            x,
            x.stride()[0],
            *self._weight_tensors,
            self._bias,
            out,
            expert_rows,
            counts,
            num_tokens,
        )
        return out

    def embedding_lookup(self, ids: Tensor) -> Tensor:
        out = ids.new_empty(len(ids), self._in_features, dtype=self._dtype)
        config = self._launcher.table.chunked_row_config(self._in_features, num_warps=4)
        grid = (ceil_div(len(ids), config.block_m), ceil_div(self._in_features, config.block_n))
        self._launcher.launch(
            kernels.embedding_lookup,
            grid,
            config,
            ids,
            *self._weight_tensors,
            out,
            len(ids),
            **self._constants(config.block_n),
        )
        return out

    def _bind_matmul(
        self, config: LaunchConfig, num_experts: int = 1, pairs_per_row: int = 1
    ) -> BoundKernel:
        return self._launcher.bind(
            kernels.matmul,
            config,
            PAIRS_PER_ROW=pairs_per_row,
            NUM_EXPERTS=num_experts,
            NUM_DIES=self._launcher.table.num_dies,
            OUT_FEATURES=self._out_features,
            BLOCK_K=config.block_k,
            **self._constants(config.block_k),
        )

    def _constants(self, block_k: int) -> dict[str, object]:
        is_per_channel = self._group_size >= self._in_features
        scale_span = block_k if is_per_channel else math.gcd(self._group_size, block_k)
        return {
            "LAYOUT": self._layout,
            "IN_FEATURES": self._in_features,
            "GROUP_SIZE": self._group_size,
            "SCALE_SPAN": scale_span,
        }


def _stack(context: sdk.OpContext, layers: Sequence[Weights]) -> list[Tensor | None]:
    """Stacks each of `_weight_tensors` on the device, a layer at a time to spare host memory."""

    def allocate_stack(part: Tensor) -> Tensor:
        dtype = context.dtype if dense else part.dtype
        return torch.empty(len(layers), *part.shape, dtype=dtype, device=context.device)

    dense = isinstance(layers[0], sdk.LinearWeights)
    stacks = [None if part is None else allocate_stack(part) for part in _weight_tensors(layers[0])]
    for index, layer in enumerate(layers):
        for stack, part in zip(stacks, _weight_tensors(layer), strict=True):
            if stack is not None and part is not None:
                stack[index] = part
    return stacks


def _weight_tensors(layer: Weights) -> tuple[Tensor | None, ...]:
    """A layer's codes (or dense weights), scales, offsets and row scales."""
    if isinstance(layer, sdk.LinearWeights):
        return layer.weight, None, None, None
    codes = layer.codes.view(storage_dtype(layer.codes.dtype))
    scales = layer.scales.view(storage_dtype(layer.scales.dtype))
    return codes, scales, layer.offsets, layer.row_scales
