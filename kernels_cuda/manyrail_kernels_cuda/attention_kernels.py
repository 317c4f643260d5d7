"""Paged attention for mixed batches.

Keys are cut into segments at fixed positions. Each is reduced on its own, and the segments are
folded from left to right. One program may do all of that for its tile; or, to fill the device
during long decodes, several programs share the segments out and `fold_segments` follows. The
arithmetic is the same either way.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.cache_kernels import load_heads
from manyrail_kernels_triton.softmax import absorb_keys, empty_state, locate_tile


@triton.jit
def _fold(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_weighted: tl.tensor,
) -> tuple[tl.tensor, ...]:
    new_peak = tl.maximum(peak, next_peak)
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    ours, theirs = tl.exp(peak - shift), tl.exp(next_peak - shift)
    # Spelt out, or the compiler might fuse a different product in each of the two kernels.
    ours_wide = tl.broadcast_to(ours[:, None], weighted.shape)
    weighted = tl.fma(weighted, ours_wide, next_weighted * theirs[:, None])
    return new_peak, tl.fma(total, ours, next_total * theirs), weighted


@triton.jit(do_not_specialize=["num_sequences", "table_width", "num_segments"])
def attend(
    queries: tl.tensor,
    query_stride: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    num_sequences: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    num_segments: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `statistics`, the third axis takes segments in turn, and each is stored undivided."""
    sequence, tokens, heads, positions, live, first_key, end_key = locate_tile(
        query_starts, lengths, num_sequences, GROUP, WINDOW, ROWS
    )
    first_segment, end_segment = first_key // SEGMENT, (end_key + SEGMENT - 1) // SEGMENT
    first_segment += tl.program_id(2)
    if first_segment >= end_segment:
        return

    features = tl.arange(0, FEATURES)[None, :]
    inside = live[:, None] & (features < HEAD_SIZE)
    query = tl.load(
        queries + (tokens * query_stride + heads * HEAD_SIZE)[:, None] + features, inside, 0.0
    )
    table = block_tables + sequence * table_width
    places = tokens * (KV_HEADS * GROUP) + heads
    peak, total, weighted = empty_state(ROWS, FEATURES)
    for segment in range(first_segment, end_segment, tl.num_programs(2)):
        part_peak, part_total, part_weighted = empty_state(ROWS, FEATURES)
        first = tl.maximum(segment * SEGMENT, first_key // COLUMNS * COLUMNS)
        for start in range(first, tl.minimum((segment + 1) * SEGMENT, end_key), COLUMNS):
            ids = start + tl.arange(0, COLUMNS)
            written = (ids >= first_key) & (ids < end_key)  # any other slot may hold NaN
            blocks = tl.load(table + ids // BLOCK_SIZE, written, 0).to(tl.int64)
            slots = ((blocks * KV_HEADS + tl.program_id(1)) * BLOCK_SIZE + ids % BLOCK_SIZE)[
                :, None
            ]
            keys = load_heads(key_cache, key_scales, slots, written[:, None], HEAD_SIZE, FEATURES)
            values = load_heads(
                value_cache, value_scales, slots, written[:, None], HEAD_SIZE, FEATURES
            )
            distance = positions[:, None] - ids[None, :]
            part_peak, part_total, part_weighted = absorb_keys(
                part_peak,
                part_total,
                part_weighted,
                query,
                keys,
                values,
                distance,
                scale,
                WINDOW,
                SOFT_CAP,
            )
        if statistics is None:
            peak, total, weighted = _fold(
                peak, total, weighted, part_peak, part_total, part_weighted
            )
        else:
            part = places * num_segments + segment
            tl.store(statistics + 2 * part, part_peak, live)
            tl.store(statistics + 2 * part + 1, part_total, live)
            tl.store(out + part[:, None] * HEAD_SIZE + features, part_weighted, inside)
    if statistics is None:
        tl.store(out + places[:, None] * HEAD_SIZE + features, weighted / total[:, None], inside)


@triton.jit(do_not_specialize=["num_sequences", "num_segments"])
def fold_segments(
    parts: tl.tensor,
    statistics: tl.tensor,
    num_segments: tl.tensor,
    query_starts: tl.tensor,
    lengths: tl.tensor,
    num_sequences: tl.tensor,
    out: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SEGMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Has the tiles of `attend`, so it reads exactly the segments that were written."""
    _sequence, tokens, heads, _positions, live, first_key, end_key = locate_tile(
        query_starts, lengths, num_sequences, GROUP, WINDOW, ROWS
    )
    features = tl.arange(0, COLUMNS)[None, :]
    inside, places = live[:, None] & (features < HEAD_SIZE), tokens * (KV_HEADS * GROUP) + heads
    peak, total, weighted = empty_state(ROWS, COLUMNS)
    for segment in range(first_key // SEGMENT, (end_key + SEGMENT - 1) // SEGMENT):
        part = places * num_segments + segment
        peak, total, weighted = _fold(
            peak,
            total,
            weighted,
            tl.load(statistics + 2 * part, live, 0.0),
            tl.load(statistics + 2 * part + 1, live, 1.0),
            tl.load(parts + part[:, None] * HEAD_SIZE + features, inside, 0.0),
        )
    tl.store(out + places[:, None] * HEAD_SIZE + features, weighted / total[:, None], inside)
