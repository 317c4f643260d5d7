"""Device functions over rows of logits. Per-row values are `[ROWS, 1]`."""

import triton
import triton.language as tl


@triton.jit
def load_logits(row: tl.tensor, ids: tl.tensor, live: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, live & (ids < VOCAB), -float("inf"))


@triton.jit
def largest(
    row: tl.tensor, live: tl.tensor, VOCAB: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    peaks = tl.full((ROWS, COLUMNS), -float("inf"), tl.float32)
    for start in range(0, VOCAB, COLUMNS):
        ids = start + tl.arange(0, COLUMNS)[None, :]
        peaks = tl.maximum(peaks, load_logits(row, ids, live, VOCAB))
    return tl.max(peaks, 1, keep_dims=True)


@triton.jit
def best_of(scores: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each row's highest score, and the lowest id that has it. The id is always a token's."""
    best = tl.max(scores, 1, keep_dims=True)
    return best, tl.min(tl.where(scores == best, ids, VOCAB - 1), 1, keep_dims=True)


@triton.jit
def noisy_scores(
    x: tl.tensor,
    start: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    stream: tl.tensor,
    live: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """What `DrawTokens` maximizes, for the logits `x` of the tokens from `start` on."""
    low = tl.load(stream, live, 0).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(stream + 1, live, 0).to(tl.uint32, bitcast=True).to(tl.uint64)
    zeros = tl.full((ROWS, COLUMNS // 4), 0, tl.int32)
    groups = zeros + start // 4 + tl.arange(0, COLUMNS // 4)[None, :]
    position, sample = zeros + tl.load(stream + 2, live, 0), zeros + tl.load(stream + 3, live, 0)
    first, second, third, fourth = tl.philox(high << 32 | low, groups, position, sample, zeros)
    words = tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
    u = tl.minimum((words.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # -log1p(-u), by its series where 1 - u would round u away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    noise = -tl.log(tl.where(u < 0.03125, series, -tl.log(1 - u)))
    return tl.where(temperature > 0, (x - top) / temperature + noise, x)
