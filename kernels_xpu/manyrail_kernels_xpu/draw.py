"""The sampler's last stage, as a tournament.

Philox takes many registers, and a reduction across sub-groups goes through local memory. So no
program loops over a row: each takes one stretch and names its winner, and a second kernel picks
among those. That also spreads a single row over the whole device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import ceil_div, launcher_of
from manyrail_kernels_triton.logits import best_of, load_logits, noisy_scores
from manyrail_kernels_triton.rowwise_kernels import row_indices

_HEAT_WARPS = 8


@triton.jit(do_not_specialize=["num_rows"])
def run_heats(
    logits: tl.tensor,
    stride: tl.tensor,
    tops: tl.tensor,
    temperatures: tl.tensor,
    streams: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    num_rows: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Without `tops`, every row is greedy."""
    rows, start = row_indices(ROWS), tl.program_id(1) * COLUMNS
    live, ids = rows < num_rows, start + tl.arange(0, COLUMNS)[None, :]
    x = load_logits(logits + rows * stride, ids, live, VOCAB)
    if tops is not None:
        top, temperature = tl.load(tops + rows, live, 0.0), tl.load(temperatures + rows, live, 0.0)
        x = noisy_scores(x, start, top, temperature, streams + 4 * rows, live, ROWS, COLUMNS)
    best, winner = best_of(x, ids, VOCAB)
    place = rows * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, best, live)
    tl.store(winners + place, winner, live)


@triton.jit(do_not_specialize=["num_rows"])
def run_final(
    scores: tl.tensor,
    winners: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    HEATS: tl.constexpr,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, heats = row_indices(ROWS), tl.arange(0, COLUMNS)[None, :]
    live = rows < num_rows
    ids = tl.load(winners + rows * HEATS + heats, live & (heats < HEATS), VOCAB - 1)
    tl.store(
        out + rows,
        best_of(load_logits(scores + rows * HEATS, heats, live, HEATS), ids, VOCAB)[1],
        live,
    )


class DrawTokens(sdk.DrawTokens):
    invariant = True

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        launch, (num_rows, vocab_size) = launcher_of(self.context), logits.shape
        tile = launch.table.along_rows(vocab_size, _HEAT_WARPS)
        heats = ceil_div(vocab_size, tile.columns)
        results = (
            logits.new_empty(num_rows, heats),
            logits.new_empty(num_rows, heats, dtype=torch.int32),
        )
        tops = None if batch.all_greedy else logits.amax(-1)
        launch(
            run_heats,
            (ceil_div(num_rows, tile.rows), heats),
            tile,
            *(logits, logits.stride(0), tops, batch.temperature, batch.streams, *results, num_rows),
            VOCAB=vocab_size,
        )
        out, tile = (
            logits.new_empty(num_rows, dtype=self.context.index_dtype),
            launch.table.whole_rows(heats),
        )
        grid = (ceil_div(num_rows, tile.rows),)
        launch(run_final, grid, tile, *results, out, num_rows, HEATS=heats, VOCAB=vocab_size)
        return out
