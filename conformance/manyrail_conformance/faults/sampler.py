"""Bugs in fused samplers and in single stages. Each leaves the rest to the fallback."""

from dataclasses import replace

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


class WrappedSampler(sdk.Sampler):
    """A fused sampler that changes its batch before it passes it to the fallback."""

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._fallback = context.fallback(sdk.Sampler)

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        return self._fallback(logits, self.corrupt(batch))

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return batch


def with_stream_word(batch: sdk.SamplingBatch, word: int, value: Tensor | int) -> sdk.SamplingBatch:
    streams = batch.streams.clone()
    streams[:, word] = value
    return replace(batch, streams=streams)


@caught_by("sampler/independence")
class NoiseByRow(WrappedSampler):
    """The noise is tied to the batch row."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return with_stream_word(batch, 3, batch.streams[:, 3] + torch.arange(len(batch.streams)))


@caught_by("sampler/stream/noise")
class ShortSeed(WrappedSampler):
    """The seed's high word is dropped."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return with_stream_word(batch, 1, 0)


@caught_by("sampler/distribution/position")
class RepeatingNoise(WrappedSampler):
    """The noise repeats every 16 positions."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return with_stream_word(batch, 2, batch.streams[:, 2] % 16)


@caught_by("sampler/temperature")
class OneTemperature(WrappedSampler):
    """Every row takes the first row's temperature."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return replace(batch, temperature=batch.temperature[:1].expand(len(batch.temperature)))


@caught_by("sampler/top_k")
class OneMoreInTopK(WrappedSampler):
    """Top-k keeps one token too many."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        return replace(batch, top_k=batch.top_k + (batch.top_k > 1))


@caught_by("sampler/wide_support")
class ShortList(WrappedSampler):
    """The filters consider only the 64 likeliest tokens."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        top_k = batch.top_k.masked_fill(batch.top_k == 0, 64).clamp(max=64)
        return replace(batch, top_k=top_k) if batch.any_filter else batch


@caught_by("sampler/masks")
class LosesSignBit(WrappedSampler):
    """The top bit of each mask word is lost."""

    def corrupt(self, batch: sdk.SamplingBatch) -> sdk.SamplingBatch:
        masks = batch.masks and batch.masks._replace(bits=batch.masks.bits & 0x7FFFFFFF)
        return replace(batch, masks=masks)


@caught_by("sampler/no_token")
class HidesNan(WrappedSampler):
    """A row of NaN gives token 0."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        return super().__call__(logits, batch).clamp(min=0)


@caught_by("sampler/edits")
class EditsInPlace(WrappedSampler):
    """The edits are made in the caller's logits."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        edited = self.context.build(sdk.EditLogits)(logits, batch)
        return super().__call__(edited, replace(batch, edits=None))


@caught_by("sampler/edits")
class DividesNegatives(sdk.EditLogits):
    """The repetition penalty divides negative logits too."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        edits = batch.edits
        if edits is not None:
            where = (edits.rows.long(), edits.token_ids.long())
            logits[where] = (logits[where] + edits.bias) / edits.repetition - edits.penalty
        return self.context.fallback(sdk.EditLogits)(logits, replace(batch, edits=None))


class _Filter(sdk.FilterLogits):
    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        return self.context.fallback(sdk.FilterLogits)(logits, batch)


@caught_by("sampler/top_p")
class StopsShortOfTopP(_Filter):
    """Top-p drops the token that crosses it."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        count = super().__call__(logits.clone(), batch).isfinite().sum(-1)
        top_k = torch.where(batch.top_p < 1, (count - 1).clamp(min=1), batch.top_k)
        return super().__call__(
            logits, replace(batch, top_k=top_k, top_p=torch.ones_like(batch.top_p))
        )


@caught_by("sampler/min_p")
class FiltersBeforeTemperature(_Filter):
    """Min-p is applied before the temperature."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        return super().__call__(logits, replace(batch, temperature=batch.temperature.sign()))


@caught_by("sampler/filter_order")
class TopPFirst(_Filter):
    """Top-p is applied before top-k and min-p."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        logits = super().__call__(
            logits,
            replace(
                batch, top_k=torch.zeros_like(batch.top_k), min_p=torch.zeros_like(batch.min_p)
            ),
        )
        return super().__call__(logits, replace(batch, top_p=torch.ones_like(batch.top_p)))


@caught_by("sampler/filter_ties")
class KeepsAllTies(_Filter):
    """A filter keeps every token that ties with its last."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        kept = super().__call__(logits.clone(), batch)
        threshold = kept.nan_to_num(neginf=torch.inf).amin(-1, keepdim=True)
        return logits.masked_fill(logits < threshold, -torch.inf)


@caught_by("sampler/greedy")
class LastOfEquals(sdk.DrawTokens):
    """A greedy tie goes to the highest id."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if batch.all_greedy:
            return logits.shape[1] - 1 - logits.flip(-1).argmax(-1)
        return self.context.fallback(sdk.DrawTokens)(logits, batch)


@caught_by("sampler/stream/known_answer")
class OwnGenerator(sdk.DrawTokens):
    """The noise comes from torch's generator."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        generators = [torch.Generator().manual_seed(hash(tuple(s))) for s in batch.streams.tolist()]
        exponentials = torch.stack(
            [torch.empty(logits.shape[1]).exponential_(generator=g) for g in generators]
        )
        return (logits - batch.temperature[:, None] * exponentials.log()).argmax(-1)


class WrappedPenalties(sdk.ApplyPenalties):
    """Changes the penalties before it passes them to the fallback."""

    def __call__(self, logits: Tensor, penalties: sdk.Penalties) -> Tensor:
        return self.context.fallback(sdk.ApplyPenalties)(logits, self.corrupt(penalties))

    def corrupt(self, penalties: sdk.Penalties) -> sdk.Penalties:
        raise NotImplementedError


@caught_by("sampler/penalties/values")
class ForgetsThePrompt(WrappedPenalties):
    """The repetition penalty acts on the output alone."""

    def corrupt(self, penalties: sdk.Penalties) -> sdk.Penalties:
        return penalties._replace(counts=penalties.counts & ~1)


@caught_by("sampler/penalties/drafts")
class CountsOneDraft(WrappedPenalties):
    """Only a row's first draft is counted."""

    def corrupt(self, penalties: sdk.Penalties) -> sdk.Penalties:
        drafts = penalties.drafts
        return penalties if drafts is None else penalties._replace(drafts=drafts[:, :1])


@caught_by("sampler/logprobs/ties")
class SharedRanks(sdk.Logprobs):
    """Equal tokens share a rank."""

    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> sdk.LogprobRows:
        result = self.context.fallback(sdk.Logprobs)(logits, token_ids, num_top)
        return result._replace(ranks=1 + (logits > logits.gather(1, token_ids[:, None])).sum(-1))
