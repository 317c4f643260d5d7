"""Mistakes with adapters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.faults.fault import Fault, collector

FAULTS: list[Fault] = []
caught_by = collector(FAULTS)


class _Lora(sdk.Lora):
    def __init__(self, context: sdk.OpContext, spec: sdk.LoraSpec) -> None:
        self._sound, self._spec = context.fallback(sdk.Lora, spec), spec
        self._held: dict[int, Sequence[sdk.LoraWeights | None]] = {}

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        self._held[slot] = updates
        self._sound.load(slot, updates)

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        return self._sound(x, y, slots)


@caught_by("ops/lora/values/rank5-*/float32")
class OneSlotATile(_Lora):
    """Every four tokens take the adapter of the first."""

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        return self._sound(x, y, slots[torch.arange(len(slots)) // 4 * 4])


@caught_by("ops/lora/base_tokens/float32")
class MasksByProduct(_Lora):
    """A token without an adapter gets the first slot's update times zero."""

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        update = self._sound(x, torch.zeros_like(y), slots.clamp(min=0))
        return y + update * (slots >= 0)[:, None]


@caught_by("ops/lora/reload/float32")
class KeepsOldUpdates(_Lora):
    """A projection that a new adapter leaves alone keeps the old one's update."""

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        pairs = zip(updates, self._held.get(slot, updates), strict=True)
        super().load(slot, [new or old for new, old in pairs])


@caught_by("ops/lora/any_slot/float32")
class RoundsBySlot(_Lora):
    """It is declared invariant, but the last slot rounds in its own way."""

    invariant = True

    def __init__(self, context: sdk.OpContext, spec: sdk.LoraSpec) -> None:
        self._spec, self._held = spec, {}

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        self._held[slot] = updates

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        for token, slot in enumerate(slots.tolist()):
            dtype = torch.float32 if slot == self._spec.num_slots - 1 else torch.float64
            targets = y[token].split_with_sizes(self._spec.outputs)
            for target, update in zip(targets, self._held.get(slot, ()), strict=False):
                if update is not None:
                    target += update.b.to(dtype) @ (update.a.to(dtype) @ x[token].to(dtype))
        return y


@caught_by("engine/adapters/llama/float32")
class SwapsStackedUpdates(_Lora):
    """The last two projections of a stack get each other's update, if their shapes allow."""

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        alike = len(set(self._spec.outputs[-2:])) == 1
        super().load(slot, [*updates[:-2], *updates[-2:][::-1]] if alike else updates)
