"""Logprobs, with one pass over the vocabulary for each top token instead of a sort."""

import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import ceil_div, launcher_of
from manyrail_kernels_triton.logits import best_of, largest, load_logits
from manyrail_kernels_triton.rowwise_kernels import row_indices


@triton.jit
def _next_likeliest(
    last: tl.tensor,
    last_id: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    best = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    best_ids = tl.full((ROWS, COLUMNS), VOCAB, tl.int32)
    for start in range(0, VOCAB, COLUMNS):
        ids = start + tl.arange(0, COLUMNS)[None, :]
        x = load_logits(row, ids, live, VOCAB)
        follows = (x < last) | ((x == last) & (ids > last_id))
        better = follows & ((x > best) | (best_ids == VOCAB))
        best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
    found, found_id = best_of(best, best_ids, VOCAB)
    return found, found_id


@triton.jit(do_not_specialize=["num_rows", "num_top"])
def score(
    logits: tl.tensor,
    stride: tl.tensor,
    token_ids: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    num_rows: tl.tensor,
    num_top: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = row_indices(ROWS)
    row, live = logits + rows * stride, rows < num_rows
    token = tl.load(token_ids + rows, live, 0)
    chosen, top = tl.load(row + token, live, 0.0), largest(row, live, VOCAB, ROWS, COLUMNS)
    weights, ahead = (
        tl.full((ROWS, COLUMNS), 0.0, tl.float32),
        tl.full((ROWS, COLUMNS), 0, tl.int32),
    )
    for start in range(0, VOCAB, COLUMNS):
        ids = start + tl.arange(0, COLUMNS)[None, :]
        x = load_logits(row, ids, live, VOCAB)
        weights += tl.exp(x - top)
        ahead += ((x > chosen) | ((x == chosen) & (ids < token))).to(tl.int32)
    log_total = tl.log(tl.sum(weights, 1, keep_dims=True))
    tl.store(logprobs + rows, chosen - top - log_total, live)
    tl.store(ranks + rows, tl.sum(ahead, 1, keep_dims=True) + 1, live)

    last, last_id = top, tl.full((ROWS, 1), -1, tl.int32)
    for place in range(num_top):
        last, last_id = _next_likeliest(last, last_id, row, live, VOCAB, ROWS, COLUMNS)
        tl.store(top_ids + rows * num_top + place, tl.minimum(last_id, VOCAB - 1), live)
        tl.store(top_logprobs + rows * num_top + place, last - top - log_total, live)


class Logprobs(sdk.Logprobs):
    invariant = True

    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> sdk.LogprobRows:
        launch, (num_rows, vocab_size) = launcher_of(self.context), logits.shape
        tile = launch.table.along_rows(vocab_size, launch.table.sampler_warps)
        result = sdk.LogprobRows(
            logits.new_empty(num_rows),
            token_ids.new_empty(num_rows),
            token_ids.new_empty(num_rows, num_top),
            logits.new_empty(num_rows, num_top),
        )
        arguments = (logits, logits.stride(0), token_ids, *result, num_rows, num_top)
        launch(score, (ceil_div(num_rows, tile.rows),), tile, *arguments, VOCAB=vocab_size)
        return result
