"""Attention in segments, which gives the same bits with split-KV and without.

Keys are split into segments at fixed positions. Each is attended to separately, and the segments'
softmax states are merged from left to right. One program may do all of that for its tile. Or, to
fill the device during long decodes, several programs divide the segments (split-KV) and
`reduce_segments` merges them. The arithmetic is the same either way.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.online_softmax import initial_state, normalize, store_log_sums
from manyrail_kernels_triton.tiles import load_key_ends, locate_tile


@triton.jit
def merge_states(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
    next_acc: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Merges the next segment's softmax state into the running one."""
    new_max = tl.maximum(row_max, next_max)
    shift = tl.where(new_max == -float("inf"), 0.0, new_max)
    old_scale = tl.exp(row_max - shift)
    next_scale = tl.exp(next_max - shift)
    # Explicit FMAs, or the compiler might fuse a different product in each of the two kernels.
    old_scale_2d = tl.broadcast_to(old_scale[:, None], acc.shape)
    acc = tl.fma(acc, old_scale_2d, next_acc * next_scale[:, None])
    return new_max, tl.fma(row_sum, old_scale, next_sum * next_scale), acc


@triton.jit
def store_segment(
    segment_outputs: tl.tensor,
    segment_stats: tl.tensor,
    segment_index: tl.tensor,
    row_mask: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """Stores one segment's softmax state, for `reduce_segments`."""
    dims = tl.arange(0, acc.shape[1])[None, :]
    tl.store(segment_stats + 2 * segment_index, row_max, row_mask)
    tl.store(segment_stats + 2 * segment_index + 1, row_sum, row_mask)
    target = segment_outputs + segment_index[:, None] * HEAD_SIZE + dims
    tl.store(target, acc, row_mask[:, None] & (dims < HEAD_SIZE))


@triton.jit(do_not_specialize=["num_sequences", "num_segments"])
def reduce_segments(
    segment_outputs: tl.tensor,
    segment_stats: tl.tensor,
    num_segments: tl.tensor,
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    key_ends: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    prior_scores: tl.tensor,
    prior_values: tl.tensor,
    log_sums: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Merges split-KV's segments. It has attention's own tiles, so it reads only written ones."""
    _sequence, tokens, heads, positions, row_mask, first_key, end_key = locate_tile(
        query_starts,
        sequence_lengths,
        num_sequences,
        QUERIES_PER_KV,
        SLIDING_WINDOW,
        NUM_SELECTED,
        BLOCK_M,
        TOKENS_PER_KEY,
    )
    if key_ends is not None:
        _min_distance, end_key = load_key_ends(key_ends, tokens, positions, row_mask)
    dims = tl.arange(0, BLOCK_N)[None, :]
    query_mask = row_mask[:, None] & (dims < HEAD_SIZE)
    output_rows = tokens * (NUM_KV_HEADS * QUERIES_PER_KV) + heads
    row_max, row_sum, acc = initial_state(
        prior_scores, prior_values, output_rows, row_mask, HEAD_SIZE, BLOCK_N
    )
    for segment in range(first_key // SEGMENT_SIZE, (end_key + SEGMENT_SIZE - 1) // SEGMENT_SIZE):
        segment_index = output_rows * num_segments + segment
        row_max, row_sum, acc = merge_states(
            row_max,
            row_sum,
            acc,
            tl.load(segment_stats + 2 * segment_index, row_mask, 0.0),
            tl.load(segment_stats + 2 * segment_index + 1, row_mask, 1.0),
            tl.load(segment_outputs + segment_index[:, None] * HEAD_SIZE + dims, query_mask, 0.0),
        )
    output = normalize(row_max, row_sum, acc, sinks, heads)
    tl.store(out + output_rows[:, None] * HEAD_SIZE + dims, output, query_mask)
    store_log_sums(log_sums, output_rows, row_mask, row_max, row_sum)
