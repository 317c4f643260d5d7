"""Low-rank adapters. A token costs what its own adapter's rank does, and nothing without one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail_kernels_cpu.native import Native, address, floats, native_of, strided_rows


class _Projection:
    """Every slot of one projection, laid out as csrc/lora.cpp describes."""

    def __init__(self, native: Native, spec: sdk.LoraSpec, outputs: int) -> None:
        self.outputs = outputs
        slots, rank = spec.num_slots, spec.max_rank + spec.max_rank % 2
        width = native.library.adapter_panel_width()
        # Written now, so that the system counts them as used.
        self._a = floats(slots, rank, spec.inputs).zero_()
        self._b = floats(slots, -(-outputs // width), rank, width).zero_()
        self._ranks = self._a.new_zeros(slots, dtype=torch.int32)
        addresses = (x.data_ptr() for x in (self._a, self._b, self._ranks))
        self.arguments = (*addresses, slots, rank, spec.inputs, outputs)

    def load(self, slot: int, update: sdk.LoraWeights | None) -> None:
        rank, width = 0 if update is None else len(update.a), self._b.shape[-1]
        if update is not None:
            padded = functional.pad(update.b, (0, 0, 0, -self.outputs % width))
            self._a[slot, :rank] = update.a
            self._b[slot, :, :rank] = padded.unflatten(0, (-1, width)).mT
        self._ranks[slot] = rank


class Lora(sdk.Lora):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, spec: sdk.LoraSpec) -> None:
        self._native, self._spec = native_of(context), spec
        self._projections = [_Projection(self._native, spec, outputs) for outputs in spec.outputs]

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        for projection, update in zip(self._projections, updates, strict=True):
            projection.load(slot, update)

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        native, spec = self._native, self._spec
        target, tokens, stride = strided_rows(y, sum(spec.outputs))
        sources = (*strided_rows(x, spec.inputs), address(slots, torch.int32, tokens))
        if len(x) != tokens:
            raise ValueError(f"there are {len(x)} rows of input for {tokens} of output")
        for each in self._projections:
            if not native.library.adapt(native.threads, *each.arguments, *sources, target, stride):
                raise IndexError(f"a slot lies outside the {spec.num_slots} that there are")
            target += each.outputs * y.itemsize
        return y
