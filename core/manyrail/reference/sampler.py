"""The sampler in plain torch. Nothing in it synchronizes with the device."""

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.philox import gumbel_noise


class Sampler(sdk.Sampler):
    """Chains the best kernel for each of the three sampler stages."""

    invariant = True

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._edit_logits = context.build(sdk.EditLogits)
        self._filter_logits = context.build(sdk.FilterLogits)
        self._draw_tokens = context.build(sdk.DrawTokens)

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        edited = self._edit_logits(logits.clone(), batch)
        largest = edited.amax(-1)
        zero_if_finite = largest - largest  # on a GPU, `isfinite` takes four launches
        if batch.masks is not None or batch.edits is not None:  # which could hide a NaN
            zero_if_finite *= logits.amax(-1)
        is_invalid = zero_if_finite.isnan()
        edited.masked_fill_(is_invalid.unsqueeze(1), 0.0)
        filtered = self._filter_logits(edited, batch)
        token_ids = self._draw_tokens(filtered, batch)
        return token_ids.masked_fill_(is_invalid, sdk.NO_TOKEN)


class EditLogits(sdk.EditLogits):
    """Applies token bitmasks, then logit biases and penalties."""

    invariant = True

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if batch.masks is not None:
            _apply_token_bitmasks(logits, batch.masks)
        if batch.edits is not None:
            _apply_biases_and_penalties(logits, batch.edits)
        return logits


class FilterLogits(sdk.FilterLogits):
    """Applies min-p, top-k and top-p by sorting each row."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if not batch.any_filter:
            return logits
        sorted_logits, sorted_ids = logits.sort(dim=-1, descending=True, stable=True)
        ranks = torch.arange(logits.shape[1], device=logits.device)
        scaled = _apply_temperature(sorted_logits, batch)

        keep = scaled >= batch.min_p.log()[:, None]

        top_k = batch.top_k[:, None]
        keep = keep & ((top_k == 0) | (ranks < top_k))

        top_p = batch.top_p[:, None]
        # Summing from the unlikely end keeps small probabilities from vanishing in a large total.
        tail_mass = (scaled.exp() * keep).flip(-1).cumsum(-1).flip(-1)
        total_mass = tail_mass[:, :1]
        keep &= (top_p >= 1) | (ranks == 0) | (tail_mass > (1 - top_p) * total_mass)

        return logits.scatter(-1, sorted_ids, sorted_logits.masked_fill(~keep, -torch.inf))


class DrawTokens(sdk.DrawTokens):
    """Samples by the Gumbel-max trick."""

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if not batch.all_greedy:
            noisy = _apply_temperature(logits, batch) + gumbel_noise(batch.streams, logits.shape[1])
            logits = torch.where(batch.temperature[:, None] > 0, noisy, logits)
        return logits.argmax(-1).to(self.context.index_dtype)


class ApplyPenalties(sdk.ApplyPenalties):
    """Computes every token's penalty, and keeps those of the tokens that were counted."""

    invariant = True

    def __call__(self, logits: Tensor, penalties: sdk.Penalties) -> Tensor:
        sequences = penalties.sequence_of_row.clamp(min=0)
        counts = penalties.counts.index_select(0, sequences)
        if (drafts := penalties.drafts) is not None:
            counts.scatter_add_(1, drafts.clamp(min=0).long(), 2 * (drafts >= 0).int())
        counts.masked_fill_(penalties.sequence_of_row[:, None] < 0, 0)
        is_unseen = counts == 0

        repetition = penalties.repetition.index_select(0, sequences)[:, None]
        penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
        counts >>= 1
        counts += penalties.table_starts.index_select(0, sequences)[:, None]
        entries = counts.masked_fill_(is_unseen, 0).flatten()
        penalized -= penalties.table.index_select(0, entries).view(logits.shape)
        return torch.where(is_unseen, logits, penalized)


class Logprobs(sdk.Logprobs):
    """Computes logprobs over the whole vocabulary, and gathers those that were asked for."""

    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> sdk.LogprobRows:
        index_dtype = self.context.index_dtype
        # `log_softmax` adds in one running total, which loses digits over a large vocabulary.
        shifted = logits - logits.amax(-1, keepdim=True)
        logprobs = shifted - shifted.exp().sum(-1, keepdim=True).log()

        chosen_ids = token_ids.long()[:, None]
        chosen_logits = logits.gather(-1, chosen_ids)
        all_ids = torch.arange(logits.shape[1], device=logits.device)
        wins_tie = (logits == chosen_logits) & (all_ids < chosen_ids)
        ranks_higher = (logits > chosen_logits) | wins_tie

        if num_top:
            # `topk` would leave the order of ties undefined.
            top_ids = logits.argsort(dim=-1, descending=True, stable=True)[:, :num_top]
        else:
            top_ids = chosen_ids[:, :0]
        return sdk.LogprobRows(
            logprobs=logprobs.gather(-1, chosen_ids)[:, 0],
            ranks=(ranks_higher.sum(-1) + 1).to(index_dtype),
            top_ids=top_ids.to(index_dtype),
            top_logprobs=logprobs.gather(-1, top_ids),
        )


def _apply_token_bitmasks(logits: Tensor, masks: sdk.TokenMasks) -> None:
    words = masks.bits.index_select(0, masks.mask_of_row.clamp(min=0))
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = ((words[:, :, None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
    has_mask = (masks.mask_of_row >= 0)[:, None]
    logits.masked_fill_((allowed == 0) & has_mask, -torch.inf)


def _apply_biases_and_penalties(logits: Tensor, edits: sdk.LogitEdits) -> None:
    indices = (edits.rows.long(), edits.token_ids.long())
    values = logits[indices] + edits.bias
    values = torch.where(values > 0, values / edits.repetition, values * edits.repetition)
    logits[indices] = values - edits.penalty


def _apply_temperature(logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
    """Returns logprobs at each row's temperature, relative to the row's likeliest token."""
    temperature = batch.temperature.masked_fill(batch.temperature == 0, 1.0)
    return (logits - logits.amax(-1, keepdim=True)) / temperature[:, None]
