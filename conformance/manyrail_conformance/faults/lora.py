"""Bugs in the LoRA op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


class WrappedLora(sdk.Lora):
    def __init__(self, context: sdk.OpContext, spec: sdk.LoraSpec) -> None:
        self._fallback = context.fallback(sdk.Lora, spec)
        self._spec = spec
        self._adapters: dict[int, Sequence[sdk.LoraWeights | None]] = {}

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        self._adapters[slot] = updates
        self._fallback.load(slot, updates)

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        return self._fallback(x, y, slots)


@caught_by("ops/lora/values/rank5-*/float32")
class OneSlotPerTile(WrappedLora):
    """Every four tokens take the adapter of the first."""

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        return self._fallback(x, y, slots[torch.arange(len(slots)) // 4 * 4])


@caught_by("ops/lora/base_tokens/float32")
class MasksByProduct(WrappedLora):
    """A token without an adapter gets the first slot's update times zero."""

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        update = self._fallback(x, torch.zeros_like(y), slots.clamp(min=0))
        return y + update * (slots >= 0)[:, None]


@caught_by("ops/lora/reload/float32")
class KeepsOldUpdates(WrappedLora):
    """A projection that a new adapter leaves alone keeps the old one's update."""

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        pairs = zip(updates, self._adapters.get(slot, updates), strict=True)
        super().load(slot, [new or old for new, old in pairs])


@caught_by("ops/lora/any_slot/float32")
class RoundsBySlot(WrappedLora):
    """It is declared invariant, but the last slot rounds in its own way."""

    invariant = True

    def __init__(self, context: sdk.OpContext, spec: sdk.LoraSpec) -> None:
        self._spec = spec
        self._adapters = {}

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        self._adapters[slot] = updates

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        for token, slot in enumerate(slots.tolist()):
            dtype = torch.float32 if slot == self._spec.num_slots - 1 else torch.float64
            targets = y[token].split_with_sizes(self._spec.outputs)
            for target, update in zip(targets, self._adapters.get(slot, ()), strict=False):
                if update is not None:
                    target += update.b.to(dtype) @ (update.a.to(dtype) @ x[token].to(dtype))
        return y


@caught_by("engine/adapters/llama/float32")
class SwapsStackedUpdates(WrappedLora):
    """The last two projections of a stack get each other's update, if their shapes allow."""

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        if len(set(self._spec.outputs[-2:])) == 1:
            updates = [*updates[:-2], *reversed(updates[-2:])]
        super().load(slot, updates)
