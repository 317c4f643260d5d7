"""The sampler's second stage: min-p, top-k and top-p, by bisection instead of a sort.

Top-k and top-p are one search: for the fewest likeliest tokens that reach some mass, where a token
weighs 1 for top-k and its probability for top-p.
"""

import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import ceil_div, launcher_of
from manyrail_kernels_triton.logits import largest, load_logits
from manyrail_kernels_triton.rowwise_kernels import row_indices


@triton.jit
def _mass(
    x: tl.tensor, top: tl.tensor, temperature: tl.tensor, BY_COUNT: tl.constexpr
) -> tl.tensor:
    return tl.full(x.shape, 1.0, tl.float32) if BY_COUNT else tl.exp((x - top) / temperature)


@triton.jit
def _split_at(
    pivot: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The mass of the logits above the pivot, the least of those, and the greatest of the rest."""
    mass = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    least, greatest = mass + float("inf"), mass - float("inf")
    for start in range(0, VOCAB, COLUMNS):
        x = load_logits(row, start + tl.arange(0, COLUMNS)[None, :], live, VOCAB)
        above = x > pivot
        mass += tl.where(above, _mass(x, top, temperature, BY_COUNT), 0.0)
        least = tl.where(above, tl.minimum(least, x), least)
        greatest = tl.where(above, greatest, tl.maximum(greatest, x))
    total = tl.sum(mass, 1, keep_dims=True)
    return total, tl.min(least, 1, keep_dims=True), tl.max(greatest, 1, keep_dims=True)


@triton.jit(do_not_specialize=["num_rows"])
def truncate(
    logits: tl.tensor,
    stride: tl.tensor,
    temperatures: tl.tensor,
    limits: tl.tensor,
    min_ps: tl.tensor,
    num_rows: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Top-k with min-p, which commute, or else top-p. Sets what they drop to -inf."""
    rows = row_indices(ROWS)
    row, live = logits + rows * stride, rows < num_rows
    temperature = tl.load(temperatures + rows, live, 0.0)
    limit, min_p = tl.load(limits + rows, live, 0).to(tl.float32), tl.load(min_ps + rows, live, 0.0)
    limited = limit > 0 if BY_COUNT else limit < 1
    live &= (temperature > 0) & (limited | (min_p > 0) if BY_COUNT else limited)
    if tl.max(live.to(tl.int32)) == 0:
        return

    top = largest(row, live, VOCAB, ROWS, COLUMNS)
    beyond = tl.full((ROWS, 1), 0.0, tl.float32)  # the mass above `high`
    total, low, _ = _split_at(
        beyond - float("inf"), row, live, top, temperature, BY_COUNT, VOCAB, ROWS, COLUMNS
    )
    wanted = limit if BY_COUNT else limit * total
    # The last logit to keep lies from `low` to `high`. Both are logits of the row, so each pass
    # rules out at least one.
    high = tl.where(limited & live, top, low)
    while tl.max((low < high).to(tl.int32)) > 0:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((low <= middle) & (middle < high), middle, low)
        mass, least, greatest = _split_at(
            pivot, row, live, top, temperature, BY_COUNT, VOCAB, ROWS, COLUMNS
        )
        rises, falls = (low < high) & (mass >= wanted), (low < high) & ~(mass >= wanted)
        low, high = tl.where(rises, least, low), tl.where(falls, greatest, high)
        beyond = tl.where(falls, mass, beyond)

    ties_left = tl.ceil(tl.div_rn(wanted - beyond, _mass(high, top, temperature, BY_COUNT)))
    ties_left = tl.where(limited, tl.maximum(ties_left, 1.0), float("inf"))
    least_score = tl.log(min_p)
    tl.debug_barrier()
    for start in range(0, VOCAB, COLUMNS):
        ids = start + tl.arange(0, COLUMNS)[None, :]
        x = load_logits(row, ids, live, VOCAB)
        ties = (x == high).to(tl.float32)
        dropped = (x < high) | ((x == high) & (tl.cumsum(ties, 1) > ties_left))
        if BY_COUNT:
            dropped |= (x - top) / temperature < least_score
        tl.store(row + ids, -float("inf"), dropped & live & (ids < VOCAB))
        ties_left -= tl.sum(ties, 1, keep_dims=True)


class FilterLogits(sdk.FilterLogits):
    invariant = True

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if not batch.any_filter:
            return logits
        launch, (num_rows, vocab_size) = launcher_of(self.context), logits.shape
        tile = launch.table.along_rows(vocab_size, launch.table.sampler_warps)
        for limits in (batch.top_k, batch.top_p):
            launch(
                truncate,
                (ceil_div(num_rows, tile.rows),),
                tile,
                *(logits, logits.stride(0), batch.temperature, limits, batch.min_p, num_rows),
                BY_COUNT=limits is batch.top_k,
                VOCAB=vocab_size,
            )
        return logits
