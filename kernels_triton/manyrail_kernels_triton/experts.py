"""Mixtures of experts. Tokens are grouped on the device, and no shape depends on the routing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton import experts_kernels as kernels
from manyrail_kernels_triton.launch import Tile, ceil_div, launcher_of
from manyrail_kernels_triton.matrix import Assignment, Matrix, Weights
from manyrail_kernels_triton.rowwise import Activation

_ASSIGN_TILE = Tile(rows=2, columns=512, warps=4)


class Route(sdk.Route):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, top_k: int, renormalize: bool) -> None:
        self._launch, self._index_dtype = launcher_of(context), context.index_dtype
        self._top_k, self._renormalize = top_k, renormalize

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        ids = logits.new_empty(tokens, self._top_k, dtype=self._index_dtype)
        weights = logits.new_empty(tokens, self._top_k, dtype=torch.float32)
        tile = self._launch.table.whole_rows(experts)
        self._launch(
            kernels.route,
            (ceil_div(tokens, tile.rows),),
            tile,
            *(logits, logits.stride(0), ids, weights, tokens),
            EXPERTS=experts,
            TOP_K=self._top_k,
            RENORMALIZE=self._renormalize,
        )
        return ids, weights


class _Mixture:
    invariant = capturable = True

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: Sequence[Weights],
        down: Sequence[Weights],
        activation: sdk.ActivationKind,
    ) -> None:
        self._launch, self._num_experts = launcher_of(context), len(down)
        self._gate_up, self._down = Matrix(context, gate_up), Matrix(context, down)
        self._activation = Activation(context, activation, gated=True)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        assignment = self._assign(ids.contiguous())
        hidden = self._activation(self._gate_up.multiply(x, assignment))
        return self._combine(self._down.multiply(hidden, assignment), weights.contiguous())

    def _assign(self, ids: Tensor) -> Assignment:
        (tokens, top_k), experts = ids.shape, self._num_experts
        members = ids.new_empty(experts, tokens, dtype=torch.int32)
        counts = members.new_empty(experts)
        grid, arguments = (ceil_div(experts, _ASSIGN_TILE.rows),), (ids, members, counts, tokens)
        self._launch(kernels.assign, grid, _ASSIGN_TILE, *arguments, EXPERTS=experts, TOP_K=top_k)
        return Assignment(members, counts, tokens * top_k)

    def _combine(self, results: Tensor, weights: Tensor) -> Tensor:
        (tokens, top_k), width = weights.shape, results.shape[1]
        out, tile = results.new_empty(tokens, width), self._launch.table.along_rows(width, warps=4)
        grid = (ceil_div(tokens, tile.rows), ceil_div(width, tile.columns))
        arguments = (results, weights, out, tokens)
        self._launch(kernels.combine, grid, tile, *arguments, WIDTH=width, TOP_K=top_k)
        return out


class Experts(_Mixture, sdk.Experts):
    pass


class QuantizedExperts(_Mixture, sdk.QuantizedExperts):
    pass
