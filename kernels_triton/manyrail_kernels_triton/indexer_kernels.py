"""The indexers' kernels: they score each query's choices, and then select the best.

A choice is a key or a span of keys. A row with no more than `TOP_K` choices selects them all,
so its scores need not be written, and are never read.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.cache_kernels import load_floats, lookup_slots
from manyrail_kernels_triton.online_softmax import dot_products, mask_scores
from manyrail_kernels_triton.tiles import last_keys, locate_tile, locate_tokens

_LOWEST_RANK = tl.constexpr(-(2**31) + 1)
_HIGHEST_RANK = tl.constexpr(2**31 - 1)


@triton.jit
def _load_keys(
    cache: tl.tensor,
    block_table: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr,
) -> tl.tensor:
    dims = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    slots = lookup_slots(block_table, positions, mask, BLOCK_SIZE, TOKENS_PER_KEY)
    return load_floats(
        cache + slots[:, None] * HEAD_SIZE + dims, mask[:, None] & (dims < HEAD_SIZE)
    )


@triton.jit(do_not_specialize=["num_sequences", "table_width"])
def score_tokens(
    queries: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    cache: tl.tensor,
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Scores the keys of one query, whose heads a tile holds. The grid's second axis divides them.

    Keys are the product's rows, so that the sum over heads stays within a warp.
    """
    token = tl.program_id(0)
    sequence, position = locate_tokens(token, query_starts, sequence_lengths, num_sequences)
    position = last_keys(position, TOKENS_PER_KEY)
    first_key = tl.program_id(1) * BLOCK_N
    if (position < TOP_K) | (position < first_key):
        return

    row = token.to(tl.int64)
    heads = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    query_mask = (heads[:, None] < NUM_HEADS) & (dims < HEAD_SIZE)
    query_rows = queries + row * token_stride + heads.to(tl.int64) * head_stride
    query = tl.load(query_rows[:, None] + dims, query_mask, 0.0)
    weight = tl.load(weights + row * weights_stride + heads, heads < NUM_HEADS, 0.0).to(tl.float32)
    block_table = block_tables + sequence * table_width
    for start in range(first_key, position + 1, tl.num_programs(1) * BLOCK_N):
        key_positions = start + tl.arange(0, BLOCK_N)
        key_mask = key_positions <= position
        keys = _load_keys(
            cache,
            block_table,
            key_positions,
            key_mask,
            HEAD_SIZE,
            HEAD_SIZE_PADDED,
            BLOCK_SIZE,
            TOKENS_PER_KEY,
        )
        products = dot_products(keys.to(query.dtype), query, BLOCK_K)
        total = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1)
        tl.store(scores + row * scores_stride + key_positions, total, key_mask)


@triton.jit(do_not_specialize=["num_sequences", "table_width"])
def score_spans(
    queries: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    cache: tl.tensor,
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Scores the spans of one tile of queries. The grid's third axis divides them."""
    sequence, tokens, heads, positions, row_mask, _first_key, end_key = locate_tile(
        query_starts, sequence_lengths, num_sequences, NUM_HEADS, None, None, BLOCK_M
    )
    num_spans = (end_key + SPAN - 1) // SPAN
    if (num_spans <= TOP_K) | (num_spans <= tl.program_id(2)):
        return

    dims = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    query_rows = queries + tokens * token_stride + heads.to(tl.int64) * head_stride
    query = tl.load(query_rows[:, None] + dims, row_mask[:, None] & (dims < HEAD_SIZE), 0.0)
    block_table = block_tables + sequence * table_width
    score_rows = scores + (tokens * NUM_HEADS + heads) * scores_stride
    for span in range(tl.program_id(2), num_spans, tl.num_programs(2)):
        end = tl.minimum((span + 1) * SPAN, end_key)
        best = tl.full((BLOCK_M, BLOCK_N), -float("inf"), tl.float32)
        for start in range(span * SPAN, end, BLOCK_N):
            key_positions = start + tl.arange(0, BLOCK_N)
            key_mask = key_positions < end
            keys = _load_keys(
                cache,
                block_table,
                key_positions,
                key_mask,
                HEAD_SIZE,
                HEAD_SIZE_PADDED,
                BLOCK_SIZE,
                TOKENS_PER_KEY,
            )
            distance = tl.minimum(positions, end - 1)[:, None] - key_positions[None, :]
            products = dot_products(query, keys, BLOCK_K=0)
            best = tl.maximum(best, mask_scores(products, distance, None))
        tl.store(score_rows + span, tl.max(best, 1), row_mask)


@triton.jit
def _load_ranks(
    score_rows: tl.tensor,
    choices: tl.tensor,
    num_choices: tl.tensor,
    TOP_K: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
) -> tl.tensor:
    """Integers that order as the scores do. Local choices outrank all, and absent ones none."""
    is_choice = choices < num_choices
    x = tl.load(score_rows + choices, is_choice & (num_choices > TOP_K), 0.0)
    bits = x.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x7F800000)  # NaN counts as an infinity
    ranks = tl.where(bits < 0, -magnitude, magnitude)  # and the two zeros tie
    if NUM_LOCAL > 0:
        ranks = tl.where(choices >= num_choices - NUM_LOCAL, _HIGHEST_RANK, ranks)
    return tl.where(is_choice, ranks, _LOWEST_RANK)


