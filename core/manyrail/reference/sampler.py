"""The sampler in plain torch. Nothing in it waits for the device."""

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.philox import gumbel_noise


class Sampler(sdk.Sampler):
    invariant = True

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._edit = context.build(sdk.EditLogits)
        self._filter = context.build(sdk.FilterLogits)
        self._draw = context.build(sdk.DrawTokens)

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        edited = self._edit(logits.clone(), batch)
        # The raw logits count too, since a mask could hide their NaN.
        usable = logits.amax(-1).isfinite() & edited.amax(-1).isfinite()
        edited = edited.masked_fill(~usable[:, None], 0.0)
        token_ids = self._draw(self._filter(edited, batch), batch)
        return token_ids.masked_fill(~usable, sdk.NO_TOKEN)


class EditLogits(sdk.EditLogits):
    invariant = True

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if (masks := batch.masks) is not None:
            words = masks.bits.index_select(0, masks.mask_of_row.clamp(min=0))
            shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
            allowed = ((words[:, :, None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
            logits.masked_fill_((allowed == 0) & (masks.mask_of_row >= 0)[:, None], -torch.inf)
        if (edits := batch.edits) is not None:
            where = (edits.rows.long(), edits.token_ids.long())
            x = logits[where] + edits.bias
            x = torch.where(x > 0, x / edits.repetition, x * edits.repetition)
            logits[where] = x - edits.penalty
        return logits


class FilterLogits(sdk.FilterLogits):
    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if not batch.any_filter:
            return logits
        ranked, order = logits.sort(dim=-1, descending=True, stable=True)
        ranks = torch.arange(logits.shape[1], device=logits.device)
        top_k, top_p = batch.top_k[:, None], batch.top_p[:, None]
        scaled = _scale(ranked, batch)
        keep = (scaled >= batch.min_p.log()[:, None]) & ((top_k == 0) | (ranks < top_k))
        # Summing from the unlikely end keeps small weights from vanishing in a large total.
        tail = (scaled.exp() * keep).flip(-1).cumsum(-1).flip(-1)
        keep &= (top_p >= 1) | (ranks == 0) | (tail > (1 - top_p) * tail[:, :1])
        return logits.scatter(-1, order, ranked.masked_fill(~keep, -torch.inf))


class DrawTokens(sdk.DrawTokens):
    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if not batch.all_greedy:
            noisy = _scale(logits, batch) + gumbel_noise(batch.streams, logits.shape[1])
            logits = torch.where(batch.temperature[:, None] > 0, noisy, logits)
        return logits.argmax(-1).to(self.context.index_dtype)


class Logprobs(sdk.Logprobs):
    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> sdk.LogprobRows:
        index_dtype, column = self.context.index_dtype, token_ids.long()[:, None]
        # `log_softmax` adds in one running total, which loses digits over a large vocabulary.
        shifted = logits - logits.amax(-1, keepdim=True)
        logprobs = shifted - shifted.exp().sum(-1, keepdim=True).log()
        chosen = logits.gather(-1, column)
        ids = torch.arange(logits.shape[1], device=logits.device)
        ahead = (logits > chosen) | ((logits == chosen) & (ids < column))
        top_ids = column[:, :0]
        if num_top:  # `topk` would leave the order of ties open
            top_ids = logits.argsort(dim=-1, descending=True, stable=True)[:, :num_top]
        return sdk.LogprobRows(
            logprobs.gather(-1, column)[:, 0],
            (ahead.sum(-1) + 1).to(index_dtype),
            top_ids.to(index_dtype),
            logprobs.gather(-1, top_ids),
        )


def _scale(logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
    """Log-probabilities at each row's temperature, relative to its likeliest token."""
    temperature = batch.temperature.masked_fill(batch.temperature == 0, 1.0)
    return (logits - logits.amax(-1, keepdim=True)) / temperature[:, None]
