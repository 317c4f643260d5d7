"""Paged attention for batches that mix prefills and decodes, in segments of keys."""

import triton
import triton.language as tl

from manyrail_kernels_triton.cache_kernels import load_heads
from manyrail_kernels_triton.online_softmax import (
    dot_products,
    empty_state,
    mask_scores,
    normalize,
    online_softmax_step,
)
from manyrail_kernels_triton.segments_kernels import merge_states, store_segment
from manyrail_kernels_triton.tiles import (
    load_key_ends,
    locate_selection,
    locate_tile,
    selected_keys,
)


@triton.jit(do_not_specialize=["num_sequences", "table_width", "num_segments"])
def attend(
    queries: tl.tensor,
    query_stride: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    selections: tl.tensor,
    key_ends: tl.tensor,
    out: tl.tensor,
    segment_stats: tl.tensor,
    num_segments: tl.tensor,
    sinks: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    SPAN: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attention for one tile of queries and one KV head, as `SegmentedAttention` launches it."""
    sequence, tokens, heads, positions, row_mask, first_key, end_key = locate_tile(
        query_starts,
        sequence_lengths,
        num_sequences,
        QUERIES_PER_KV,
        SLIDING_WINDOW,
        NUM_SELECTED,
        BLOCK_M,
    )
    min_distance = 0
    if key_ends is not None:
        min_distance, end_key = load_key_ends(key_ends, tokens, positions, row_mask)
    first_segment = first_key // SEGMENT_SIZE
    end_segment = (end_key + SEGMENT_SIZE - 1) // SEGMENT_SIZE
    first_segment += tl.program_id(2)
    if first_segment >= end_segment:
        return

    dims = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    query_mask = row_mask[:, None] & (dims < HEAD_SIZE)
    query = tl.load(
        queries + (tokens * query_stride + heads * HEAD_SIZE)[:, None] + dims, query_mask, 0.0
    )
    block_table = block_tables + sequence * table_width
    output_rows = tokens * (NUM_KV_HEADS * QUERIES_PER_KV) + heads
    if selections is not None:
        selection, position = locate_selection(
            selections, tokens, positions, NUM_KV_HEADS, NUM_SELECTED // SPAN
        )
    row_max, row_sum, acc = empty_state(BLOCK_M, HEAD_SIZE_PADDED)
    for segment in range(first_segment, end_segment, tl.num_programs(2)):
        segment_max, segment_sum, segment_acc = empty_state(BLOCK_M, HEAD_SIZE_PADDED)
        first = tl.maximum(segment * SEGMENT_SIZE, first_key // BLOCK_N * BLOCK_N)
        for start in range(first, tl.minimum((segment + 1) * SEGMENT_SIZE, end_key), BLOCK_N):
            key_positions = start + tl.arange(0, BLOCK_N)
            # Any other slot may hold NaN.
            key_mask = (key_positions >= first_key) & (key_positions < end_key)
            if selections is not None:
                key_positions, key_mask = selected_keys(
                    selection, position, key_positions, key_mask, SPAN
                )
            blocks = tl.load(block_table + key_positions // BLOCK_SIZE, key_mask, 0).to(tl.int64)
            pages = blocks * NUM_KV_HEADS + tl.program_id(1)
            head_index = (pages * BLOCK_SIZE + key_positions % BLOCK_SIZE)[:, None]
            keys = load_heads(
                key_cache, key_scales, head_index, key_mask[:, None], HEAD_SIZE, HEAD_SIZE_PADDED
            )
            values = load_heads(
                value_cache,
                value_scales,
                head_index,
                key_mask[:, None],
                HEAD_SIZE,
                HEAD_SIZE_PADDED,
            )
            distance = positions[:, None] - key_positions[None, :]
            scores = dot_products(query, keys, BLOCK_K) * scale
            scores = mask_scores(scores, distance, SLIDING_WINDOW, SOFT_CAP, min_distance)
            segment_max, segment_sum, segment_acc = online_softmax_step(
                segment_max, segment_sum, segment_acc, scores, values.to(query.dtype)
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
                HEAD_SIZE,
            )
    if segment_stats is None:
        output = normalize(row_max, row_sum, acc, sinks, heads)
        tl.store(out + output_rows[:, None] * HEAD_SIZE + dims, output, query_mask)
