"""Bugs in the ops with a state cache. Each leaves the rest to the fallback."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail.reference.kernels import REFERENCE_KERNELS
from manyrail.sdk import NO_STATE
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)

HostBatch = sdk.StateBatch[np.ndarray]


class StateKernel(sdk.StateCache):
    """A correct kernel, whose spec and batches a fault may change on their way to the fallback."""

    contract: ClassVar[Any]
    spec: Any

    def __init__(self, context: sdk.OpContext, spec: Any) -> None:
        self.spec = spec
        # Not by `context.fallback`, which would keep a fault from being invariant or capturable.
        reference: Any = REFERENCE_KERNELS[self.contract]
        self.fallback = reference(context, self.edit_spec(spec))

    def edit_spec(self, spec: Any) -> Any:
        return spec

    def edit_batch(self, batch: HostBatch) -> None:
        """Changes a copy of the step's metadata in place."""

    def load_weights(self, layer: int, *weights: Tensor) -> None:
        self.fallback.load_weights(layer, *weights)

    def allocate(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.fallback.allocate(num_blocks)

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        contents: Tensor = self.fallback.export_blocks(blocks)
        return contents

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        self.fallback.import_blocks(blocks, contents)

    def plan(self, host: HostBatch, device: sdk.StateBatch[Tensor]) -> None:
        self.batch = sdk.StateBatch(*(array.copy() for array in host))
        self.edit_batch(self.batch)
        self.fallback.plan(self.batch, sdk.StateBatch(*map(torch.from_numpy, self.batch)))

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        output: Tensor = self.fallback(layer, *inputs)
        return output


class ConvKernel(StateKernel, sdk.CausalConv):
    contract = sdk.CausalConv


class DeltaRuleKernel(StateKernel, sdk.GatedDeltaRule):
    contract = sdk.GatedDeltaRule


class ScanKernel(StateKernel, sdk.Mamba2Scan):
    contract = sdk.Mamba2Scan


def _last_tokens(batch: HostBatch) -> np.ndarray:
    return batch.query_starts[1:] - 1


# The state cache


@caught_by("recurrent/causal_conv/nan_in_unused_blocks/4-silu/float32")
class ZeroesByMultiplying(ConvKernel):
    """A sequence with no source starts from zero times the last block."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        output = super().__call__(layer, *inputs)
        first_tokens = self.batch.query_starts[:-1][self.batch.sources == NO_STATE]
        output[first_tokens.tolist()] += 0 * self.export_blocks([self.num_blocks - 1])[0, layer, 0]
        return output


@caught_by("recurrent/gated_delta_rule/tiny/grouped/bfloat16")
class StartsFromItsTarget(DeltaRuleKernel):
    """A new sequence starts from what its target held."""

    def edit_batch(self, batch: HostBatch) -> None:
        is_new = batch.sources == NO_STATE
        batch.sources[is_new] = batch.targets[_last_tokens(batch)[is_new]]


@caught_by("recurrent/mamba2_scan/tiny/grouped/bfloat16")
class NullBlock(ScanKernel):
    """Block 0 is taken for no block."""

    def edit_batch(self, batch: HostBatch) -> None:
        batch.sources[batch.sources == 0] = NO_STATE


@caught_by("recurrent/mamba2_scan/targets/grouped/bfloat16")
class OnlyLastTargets(ScanKernel):
    """Only a sequence's last token is stored."""

    def edit_batch(self, batch: HostBatch) -> None:
        batch.targets[~np.isin(np.arange(len(batch.targets)), _last_tokens(batch))] = NO_STATE


@caught_by("engine/cached/qwen3_5/float32")
class LateSnapshots(DeltaRuleKernel):
    """A snapshot holds the state after one more token."""

    def edit_batch(self, batch: HostBatch) -> None:
        snapshots = np.setdiff1d(np.flatnonzero(batch.targets != NO_STATE), _last_tokens(batch))
        movable = snapshots[batch.targets[snapshots + 1] == NO_STATE]
        batch.targets[movable + 1] = batch.targets[movable]
        batch.targets[movable] = NO_STATE


@caught_by("engine/speculative/qwen3_5/float32")
class KeepsRejectedDrafts(DeltaRuleKernel):
    """The states of a draft's first and last tokens change places."""

    def edit_batch(self, batch: HostBatch) -> None:
        for start, end in pairwise(batch.query_starts):
            if end > start and (batch.targets[start:end] != NO_STATE).all():
                batch.targets[[start, end - 1]] = batch.targets[[end - 1, start]]


@caught_by("recurrent/gated_delta_rule/no_targets/grouped/bfloat16")
class StoresUnasked(DeltaRuleKernel):
    """A sequence without a target is updated in place."""

    def edit_batch(self, batch: HostBatch) -> None:
        has_none = batch.targets[_last_tokens(batch)] == NO_STATE
        batch.targets[_last_tokens(batch)[has_none]] = batch.sources[has_none]


@caught_by("recurrent/causal_conv/shared_source/4-silu/bfloat16")
class ScratchInSource(ConvKernel):
    """A chunk keeps its running state in its source."""

    def edit_batch(self, batch: HostBatch) -> None:
        sources = batch.sources.repeat(np.diff(batch.query_starts))
        np.copyto(batch.targets, sources, where=batch.targets == NO_STATE)


@caught_by("recurrent/causal_conv/padding/4-silu/bfloat16")
class StoresPadding(ConvKernel):
    """Padding tokens store their state in block -1, which is the last."""

    def edit_batch(self, batch: HostBatch) -> None:
        batch.targets[batch.query_starts[-1] :] = self.num_blocks - 1
        batch.query_starts[-1] = len(batch.targets)


@caught_by("recurrent/mamba2_scan/high_blocks/65536")
class ShortBlockIds(ScanKernel):
    """A step's block ids are cut to 16 bits."""

    def edit_batch(self, batch: HostBatch) -> None:
        for blocks in (batch.sources, batch.targets):
            blocks[blocks != NO_STATE] &= 0xFFFF


@caught_by("recurrent/gated_delta_rule/long/grouped")
class NarrowStates(DeltaRuleKernel):
    """States are stored in float16."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        output = super().__call__(layer, *inputs)
        targets = self.batch.targets[self.batch.targets != NO_STATE].tolist()
        self.import_blocks(targets, self.export_blocks(targets).half().float())
        return output


@caught_by("recurrent/gated_delta_rule/tiny/by_channel/bfloat16")
class FirstLayersWeights(DeltaRuleKernel):
    """Every recurrent layer has the first one's weights."""

    def load_weights(self, layer: int, *weights: Tensor) -> None:
        if layer == 0:
            self._weights = weights
        super().load_weights(layer, *self._weights)


@caught_by("recurrent/mamba2_scan/tiny/grouped/float32")
class OneStrideForBoth(ScanKernel):
    """The rows of `c` are read with the stride of `b`."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        x, dt, b, c = inputs
        return super().__call__(layer, x, dt, b, c.as_strided(c.shape, b.stride()))


@caught_by("recurrent/mamba2_scan/isolation/grouped/bfloat16")
class MasksByMultiplying(ScanKernel):
    """A chunked scan masks other sequences' tokens by multiplying them by zero."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        return super().__call__(layer, *inputs) + 0 * inputs[0].flatten(1).cumsum(0)


@caught_by("recurrent/gated_delta_rule/export")
class ExportsTransposed(DeltaRuleKernel):
    """States are exported in the kernel's own layout, with values before keys."""

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        contents = super().export_blocks(blocks)
        return contents.mT.reshape(contents.shape)


@caught_by("recurrent/causal_conv/copy")
class CopiesFirstLayer(ConvKernel):
    """A copy of a state reaches only the first layer."""

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        contents = self.export_blocks(targets)
        contents[:, 0] = self.export_blocks(sources)[:, 0]
        self.import_blocks(targets, contents)


@caught_by("recurrent/mamba2_scan/bytes_per_block")
class SizedAsActivations(ScanKernel):
    """A state is said to take two bytes a value."""

    @property
    def bytes_per_block(self) -> int:
        return 2 * math.prod(self.spec.block_shape)


@caught_by("recurrent/gated_delta_rule/capture/grouped/bfloat16")
class CapturesItsTargets(DeltaRuleKernel):
    """Declared capturable, but stores nothing if the recorded step had no target."""

    capturable = True
    _stores: bool | None = None

    def edit_batch(self, batch: HostBatch) -> None:
        if self._stores is None:
            self._stores = bool((batch.targets != NO_STATE).any())
        if not self._stores:
            batch.targets[:] = NO_STATE


@caught_by("recurrent/causal_conv/invariance/3-dilated/float32")
class DecodesDifferently(ConvKernel):
    """Declared invariant, but a step of decodes rounds in another way."""

    invariant = True

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        output = super().__call__(layer, *inputs)
        return output / 3 * 3 if len(output) == len(self.batch.sources) else output


# The formulas


@caught_by("recurrent/causal_conv/mixed/2/bfloat16")
class ReversedTaps(ConvKernel):
    """The convolution's first weight multiplies the newest input."""

    def load_weights(self, layer: int, *weights: Tensor) -> None:
        weight, bias = weights
        super().load_weights(layer, weight.flip(1), bias)


@caught_by("recurrent/causal_conv/tiny/3-dilated/bfloat16")
class IgnoresDilation(ConvKernel):
    """The convolution reads neighbouring inputs, whatever its dilation."""

    def edit_spec(self, spec: Any) -> Any:
        return replace(spec, kernel_size=spec.block_shape[1] + 1, dilation=1)

    def load_weights(self, layer: int, *weights: Tensor) -> None:
        weight, bias = weights
        num_skipped = self.fallback.spec.kernel_size - self.spec.kernel_size
        super().load_weights(layer, functional.pad(weight, (num_skipped, 0)), bias)


@caught_by("recurrent/causal_conv/steps/4-silu/bfloat16")
class ForgetsInShortChunks(ConvKernel):
    """A chunk that is shorter than the window stores zeros before its own inputs."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        output = super().__call__(layer, *inputs)
        targets = self.batch.targets[_last_tokens(self.batch)]
        for target, length in zip(targets, np.diff(self.batch.query_starts), strict=True):
            if length > 1:  # decodes have a path of their own
                contents = self.export_blocks([target])
                contents[0, layer, :-length] = 0
                self.import_blocks([target], contents)
        return output


@caught_by("recurrent/gated_delta_rule/tiny/grouped/bfloat16")
class InterleavedKeyHeads(DeltaRuleKernel):
    """Value head `h` reads key head `h % num_key_heads`."""

    def edit_spec(self, spec: Any) -> Any:
        return replace(spec, num_key_heads=spec.num_heads)

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        query, key, *others = inputs
        heads = torch.arange(self.spec.num_heads) % self.spec.num_key_heads
        return super().__call__(layer, query[:, heads], key[:, heads], *others)


@caught_by("recurrent/gated_delta_rule/tiny/by_channel/bfloat16")
class OneDecayAHead(DeltaRuleKernel):
    """Every channel of a head decays as its first does."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        query, key, value, a, b = inputs
        return super().__call__(layer, query, key, value, a[..., :1].expand_as(a), b)


@caught_by("recurrent/gated_delta_rule/mixed/bounded/bfloat16")
class UnboundedDecay(DeltaRuleKernel):
    """`min_log_decay` is ignored."""

    def edit_spec(self, spec: Any) -> Any:
        return replace(spec, min_log_decay=None)


@caught_by("recurrent/gated_delta_rule/extremes/grouped/bfloat16")
class NormWithoutEpsilon(DeltaRuleKernel):
    """Keys are normalized without an epsilon."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        query, key, *others = inputs
        return super().__call__(layer, query, 1000 * key.float(), *others)


@caught_by("recurrent/mamba2_scan/extremes/grouped/bfloat16")
class SoftplusOverflows(ScanKernel):
    """Softplus takes the exponential of any input."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        x, dt, b, c = inputs
        return super().__call__(layer, x, dt.where(dt.exp().isfinite(), torch.inf), b, c)


@caught_by("recurrent/mamba2_scan/mixed/limits/bfloat16")
class NoMinimumStep(ScanKernel):
    """The step is limited only from above."""

    def edit_spec(self, spec: Any) -> Any:
        return replace(spec, min_step=0.0)


@caught_by("recurrent/mamba2_scan/tiny/grouped/bfloat16")
class FirstGroupForAll(ScanKernel):
    """Every head reads the first group's `c`."""

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        x, dt, b, c = inputs
        return super().__call__(layer, x, dt, b, c[:, :1].expand_as(c))
