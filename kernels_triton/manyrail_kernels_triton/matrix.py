"""Weights on the device, dense or quantized, and the launches that read them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton import matmul_kernels as kernels
from manyrail_kernels_triton.launch import ceil_div, launcher_of
from manyrail_kernels_triton.rowwise import place

Weights = sdk.LinearWeights | sdk.QuantizedWeights

_GROUP_MULTIPLE = 16


class Assignment(NamedTuple):
    """Which expert computes each (token, choice) pair."""

    members: Tensor  # [experts, tokens]: each row starts with its expert's pairs
    counts: Tensor  # [experts]
    num_pairs: int


class Matrix:
    """One layer's weights, or those of several experts, one after another."""

    def __init__(self, context: sdk.OpContext, layers: Sequence[Weights]) -> None:
        self._launch, self._dtype, first = launcher_of(context), context.dtype, layers[0]
        self._layout: str | None = None
        if isinstance(first, sdk.QuantizedWeights):
            self._layout, self._group = first.layout, first.group_size
            self._outputs, self._inputs = first.shape
            if self._group % _GROUP_MULTIPLE and self._group < self._inputs:
                raise sdk.Unsupported(
                    f"groups of {self._group}, which is neither a whole row nor a multiple of "
                    f"{_GROUP_MULTIPLE}"
                )
        else:
            self._outputs, self._inputs = first.weight.shape
            self._group = self._inputs
        tiles = self._launch.table.decoding_matmul if self._layout else self._launch.table.matmul
        self._tile = tiles[context.dtype.itemsize]
        self._parts = _stack(context, layers)
        self._bias = None if first.bias is None else place(first.bias, context)

    def multiply(self, x: Tensor, assignment: Assignment | None = None) -> Tensor:
        """With an assignment, each pair gets a row, from its own row of `x` or its token's."""
        tile = self._tile
        members, counts, num_rows = assignment or (None, None, len(x))
        experts, room = (1, num_rows) if members is None else members.shape
        out = x.new_empty(num_rows, self._outputs)
        # From shapes alone, as a captured step needs: each expert may leave one tile part empty.
        num_tiles = min(num_rows, (num_rows + experts * (tile.rows - 1)) // tile.rows)
        self._launch(
            kernels.matmul,
            (num_tiles, ceil_div(self._outputs, tile.columns)),
            tile,
            *(x, x.stride(0), *self._parts, self._bias, out, members, counts, room),
            FAN_OUT=num_rows // len(x),
            EXPERTS=experts,
            OUTPUTS=self._outputs,
            DEPTH=tile.depth,
            **self._constants(tile.depth),
        )
        return out

    def rows(self, ids: Tensor) -> Tensor:
        out = ids.new_empty(len(ids), self._inputs, dtype=self._dtype)
        tile = self._launch.table.along_rows(self._inputs, warps=4)
        grid = (ceil_div(len(ids), tile.rows), ceil_div(self._inputs, tile.columns))
        arguments = (ids, *self._parts, out, len(ids))
        self._launch(kernels.look_up, grid, tile, *arguments, **self._constants(tile.columns))
        return out

    def _constants(self, depth: int) -> dict[str, object]:
        run = depth if self._group >= self._inputs else math.gcd(self._group, depth)
        return {"LAYOUT": self._layout, "INPUTS": self._inputs, "GROUP": self._group, "RUN": run}


def _stack(context: sdk.OpContext, layers: Sequence[Weights]) -> list[Tensor | None]:
    """Codes, scales and offsets. A layer at a time, so that the host holds no second copy."""

    def room_for(part: Tensor) -> Tensor:
        dtype = context.dtype if dense else part.dtype
        return torch.empty(len(layers), *part.shape, dtype=dtype, device=context.device)

    dense = isinstance(layers[0], sdk.LinearWeights)
    stacks = [None if part is None else room_for(part) for part in _parts(layers[0])]
    for index, layer in enumerate(layers):
        for stack, part in zip(stacks, _parts(layer), strict=True):
            if stack is not None and part is not None:
                stack[index] = part
    return stacks


def _parts(layer: Weights) -> tuple[Tensor | None, ...]:
    if isinstance(layer, sdk.LinearWeights):
        return layer.weight, None, None
    codes = layer.codes.view(torch.uint8) if layer.layout == "fp8" else layer.codes
    return codes, layer.scales, layer.offsets
