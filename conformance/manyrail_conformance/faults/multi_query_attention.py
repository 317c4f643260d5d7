"""Bugs in multi-query attention, and in the layout of a cache with one entry for each span."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.multi_query_attention import MultiQueryAttention
from manyrail.reference.paged_cache import QueryTile
from manyrail.sdk import PartialAttention
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)

_WINDOW = "attention/multi_query/window"
_SPARSE = "attention/multi_query/sparse"
_POOLED = "attention/multi_query/pooled"


class _Attention(MultiQueryAttention):
    """Correct, but a fault may change what goes in and what comes out."""

    def attend(
        self, layer: int, query: Tensor, prior: PartialAttention | None, selection: Tensor | None
    ) -> PartialAttention:
        self.prior = prior
        prior = None if prior is None else self.edit_prior(prior)
        selection = None if selection is None else self.edit_selection(selection)
        return self.edit_result(super().attend(layer, query, prior, selection))

    def edit_prior(self, prior: PartialAttention) -> PartialAttention:
        return prior

    def edit_selection(self, selection: Tensor) -> Tensor:
        return selection

    def edit_result(self, result: PartialAttention) -> PartialAttention:
        return result


@caught_by(f"{_WINDOW}/mixed/tiny/bfloat16")
class ScalesThePrior(_Attention):
    """A prior's score is scaled like an entry's."""

    def edit_prior(self, prior: PartialAttention) -> PartialAttention:
        return prior._replace(scores=prior.scores * self.spec.scale)


@caught_by(f"{_POOLED}/mixed/tiny/bfloat16")
class EveryPriorIsASink(_Attention):
    """A prior's values are taken for zeros."""

    def edit_prior(self, prior: PartialAttention) -> PartialAttention:
        return prior._replace(values=None)


@caught_by(f"{_POOLED}/prior/extreme/bfloat16")
class ClampsThePrior(_Attention):
    """A prior's score is clamped, to keep `exp` in range."""

    def edit_prior(self, prior: PartialAttention) -> PartialAttention:
        return prior._replace(scores=prior.scores.clamp(-80, 80))


@caught_by(f"{_SPARSE}/mixed/tiny/bfloat16")
class BinaryLogarithm(_Attention):
    """The log-sum-exp is to base 2."""

    def edit_result(self, result: PartialAttention) -> PartialAttention:
        return result._replace(scores=result.scores.exp().log2())


@caught_by(f"{_WINDOW}/mixed/tiny/bfloat16")
class SumsIntoThePrior(_Attention):
    """The log-sum-exp is written over the prior's."""

    def edit_result(self, result: PartialAttention) -> PartialAttention:
        if self.prior is not None:
            self.prior.scores.copy_(result.scores)
        return result


@caught_by(f"{_SPARSE}_pooled/lengths/prefill-128/bfloat16")
class PaddingIsEntryZero(_Attention):
    """A selection's -1 is read as the first entry."""

    def edit_selection(self, selection: Tensor) -> Tensor:
        return selection.clamp(min=0)


@caught_by(f"{_WINDOW}/window/128/bfloat16")
class WindowTooWide(MultiQueryAttention):
    """The window does not count the query's own entry."""

    def __init__(self, context: sdk.OpContext, spec: sdk.MultiQueryAttentionSpec) -> None:
        window = spec.sliding_window
        super().__init__(context, replace(spec, sliding_window=window and window + 1))


@caught_by(f"{_POOLED}/spans/4/bfloat16")
class SeesTheOpenSpan(MultiQueryAttention):
    """A query sees its own span's entry, if the step has written it."""

    def _plan_tile(
        self,
        tokens: slice,
        position_offset: int,
        block_table: Tensor,
        key_ends: sdk.KeyEnds | None = None,
    ) -> QueryTile:
        tile = super()._plan_tile(tokens, position_offset, block_table, key_ends)
        distance = tile.query_positions[:, None] - tile.key_positions
        return tile._replace(is_masked=distance <= -self._span)


@caught_by(f"{_POOLED}/spans/7/bfloat16")
class SpansDivideBlocks(MultiQueryAttention):
    """An entry's index in its block is right only if the span divides the block."""

    def _key_slots(self, block_ids: Tensor, positions: Tensor) -> Tensor:
        index = (positions % self._block_size + 1) // self._span - 1
        return block_ids * self._keys_per_block + index % self._keys_per_block


@caught_by(f"{_SPARSE}_pooled/writes/bfloat16")
class WritesOpenSpans(MultiQueryAttention):
    """Every token writes its span's slot, and not only the last."""

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        super().plan(host, device)
        self._written_tokens = torch.arange(int(host.query_starts[-1]))
        slots = device.slots[self._written_tokens].long()
        self._slot_mapping = self._key_slots(slots // self._block_size, slots)
