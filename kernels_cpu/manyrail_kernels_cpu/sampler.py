"""The sampler, penalties and logprobs."""

import numpy as np
import torch
from torch import Tensor, float32, int32

from manyrail import sdk
from manyrail_kernels_cpu.arithmetic import ceil_div
from manyrail_kernels_cpu.native import (
    checked_data_ptr,
    empty_float32,
    empty_int32,
    get_runtime,
    strided_rows,
)


class Sampler(sdk.Sampler):
    """The whole sampler in one kernel: masks, penalties, filters and the draw."""

    invariant = True

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._runtime = get_runtime(context)

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        num_rows, vocab_size = logits.shape
        token_ids = empty_int32(num_rows)
        in_range = self._runtime.library.sample(
            self._runtime.num_threads,
            *strided_rows(logits, vocab_size),
            vocab_size,
            checked_data_ptr(batch.temperature, float32, num_rows),
            checked_data_ptr(batch.min_p, float32, num_rows),
            checked_data_ptr(batch.top_k, int32, num_rows),
            checked_data_ptr(batch.top_p, float32, num_rows),
            checked_data_ptr(batch.streams, int32, num_rows, 4),  # Philox keys and counters
            *_mask_arguments(batch.masks, num_rows, vocab_size),
            *_edit_arguments(batch.edits),
            token_ids.data_ptr(),
        )
        if not in_range:
            raise IndexError("an edit or a mask lies outside the batch")
        return token_ids


class ApplyPenalties(sdk.ApplyPenalties):
    """Finds the few tokens of each row that were counted, and changes only those, in numpy."""

    invariant = True

    @np.errstate(over="ignore")
    def __call__(self, logits: Tensor, penalties: sdk.Penalties) -> Tensor:
        all_logits = logits.numpy()
        all_counts = penalties.counts.numpy()
        repetitions = penalties.repetition.numpy()
        table_starts = penalties.table_starts.numpy()
        table = penalties.table.numpy()
        drafts = None if penalties.drafts is None else penalties.drafts.numpy()
        for row, sequence in enumerate(penalties.sequence_of_row.tolist()):
            if sequence < 0:
                continue
            counts = all_counts[sequence]
            if drafts is not None:
                counts = counts.copy()
                np.add.at(counts, drafts[row][drafts[row] >= 0], 2)
            (token_ids,) = (counts != 0).nonzero()  # which is only vectorized for booleans
            x = all_logits[row][token_ids]
            x = np.where(x > 0, x / repetitions[sequence], x * repetitions[sequence])
            own_table = table[table_starts[sequence] :]
            all_logits[row][token_ids] = x - own_table.take(counts[token_ids] >> 1)
        return logits


class Logprobs(sdk.Logprobs):
    """The chosen tokens' logprobs and ranks, and each row's top logprobs."""

    invariant = True

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._runtime = get_runtime(context)

    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> sdk.LogprobRows:
        num_rows, vocab_size = logits.shape
        if num_top > vocab_size:
            raise ValueError(f"{num_top} top tokens were asked of a vocabulary of {vocab_size}")
        result = sdk.LogprobRows(
            empty_float32(num_rows),
            torch.empty_like(token_ids),
            token_ids.new_empty(num_rows, num_top),
            empty_float32(num_rows, num_top),
        )
        in_range = self._runtime.library.logprobs(
            self._runtime.num_threads,
            *strided_rows(logits, vocab_size),
            vocab_size,
            checked_data_ptr(token_ids, int32, num_rows),
            num_top,
            *(tensor.data_ptr() for tensor in result),
        )
        if not in_range:
            raise IndexError(f"a token lies outside the vocabulary of {vocab_size}")
        return result


def _mask_arguments(
    masks: sdk.TokenMasks | None, num_rows: int, vocab_size: int
) -> tuple[int, ...]:
    """The kernel's arguments for token bitmasks; null without any."""
    if masks is None:
        return (0,) * 3
    num_masks = len(masks.bits)
    num_words = ceil_div(vocab_size, 32)
    return (
        checked_data_ptr(masks.mask_of_row, int32, num_rows),
        checked_data_ptr(masks.bits, int32, num_masks, num_words),
        num_masks,
    )


def _edit_arguments(edits: sdk.LogitEdits | None) -> tuple[int, ...]:
    """The kernel's arguments for logit bias and penalties; null without any."""
    if edits is None:
        return (0,) * 6
    num_edits = len(edits.rows)
    return (
        checked_data_ptr(edits.rows, int32, num_edits),
        checked_data_ptr(edits.token_ids, int32, num_edits),
        checked_data_ptr(edits.bias, float32, num_edits),
        checked_data_ptr(edits.repetition, float32, num_edits),
        checked_data_ptr(edits.penalty, float32, num_edits),
        num_edits,
    )
