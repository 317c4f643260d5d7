"""Bugs in the sampler that only a large vocabulary, a busy step or a long run brings out."""

from dataclasses import replace

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.faults.fault import Fault, make_caught_by
from manyrail_conformance.faults.sampler import WrappedPenalties, WrappedSampler, with_stream_word

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


def _keep_edits(batch: sdk.SamplingBatch, kept: Tensor | slice) -> sdk.SamplingBatch:
    return replace(batch, edits=batch.edits and sdk.LogitEdits(*(x[kept] for x in batch.edits)))


@caught_by("sampler/scale/high_ids")
class ShortVocabulary(sdk.DrawTokens):
    """Only the first 262,144 tokens can be drawn."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        return self.context.fallback(sdk.DrawTokens)(logits[:, : 2**18], batch)


@caught_by("sampler/scale/extreme_noise")
class CutsTheTail(sdk.FilterLogits):
    """Tokens that are 10,000 times less likely than the best are never drawn."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        batch = replace(batch, min_p=batch.min_p.clamp(min=1e-4), any_filter=True)
        return self.context.fallback(sdk.FilterLogits)(logits, batch)


@caught_by("sampler/scale/late_streams")
class FloatPositions(WrappedSampler):
    """A stream's position passes through float32."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return with_stream_word(batch, 2, batch.streams[:, 2].float().long())


@caught_by("sampler/scale/large_supports")
class LargestTopK(WrappedSampler):
    """Top-k is clamped to 262,144."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return replace(batch, top_k=batch.top_k.clamp(max=2**18))


@caught_by("sampler/scale/large_supports")
class NucleusOfFewCandidates(sdk.FilterLogits):
    """A row that is filtered keeps at most 2,048 tokens."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        logits = self.context.fallback(sdk.FilterLogits)(logits, batch)
        is_filtered = (batch.top_p < 1) | (batch.top_k > 0) | (batch.min_p > 0)
        cutoff = logits.topk(min(2048, logits.shape[1])).values[:, -1:]
        return logits.masked_fill(is_filtered[:, None] & (logits < cutoff), -torch.inf)


@caught_by("sampler/scale/busy_server/draws")
class NoiseScratchIsReused(sdk.DrawTokens):
    """The noise fills a scratch of 2^24 values once, so later rows take earlier rows' noise."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        draw = self.context.fallback(sdk.DrawTokens)
        streams = batch.streams[torch.arange(len(logits)) % max(1, 2**24 // logits.shape[1])]
        tokens = [  # row by row, which is far faster since it stays in the cache
            draw(
                logits[row],
                replace(batch, temperature=batch.temperature[row], streams=streams[row]),
            )
            for row in torch.arange(len(logits)).split(1)
        ]
        return torch.cat(tokens)


@caught_by("sampler/scale/long_history")
class FewEditsPerRow(WrappedSampler):
    """A row's edits are counted in 16 bits."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        if batch.edits is None:
            return batch
        rows = batch.edits.rows
        return _keep_edits(batch, torch.arange(len(rows)) - torch.searchsorted(rows, rows) < 2**16)


@caught_by("sampler/scale/many_edits")
class FewEditsPerStep(WrappedSampler):
    """A step's edits past 2^20 are dropped."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return _keep_edits(batch, slice(2**20))


@caught_by("sampler/scale/rows/66000x40")
class ShortMaskIndices(WrappedSampler):
    """The index of a row's mask is kept in 16 signed bits."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        masks = batch.masks
        masks = masks and masks._replace(mask_of_row=masks.mask_of_row.short().int())
        return replace(batch, masks=masks)


@caught_by("sampler/scale/changing_steps")
class ReusesTokens(WrappedSampler):
    """Steps of one size return their tokens in the same tensor."""

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._outputs: dict[int, Tensor] = {}

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        tokens = super().__call__(logits, batch)
        return self._outputs.setdefault(len(tokens), tokens).copy_(tokens)


@caught_by("sampler/scale/repeats")
class RemembersMasks(WrappedSampler):
    """Masks are unpacked again only if their tensor is another."""

    _source: Tensor | None = None

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        if batch.masks is None:
            return batch
        if batch.masks.bits is not self._source:
            self._source = batch.masks.bits
            self._bits = batch.masks.bits.clone()
        return replace(batch, masks=batch.masks._replace(bits=self._bits))


@caught_by("sampler/scale/handovers")
class StepStampWraps(sdk.EditLogits):
    """A row's edits expire by an 8-bit step stamp, and so come back every 256 steps."""

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._fallback = context.fallback(sdk.EditLogits)
        self._stamp = 0
        self._kept: dict[int, tuple[int, sdk.LogitEdits]] = {}  # by row: a stamp, and its edits

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        self._stamp = (self._stamp + 1) % 256
        fresh = {}
        if batch.edits is not None:
            copy = sdk.LogitEdits(*(field.clone() for field in batch.edits))
            fresh = dict.fromkeys(copy.rows.unique().tolist(), (self._stamp, copy))
        for row, (stamp, edits) in self._kept.items():
            if stamp == self._stamp and row not in fresh and row < len(logits):
                is_own = (edits.rows == row) & (edits.token_ids < logits.shape[1])
                stale = _keep_edits(replace(batch, masks=None, edits=edits), is_own)
                logits = self._fallback(logits, stale)
        self._kept.update(fresh)
        return self._fallback(logits, batch)


@caught_by("sampler/scale/penalties/long_output")
class ShortCounts(WrappedPenalties):
    """Counts are read as 16 bits."""

    def corrupt(self, penalties: sdk.Penalties) -> sdk.Penalties:
        return penalties._replace(counts=penalties.counts & 0xFFFF)


@caught_by("sampler/scale/penalties/many_rows")
class FewPenalizedRows(WrappedPenalties):
    """Only the first 1,024 rows are penalized."""

    def corrupt(self, penalties: sdk.Penalties) -> sdk.Penalties:
        sequence_of_row = penalties.sequence_of_row.clone()
        sequence_of_row[1024:] = -1
        return penalties._replace(sequence_of_row=sequence_of_row)


@caught_by("sampler/logprobs/scale/values/top20-of-270001")
class ShortRanks(sdk.Logprobs):
    """A token's rank saturates at 2^18."""

    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> sdk.LogprobRows:
        result = self.context.fallback(sdk.Logprobs)(logits, token_ids, num_top)
        return result._replace(ranks=result.ranks.clamp(max=2**18))


@caught_by("sampler/logprobs/scale/values/top1100-of-1100")
class FewTopLogprobs(sdk.Logprobs):
    """Only the first 32 top tokens are listed."""

    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> sdk.LogprobRows:
        result = self.context.fallback(sdk.Logprobs)(logits, token_ids, num_top)
        result.top_ids[:, 32:] = 0
        return result
