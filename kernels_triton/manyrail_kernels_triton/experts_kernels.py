"""The kernels around the experts' products. Pair `t * TOP_K + k` is token `t`'s choice `k`."""

import triton
import triton.language as tl

from manyrail_kernels_triton.rowwise_kernels import row_indices


@triton.jit(do_not_specialize=["num_rows"])
def route(
    logits: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    num_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, experts = row_indices(ROWS), tl.arange(0, COLUMNS)[None, :]
    live = (rows < num_rows) & (experts < EXPERTS)
    x = tl.load(logits + rows * stride + experts, live, -float("inf")).to(tl.float32)
    ranked = tl.where(x != x, float("inf"), x)  # NaN equals nothing, so it would never be chosen
    left = live
    for _ in range(TOP_K):
        best = tl.max(tl.where(left, ranked, -float("inf")), 1, keep_dims=True)
        winner = tl.min(tl.where(left & (ranked == best), experts, COLUMNS), 1, keep_dims=True)
        left &= experts != winner
    chosen = live & ~left
    shares = tl.exp(x - tl.max(ranked, 1, keep_dims=True))
    total = tl.sum(tl.where(chosen, shares, 0.0) if RENORMALIZE else shares, 1, keep_dims=True)
    pairs = rows * TOP_K + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(ids + pairs, experts, chosen)
    tl.store(weights + pairs, shares / total, chosen)


@triton.jit(do_not_specialize=["num_tokens"])
def assign(
    ids: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is an expert, which lists its pairs in order. It has at most one of each token's."""
    experts, count = row_indices(ROWS), tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, num_tokens * TOP_K, COLUMNS):
        pairs = start + tl.arange(0, COLUMNS)[None, :]
        own = tl.load(ids + pairs, pairs < num_tokens * TOP_K, -1) == experts
        ranks = count + tl.cumsum(own.to(tl.int32), 1) - 1
        tl.store(members + experts * num_tokens + ranks, pairs, own)
        count += tl.sum(own.to(tl.int32), 1, keep_dims=True)
    tl.store(counts + experts, count, experts < EXPERTS)


@triton.jit(do_not_specialize=["num_rows"])
def combine(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = row_indices(ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (rows < num_rows) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in range(TOP_K):
        pairs = rows * TOP_K + choice
        result = tl.load(results + pairs * WIDTH + columns, live, 0.0).to(tl.float32)
        total += tl.load(weights + pairs, rows < num_rows, 0.0) * result
    tl.store(out + rows * WIDTH + columns, total, live)