@triton.jit
def _find_cutoff(
    score_rows: tl.tensor,
    num_choices: tl.tensor,
    TOP_K: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A rank with at most `TOP_K` choices above it and enough at it, and the number above it.

    It is a binary search from `low` to `high`. Each pass moves one of them to a rank of the row.
    """
    low = tl.full((BLOCK_M, 1), _LOWEST_RANK, tl.int32)
    high = tl.where(num_choices > TOP_K, _HIGHEST_RANK, low)
    num_above = tl.zeros((BLOCK_M, 1), tl.int32)  # above `high`
    max_choices = tl.max(num_choices)
    while tl.max((low < high).to(tl.int32)) > 0:
        pivot = (low >> 1) + (high >> 1) + (low & high & 1)  # their mean, without overflow
        counts = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        min_above = counts + _HIGHEST_RANK
        max_below = counts + _LOWEST_RANK
        for start in range(0, max_choices, BLOCK_N):
            choices = start + tl.arange(0, BLOCK_N)[None, :]
            ranks = _load_ranks(score_rows, choices, num_choices, TOP_K, NUM_LOCAL)
            is_above = ranks > pivot
            counts += is_above.to(tl.int32)
            min_above = tl.where(is_above, tl.minimum(min_above, ranks), min_above)
            max_below = tl.where(is_above, max_below, tl.maximum(max_below, ranks))
        count = tl.sum(counts, 1, keep_dims=True)
        # With exactly `TOP_K` above the pivot, both move, and so cross.
        raise_low = (low < high) & (count >= TOP_K)
        lower_high = (low < high) & (count <= TOP_K)
        low = tl.where(raise_low, tl.min(min_above, 1, keep_dims=True), low)
        high = tl.where(lower_high, tl.max(max_below, 1, keep_dims=True), high)
        num_above = tl.where(lower_high, count, num_above)
    return high, num_above


@triton.jit(do_not_specialize=["num_rows", "num_sequences"])
def select_top_k(
    scores: tl.tensor,
    scores_stride: tl.tensor,
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr,
    SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Lists each row's best choices in ascending order, padded with -1. Ties go to the earliest."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    _sequence, positions = locate_tokens(
        rows // ROWS_PER_TOKEN, query_starts, sequence_lengths, num_sequences
    )
    # There are none for padding, or past the last row.
    num_choices = (last_keys(positions, TOKENS_PER_KEY) + SPAN) // SPAN
    score_rows = scores + rows.to(tl.int64) * scores_stride
    out_rows = out + rows.to(tl.int64) * TOP_K
    cutoff, num_above = _find_cutoff(score_rows, num_choices, TOP_K, NUM_LOCAL, BLOCK_M, BLOCK_N)

    ties_left = TOP_K - num_above
    num_listed = tl.zeros((BLOCK_M, 1), tl.int32)
    for start in range(0, tl.max(num_choices), BLOCK_N):
        choices = start + tl.arange(0, BLOCK_N)[None, :]
        ranks = _load_ranks(score_rows, choices, num_choices, TOP_K, NUM_LOCAL)
        is_tie = (ranks == cutoff) & (choices < num_choices)
        ties = is_tie.to(tl.int32)
        is_chosen = (ranks > cutoff) | (is_tie & (tl.cumsum(ties, 1) <= ties_left))
        chosen = is_chosen.to(tl.int32)
        tl.store(out_rows + num_listed + tl.cumsum(chosen, 1) - 1, choices, is_chosen)
        ties_left -= tl.sum(ties, 1, keep_dims=True)
        num_listed += tl.sum(chosen, 1, keep_dims=True)
    for start in range(0, TOP_K, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        tl.store(
            out_rows + columns, -1, (rows < num_rows) & (columns >= num_listed) & (columns < TOP_K)
        )
