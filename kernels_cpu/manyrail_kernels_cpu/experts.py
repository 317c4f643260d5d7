"""Routing, and mixtures of experts."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.linear import Weights
from manyrail_kernels_cpu.matrix import Layer, PackedMatrix
from manyrail_kernels_cpu.native import address, floats, native_of, strided_rows


class Route(sdk.Route):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, top_k: int, renormalize: bool) -> None:
        self._native, self._top_k, self._renormalize = native_of(context), top_k, renormalize

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        native, top_k, (tokens, experts) = self._native, self._top_k, logits.shape
        if not 1 <= top_k <= experts:
            raise ValueError(f"{top_k} experts cannot be chosen from {experts}")
        ids, weights = logits.new_empty(tokens, top_k, dtype=torch.int32), floats(tokens, top_k)
        choice = (experts, top_k, self._renormalize, ids.data_ptr(), weights.data_ptr())
        native.library.route(native.threads, *strided_rows(logits, experts), *choice)
        return ids, weights


class _Layers:
    """One layer of every expert, as an array for the kernel."""

    def __init__(self, matrices: list[PackedMatrix], columns: int, depth: int) -> None:
        if any((matrix.columns, matrix.depth) != (columns, depth) for matrix in matrices):
            raise ValueError(f"every expert must map {depth} features to {columns}")
        self._matrices = matrices
        self._array = (Layer * len(matrices))(*(matrix.layer for matrix in matrices))
        self.address = ctypes.addressof(self._array)


class Experts(sdk.Experts, sdk.QuantizedExperts):
    invariant = capturable = True

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: Sequence[Weights],
        down: Sequence[Weights],
        activation: sdk.ActivationKind,
    ) -> None:
        self._native, self._count = native_of(context), len(down)
        pairs = [
            (PackedMatrix(context, first, gate=activation), PackedMatrix(context, second))
            for first, second in zip(gate_up, down, strict=True)
        ]
        inner, self._width = pairs[0][0].columns, pairs[0][0].depth
        self._gate_up = _Layers([first for first, _ in pairs], inner, self._width)
        self._down = _Layers([second for _, second in pairs], self._width, inner)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        native, shape = self._native, (len(x), ids.shape[1])
        ids, weights, out = ids.contiguous(), weights.contiguous(), floats(len(x), self._width)
        if not native.library.mix_experts(
            native.threads,
            *(self._gate_up.address, self._down.address, self._count),
            *strided_rows(x, self._width),
            *(address(ids, torch.int32, *shape), address(weights, torch.float32, *shape), shape[1]),
            out.data_ptr(),
        ):
            raise IndexError(f"an id lies outside the {self._count} experts")
        return out
