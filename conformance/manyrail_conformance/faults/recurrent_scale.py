"""Bugs in the ops with a state cache, which show only in large steps, large caches or long runs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.sdk import NO_STATE
from manyrail_conformance.faults.fault import Fault, make_caught_by
from manyrail_conformance.faults.recurrent import ConvKernel, DeltaRuleKernel, HostBatch, ScanKernel

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


@caught_by("recurrent/gated_delta_rule/busy")
class LoadsAtMost1024States(DeltaRuleKernel):
    """Sequences after the first 1,024 start from zeros."""

    def edit_batch(self, batch: HostBatch) -> None:
        batch.sources[1024:] = NO_STATE


@caught_by("recurrent/gated_delta_rule/busy_targets/grouped-270")
class SnapshotQueueFills(DeltaRuleKernel):
    """A step stores at most 256 states from mid-sequence, and leaves later targets as they were."""

    def edit_batch(self, batch: HostBatch) -> None:
        stored = np.flatnonzero(batch.targets != NO_STATE)
        snapshots = np.setdiff1d(stored, batch.query_starts - 1)
        batch.targets[snapshots[256:]] = NO_STATE


@caught_by("recurrent/causal_conv/busy_targets/4-silu-270")
class RestoreQueueFills(ConvKernel):
    """A step restores at most 256 states, and later sequences start from their targets."""

    def edit_batch(self, batch: HostBatch) -> None:
        targets = batch.targets[batch.query_starts[1:] - 1]
        is_moved = (batch.sources != targets) & (np.minimum(batch.sources, targets) >= 0)
        late = np.flatnonzero(is_moved)[256:]
        batch.sources[late] = targets[late]


@caught_by("recurrent/causal_conv/long_chunk")
class ForgetsBetweenParts(ConvKernel):
    """A long chunk is computed in parts of 16,384 tokens, each from a state of zeros."""

    def plan(self, host: HostBatch, device: sdk.StateBatch[Tensor]) -> None:
        super().plan(host, device)
        first, *others = self.fallback._queries
        if len(first) > 2**14:
            self.fallback._queries = [first[: 2**14], first[2**14 :], *others]
            self.fallback._sources.insert(1, NO_STATE)


@caught_by("recurrent/mamba2_scan/extent/34-272x16x16")
class HeadsOf8Bits(ScanKernel):
    """A head's index into its weights has 8 bits."""

    def load_weights(self, layer: int, *weights: Tensor) -> None:
        heads = torch.arange(self.spec.num_heads) % 256
        super().load_weights(layer, *(weight[heads] for weight in weights))


@caught_by("recurrent/mamba2_scan/extent/grouped-130-layers")
class StateLayersOf7Bits(ScanKernel):
    """A recurrent layer's index has 7 bits."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        return super().__call__(layer % 128, *inputs)


@caught_by("recurrent/causal_conv/many_blocks")
class CopiesAtMost1024States(ConvKernel):
    """One call copies at most 1,024 states."""

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        super().copy_blocks(sources[:1024], targets[:1024])


@caught_by("recurrent/causal_conv/serving")
class SourcesGoStale(ConvKernel):
    """After 1,000 steps, sources are those of the first."""

    _num_steps = 0

    def edit_batch(self, batch: HostBatch) -> None:
        self._num_steps += 1
        if self._num_steps == 1:
            self._first_source = batch.sources[0]
        elif self._num_steps > 1000:
            batch.sources[:] = self._first_source
