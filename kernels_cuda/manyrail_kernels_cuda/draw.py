"""The sampler's last stage. One wide program walks each row, and each lane keeps its own best."""

import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import ceil_div, launcher_of
from manyrail_kernels_triton.logits import best_of, largest, load_logits, noisy_scores
from manyrail_kernels_triton.rowwise_kernels import row_indices


@triton.jit(do_not_specialize=["num_rows"])
def draw(
    logits: tl.tensor,
    stride: tl.tensor,
    temperatures: tl.tensor,
    streams: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    GREEDY: tl.constexpr,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = row_indices(ROWS)
    row, live = logits + rows * stride, rows < num_rows
    if not GREEDY:
        temperature = tl.load(temperatures + rows, live, 0.0)
        top = largest(row, live, VOCAB, ROWS, COLUMNS)
    best = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    best_ids = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for start in range(0, VOCAB, COLUMNS):
        ids = start + tl.arange(0, COLUMNS)[None, :]
        x = load_logits(row, ids, live, VOCAB)
        if not GREEDY:
            x = noisy_scores(x, start, top, temperature, streams + 4 * rows, live, ROWS, COLUMNS)
        best, best_ids = tl.where(x > best, x, best), tl.where(x > best, ids, best_ids)
    tl.store(out + rows, best_of(best, best_ids, VOCAB)[1], live)


class DrawTokens(sdk.DrawTokens):
    invariant = True

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        launch, (num_rows, vocab_size) = launcher_of(self.context), logits.shape
        tile = launch.table.along_rows(vocab_size, launch.table.sampler_warps)
        out = logits.new_empty(num_rows, dtype=self.context.index_dtype)
        launch(
            draw,
            (ceil_div(num_rows, tile.rows),),
            tile,
            *(logits, logits.stride(0), batch.temperature, batch.streams, out, num_rows),
            GREEDY=batch.all_greedy,
            VOCAB=vocab_size,
        )
        return out
