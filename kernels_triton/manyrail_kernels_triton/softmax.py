"""Device functions for attention: finding a tile's queries, and the online softmax.

A tile's rows are one sequence's new tokens, and within each token the query heads that read one
KV head. Grouped heads thus share one matrix product, and one reading of the cache.
"""

import triton
import triton.language as tl


@triton.jit
def locate_tile(
    query_starts: tl.tensor,
    lengths: tl.tensor,
    num_sequences: tl.tensor,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For program (tile, KV head): its sequence; each row's token, head, position and whether it
    is live; and the range of keys that any row sees, which is empty for a spare tile.

    Sequence `s` starts at tile `query_starts[s] * GROUP // ROWS + s`. That leaves a few tiles
    spare, but makes the grid depend on shapes alone, as a captured step needs.
    """
    tile = tl.program_id(0)
    sequence, end = tile * 0, num_sequences
    while end - sequence > 1:
        middle = (sequence + end) // 2
        reached = tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile
        sequence, end = tl.where(reached, middle, sequence), tl.where(reached, end, middle)
    start = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - start
    cached = tl.load(lengths + sequence) - count
    first_row = (tile - start * GROUP // ROWS - sequence) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    heads = tl.program_id(1) * GROUP + rows % GROUP

    end_key = cached + tl.minimum(count, (first_row + ROWS - 1) // GROUP + 1)
    end_key = tl.where(first_row < count * GROUP, end_key, 0)
    first_key = tile * 0
    if WINDOW is not None:
        first_key = tl.minimum(tl.maximum(cached + first_row // GROUP - WINDOW + 1, 0), end_key)
    tokens, positions = (start + rows // GROUP).to(tl.int64), cached + rows // GROUP
    return sequence.to(tl.int64), tokens, heads, positions, rows < count * GROUP, first_key, end_key


@triton.jit
def empty_state(ROWS: tl.constexpr, FEATURES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each row's highest score, its sum of weights, and its sum of weighted values."""
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    return peak, tl.full((ROWS,), 0.0, tl.float32), tl.full((ROWS, FEATURES), 0.0, tl.float32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the closed form cancels, and the series is exact to float32.
    square = x * x
    series = x * (
        1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    )
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def absorb_keys(
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    distance: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One step of the online softmax. `distance` is query less key position.

    Keys that a row cannot see leave its state as it was, to the bit.
    """
    scores = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee") * scale
    if SOFT_CAP is not None:
        scores = SOFT_CAP * _tanh(scores / SOFT_CAP)
    visible = distance >= 0
    if WINDOW is not None:
        visible &= distance < WINDOW
    scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
    weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
    weighted = tl.dot(
        weights.to(query.dtype),
        values.to(query.dtype),
        weighted * decay[:, None],
        input_precision="ieee",
    )
    return new_peak, total * decay + tl.sum(weights, 1), weighted
