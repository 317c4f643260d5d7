"""Paged attention for batches that mix prefills and decodes, in segments of keys.

Triton copies later tiles of keys and values while the products run. It divides `num_stages - 1`
evenly among a chain of loads, and here the block table's come first: with 3 stages it waits for
each tile as soon as it has asked for it, and with 5 it is one tile ahead. Sparse attention, whose
chain starts at the selection, needs 7.

Segments and their tiles must stay two loops. In one loop that merges under an `if`, Triton 3.7
reads the second product on sm_90 without waiting for it.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.cache_kernels import load_heads
from manyrail_kernels_triton.online_softmax import (
    cap_scores,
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


@triton.jit
def _locate_keys(
    block_table: tl.tensor,
    start: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    SLIDING_WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A dense tile's blocks, each key's slot in its block, and a mask: other slots may hold NaN.

    The three share no vector, which the pipeline would keep in registers from stage to stage.
    """
    columns = tl.arange(0, BLOCK_N)
    blocks = tl.load(block_table + tl.minimum(start + columns, end_key - 1) // BLOCK_SIZE)
    slots = columns % BLOCK_SIZE
    if BLOCK_N % BLOCK_SIZE != 0:
        slots = (start % BLOCK_SIZE + columns) % BLOCK_SIZE
    mask = columns < end_key - start
    if SLIDING_WINDOW is not None:
        mask &= columns >= first_key - start
    return blocks, slots, mask


@triton.jit
def _shared_keys(
    positions: tl.tensor, is_causal: tl.constexpr, SLIDING_WINDOW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A range of keys that every row sees. The tiles within it need no mask."""
    start = 0
    end = 0
    if is_causal:
        end = tl.min(positions, 0) + 1
        if SLIDING_WINDOW is not None:
            start = tl.max(positions, 0) + 1 - SLIDING_WINDOW
    return start, end


@triton.jit
def _locate_outputs(
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The tile's rows of the output, and their mask. Searching again frees their registers."""
    _sequence, tokens, heads, _positions, row_mask, _first_key, _end_key = locate_tile(
        query_starts, sequence_lengths, num_sequences, QUERIES_PER_KV, None, NUM_SELECTED, BLOCK_M
    )
    return tokens * (NUM_KV_HEADS * QUERIES_PER_KV) + heads, row_mask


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
    MASK_EVERY_TILE: tl.constexpr,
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
    if selections is not None:
        selection, position = locate_selection(
            selections, tokens, positions, NUM_KV_HEADS, NUM_SELECTED // SPAN
        )
    is_causal: tl.constexpr = selections is None and key_ends is None
    shared_start, shared_end = _shared_keys(positions, is_causal, SLIDING_WINDOW)
    columns = tl.arange(0, BLOCK_N)
    row_max, row_sum, acc = empty_state(BLOCK_M, HEAD_SIZE_PADDED)
    for segment in range(first_segment, end_segment, tl.num_programs(2)):
        segment_max, segment_sum, segment_acc = empty_state(BLOCK_M, HEAD_SIZE_PADDED)
        first = tl.maximum(segment * SEGMENT_SIZE, first_key // BLOCK_N * BLOCK_N)
        for start in range(first, tl.minimum((segment + 1) * SEGMENT_SIZE, end_key), BLOCK_N):
            if selections is None:
                blocks, slots, key_mask = _locate_keys(
                    block_table, start, first_key, end_key, SLIDING_WINDOW, BLOCK_SIZE, BLOCK_N
                )
                key_positions = start + columns
            else:
                key_positions, key_mask = selected_keys(
                    selection, position, start + columns, start + columns < end_key, SPAN
                )
                blocks = tl.load(block_table + key_positions // BLOCK_SIZE, key_mask, 0)
                slots = key_positions % BLOCK_SIZE
            pages = blocks.to(tl.int64) * NUM_KV_HEADS + tl.program_id(1)
            head_index = (pages * BLOCK_SIZE + slots)[:, None]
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
            scores = cap_scores(dot_products(query, keys, BLOCK_K) * scale, SOFT_CAP)
            if MASK_EVERY_TILE or (start < shared_start) | (start + BLOCK_N > shared_end):
                distance = positions[:, None] - key_positions[None, :]
                scores = mask_scores(scores, distance, SLIDING_WINDOW, min_distance)
            segment_max, segment_sum, segment_acc = online_softmax_step(
                segment_max, segment_sum, segment_acc, scores, values.to(query.dtype)
            )
        if segment_stats is None:
            row_max, row_sum, acc = merge_states(
                row_max, row_sum, acc, segment_max, segment_sum, segment_acc
            )
        else:
            rows, mask = _locate_outputs(
                query_starts,
                sequence_lengths,
                num_sequences,
                NUM_KV_HEADS,
                QUERIES_PER_KV,
                NUM_SELECTED,
                BLOCK_M,
            )
            index = rows * num_segments + segment
            store_segment(
                out, segment_stats, index, mask, segment_max, segment_sum, segment_acc, HEAD_SIZE
            )
    if segment_stats is None:
        rows, mask = _locate_outputs(
            query_starts,
            sequence_lengths,
            num_sequences,
            NUM_KV_HEADS,
            QUERIES_PER_KV,
            NUM_SELECTED,
            BLOCK_M,
        )
        output = normalize(row_max, row_sum, acc, sinks, heads)
        tl.store(out + rows[:, None] * HEAD_SIZE + dims, output, mask[:, None] & (dims < HEAD_SIZE))
