"""Mixtures of experts in plain torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from manyrail import sdk


class Route(sdk.Route):
    capturable = True

    def __init__(self, context: sdk.OpContext, top_k: int, renormalize: bool) -> None:
        self._top_k, self._renormalize = top_k, renormalize
        self._index_dtype = context.index_dtype

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        ranked = logits.argsort(dim=-1, descending=True, stable=True)
        ids = ranked[:, : self._top_k].sort(-1).values
        if self._renormalize:
            return ids.to(self._index_dtype), logits.gather(-1, ids).softmax(-1)
        return ids.to(self._index_dtype), logits.softmax(-1).gather(-1, ids)


def mix(
    experts: Sequence[Callable[[Tensor], Tensor]], x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Runs every expert on every token: picking an expert's tokens would wait for the device."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for index, expert in enumerate(experts):
        chosen = ids == index
        weight = (weights * chosen).sum(-1, keepdim=True)
        total = torch.where(chosen.any(-1, keepdim=True), total + weight * expert(x), total)
    return total.to(x.dtype)


class Experts(sdk.Experts):
    invariant = capturable = True  # the parts answer for themselves

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: Sequence[sdk.LinearWeights],
        down: Sequence[sdk.LinearWeights],
        activation: sdk.ActivationKind,
    ) -> None:
        pairs = zip(gate_up, down, strict=True)
        self._experts = [context.build(sdk.GatedMlp, *pair, activation) for pair in pairs]

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return mix(self._experts, x, ids, weights)


class QuantizedExperts(sdk.QuantizedExperts):
    invariant = capturable = True

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: Sequence[sdk.QuantizedWeights],
        down: Sequence[sdk.QuantizedWeights],
        activation: sdk.ActivationKind,
    ) -> None:
        pairs = zip(gate_up, down, strict=True)
        self._experts = [context.build(sdk.QuantizedGatedMlp, *pair, activation) for pair in pairs]

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return mix(self._experts, x, ids, weights)
