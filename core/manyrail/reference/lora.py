"""Low-rank adapters in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.matmul import linear


class Lora(sdk.Lora):
    """Runs every slot on every token: picking a slot's tokens would wait for the device."""

    capturable = True

    def __init__(self, context: sdk.OpContext, spec: sdk.LoraSpec) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(spec.num_slots, *shape, dtype=context.dtype, device=context.device)

        self._a = [zeros(spec.max_rank, spec.inputs) for _ in spec.outputs]
        self._b = [zeros(outputs, spec.max_rank) for outputs in spec.outputs]

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        for a, b, update in zip(self._a, self._b, updates, strict=True):
            a[slot].zero_()
            b[slot].zero_()
            if update is not None:
                a[slot, : len(update.a)].copy_(update.a)
                b[slot, :, : len(update.a)].copy_(update.b)

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        for slot in range(len(self._a[0])):
            updates = [
                linear(linear(x, a[slot]), b[slot]) for a, b in zip(self._a, self._b, strict=True)
            ]
            y = torch.where(slots[:, None] == slot, y + torch.cat(updates, dim=1), y)
        return y
