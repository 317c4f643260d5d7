"""Repetition, frequency and presence penalties, from token counts on the device."""

import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import ceil_div, get_launcher
from manyrail_kernels_triton.rowwise_kernels import row_indices


@triton.jit(do_not_specialize=["num_rows", "max_drafts"])
def apply_penalties(
    logits: tl.tensor,
    stride: tl.tensor,
    sequence_of_row: tl.tensor,
    counts: tl.tensor,
    repetition: tl.tensor,
    table_starts: tl.tensor,
    table: tl.tensor,
    drafts: tl.tensor,
    num_rows: tl.tensor,
    max_drafts: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads every count of a row that has penalties, but only the logits that they change."""
    rows = row_indices(BLOCK_M)
    ids = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sequence = tl.load(sequence_of_row + rows, rows < num_rows, -1).to(tl.int64)
    has_penalties = sequence >= 0
    count = tl.load(counts + sequence * VOCAB_SIZE + ids, has_penalties & (ids < VOCAB_SIZE), 0)
    for index in range(max_drafts):
        draft = tl.load(drafts + rows * max_drafts + index, has_penalties, -1)
        count += tl.where(ids == draft, 2, 0)

    is_seen = count > 0
    target = logits + rows * stride + ids
    x = tl.load(target, is_seen, 0.0)
    factor = tl.load(repetition + sequence, has_penalties, 1.0)
    x = tl.where(x > 0, tl.div_rn(x, factor), x * factor)
    entry = tl.load(table_starts + sequence, has_penalties, 0) + (count >> 1)
    tl.store(target, x - tl.load(table + entry, is_seen, 0.0), is_seen)


class ApplyPenalties(sdk.ApplyPenalties):
    """Applies penalties in place, in one launch."""

    invariant = True

    def __call__(self, logits: Tensor, penalties: sdk.Penalties) -> Tensor:
        launcher = get_launcher(self.context)
        num_rows, vocab_size = logits.shape
        config = launcher.table.chunked_row_config(vocab_size, num_warps=4)
        *tensors, drafts = penalties
        launcher.launch(
            apply_penalties,
            (ceil_div(num_rows, config.block_m), ceil_div(vocab_size, config.block_n)),
            config,
            logits,
            logits.stride(0),
            *tensors,
            penalties.sequence_of_row if drafts is None else drafts,  # None would compile anew
            num_rows,
            0 if drafts is None else drafts.shape[1],
            VOCAB_SIZE=vocab_size,
        )
        return logits
