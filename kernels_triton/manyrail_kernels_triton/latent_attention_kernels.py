"""Multi-query attention in which a key is also its own value."""

import triton
import triton.language as tl

from manyrail_kernels_triton.cache_kernels import load_floats, lookup_slots
from manyrail_kernels_triton.online_softmax import (
    dot_products,
    empty_state,
    initial_state,
    mask_scores,
    normalize,
    online_softmax_step,
    store_log_sums,
)
from manyrail_kernels_triton.segments_kernels import merge_states, store_segment
from manyrail_kernels_triton.tiles import locate_selection, locate_tile, selected_keys


@triton.jit
def _first_tile(
    start: tl.tensor, first_key: tl.tensor, SLIDING_WINDOW: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Skips the tiles before a window. Without one, `first_key` must not take a register."""
    if SLIDING_WINDOW is not None:
        start = tl.maximum(start, first_key // BLOCK_N * BLOCK_N)
    return start


@triton.jit
def _in_range(
    keys: tl.tensor, first_key: tl.tensor, end_key: tl.tensor, SLIDING_WINDOW: tl.constexpr
) -> tl.tensor:
    """Marks the keys that may be read. Any other slot may hold NaN."""
    mask = keys < end_key
    if SLIDING_WINDOW is not None:
        mask &= keys >= first_key
    return mask


@triton.jit(do_not_specialize=["num_sequences", "table_width", "num_segments"])
def attend_latent(
    queries: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    rope_queries: tl.tensor,
    rope_token_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    cache: tl.tensor,
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    selections: tl.tensor,
    out: tl.tensor,
    segment_stats: tl.tensor,
    num_segments: tl.tensor,
    prior_scores: tl.tensor,
    prior_values: tl.tensor,
    log_sums: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    LATENT_SIZE_PADDED: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    ROPE_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attention for one tile of queries, as `SegmentedAttention` launches it.

    Each tile of latent vectors is loaded once, and enters both products. There is one KV head.
    A key's rotary part, if it has one, follows its latent vector, and enters only the scores.
    """
    sequence, tokens, heads, positions, row_mask, first_key, end_key = locate_tile(
        query_starts,
        sequence_lengths,
        num_sequences,
        QUERIES_PER_KV,
        SLIDING_WINDOW,
        NUM_SELECTED,
        BLOCK_M,
        TOKENS_PER_KEY,
    )
    first_segment = first_key // SEGMENT_SIZE + tl.program_id(2)
    end_segment = (end_key + SEGMENT_SIZE - 1) // SEGMENT_SIZE
    # With a prior, a query has a result even if it has no keys.
    if (first_segment >= end_segment) & (prior_scores is None):
        return

    dims = tl.arange(0, LATENT_SIZE_PADDED)[None, :]
    query_mask = row_mask[:, None] & (dims < LATENT_SIZE)
    query_rows = queries + tokens * token_stride + heads.to(tl.int64) * head_stride
    query = tl.load(query_rows[:, None] + dims, query_mask, 0.0)
    if ROPE_SIZE > 0:
        rope_dims = tl.arange(0, ROPE_SIZE_PADDED)[None, :]
        rope_mask = row_mask[:, None] & (rope_dims < ROPE_SIZE)
        rope_offsets = tokens * rope_token_stride + heads.to(tl.int64) * rope_head_stride
        rope_query = tl.load(rope_queries + rope_offsets[:, None] + rope_dims, rope_mask, 0.0)
    block_table = block_tables + sequence * table_width
    output_rows = tokens * QUERIES_PER_KV + heads
    if selections is not None:
        selection, position = locate_selection(
            selections, tokens, positions, NUM_KV_HEADS, NUM_SELECTED
        )
    row_max, row_sum, acc = initial_state(
        prior_scores, prior_values, output_rows, row_mask, LATENT_SIZE, LATENT_SIZE_PADDED
    )
    for segment in range(first_segment, end_segment, tl.num_programs(2)):
        segment_max, segment_sum, segment_acc = empty_state(BLOCK_M, LATENT_SIZE_PADDED)
        first = _first_tile(segment * SEGMENT_SIZE, first_key, SLIDING_WINDOW, BLOCK_N)
        for start in range(first, tl.minimum((segment + 1) * SEGMENT_SIZE, end_key), BLOCK_N):
            key_positions = start + tl.arange(0, BLOCK_N)
            key_mask = _in_range(key_positions, first_key, end_key, SLIDING_WINDOW)
            if selections is not None:
                key_positions, key_mask = selected_keys(
                    selection, position, key_positions, key_mask, 1
                )
            slots = lookup_slots(block_table, key_positions, key_mask, BLOCK_SIZE, TOKENS_PER_KEY)
            key_rows = cache + slots[:, None] * (LATENT_SIZE + ROPE_SIZE)
            latent = load_floats(key_rows + dims, key_mask[:, None] & (dims < LATENT_SIZE))
            latent = latent.to(query.dtype)
            scores = dot_products(query, latent, BLOCK_K)
            if ROPE_SIZE > 0:
                rope_keys = load_floats(
                    key_rows + LATENT_SIZE + rope_dims, key_mask[:, None] & (rope_dims < ROPE_SIZE)
                )
                scores += dot_products(rope_query, rope_keys, BLOCK_K)
            distance = positions[:, None] - key_positions[None, :]
            scores = mask_scores(scores * scale, distance, SLIDING_WINDOW)
            segment_max, segment_sum, segment_acc = online_softmax_step(
                segment_max, segment_sum, segment_acc, scores, latent
            )
        if segment_stats is None:
            row_max, row_sum, acc = merge_states(
                row_max, row_sum, acc, segment_max, segment_sum, segment_acc
            )
        else:
            index = output_rows * num_segments + segment
            store_segment(
                out,
                segment_stats,
                index,
                row_mask,
                segment_max,
                segment_sum,
                segment_acc,
                LATENT_SIZE,
            )
    if segment_stats is None:
        output = normalize(row_max, row_sum, acc, None, heads)
        tl.store(out + output_rows[:, None] * LATENT_SIZE + dims, output, query_mask)
        store_log_sums(log_sums, output_rows, row_mask, row_max, row_sum)
