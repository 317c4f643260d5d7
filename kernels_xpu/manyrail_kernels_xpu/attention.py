"""Paged attention for Intel's GPUs.

It differs from the CUDA kernel in two ways, both to save registers. A tile of keys never crosses
a block, so it is one contiguous load after one block-table lookup, where a gather would hold an
address for each key. And there is a single online softmax, where segments would need a second
accumulator; so there is no split-KV for long decodes.

Only sparse attention whose spans are shorter than a tile gathers, so that its tiles are full.
"""

import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.cache import PagedAttention
from manyrail_kernels_triton.cache_kernels import load_heads
from manyrail_kernels_triton.online_softmax import (
    cap_scores,
    dot_products,
    empty_state,
    mask_scores,
    normalize,
    online_softmax_step,
)
from manyrail_kernels_triton.tiles import (
    Tiling,
    load_key_ends,
    locate_selection,
    locate_tile,
    selected_keys,
)


@triton.jit(do_not_specialize=["num_sequences", "table_width"])
def attend_pages(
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
    sinks: tl.tensor,
    out: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    SPAN: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    GATHERS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attention for one tile of queries and one KV head."""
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
    if first_key >= end_key:
        return
    slots = tl.arange(0, BLOCK_N)[:, None]
    dims = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    columns = heads[:, None] * HEAD_SIZE + dims
    query_mask = row_mask[:, None] & (dims < HEAD_SIZE)
    query = tl.load(queries + tokens[:, None] * query_stride + columns, query_mask, 0.0)
    block_table = block_tables + sequence * table_width
    row_max, row_sum, acc = empty_state(BLOCK_M, HEAD_SIZE_PADDED)
    # Dense attention reads one range of keys, as does a gather. Otherwise each span is one.
    num_ranges = 1
    if selections is not None:
        selection, position = locate_selection(
            selections, tokens, positions, NUM_KV_HEADS, NUM_SELECTED // SPAN
        )
        if not GATHERS:
            num_ranges = (end_key + SPAN - 1) // SPAN
    for index in range(num_ranges):
        first = first_key
        end = end_key
        if selections is not None and not GATHERS:
            span = tl.load(selection + index)
            first = tl.maximum(span, 0) * SPAN
            end = tl.minimum((span + 1) * SPAN, position + 1)
        for start in range(first // BLOCK_N * BLOCK_N, end, BLOCK_N):
            key_positions = start + tl.arange(0, BLOCK_N)
            in_range = (key_positions >= first) & (key_positions < end)  # others may hold NaN
            if GATHERS:
                key_positions, in_range = selected_keys(
                    selection, position, key_positions, in_range, SPAN
                )
                block = tl.load(block_table + key_positions // BLOCK_SIZE, in_range, 0)[:, None]
                offsets = key_positions[:, None] % BLOCK_SIZE
            else:
                block = tl.load(block_table + start // BLOCK_SIZE)
                offsets = start % BLOCK_SIZE + slots
            page = block.to(tl.int64) * NUM_KV_HEADS + tl.program_id(1)
            head_index = page * BLOCK_SIZE + offsets
            key_mask = in_range[:, None]
            keys = load_heads(
                key_cache, key_scales, head_index, key_mask, HEAD_SIZE, HEAD_SIZE_PADDED
            )
            values = load_heads(
                value_cache, value_scales, head_index, key_mask, HEAD_SIZE, HEAD_SIZE_PADDED
            )
            distance = positions[:, None] - key_positions[None, :]
            if selections is not None:
                distance = tl.where(in_range[None, :], distance, -1)
            scores = cap_scores(dot_products(query, keys, BLOCK_K) * scale, SOFT_CAP)
            scores = mask_scores(scores, distance, SLIDING_WINDOW, min_distance)
            row_max, row_sum, acc = online_softmax_step(
                row_max, row_sum, acc, scores, values.to(query.dtype)
            )
    target = out + tokens[:, None] * (NUM_KV_HEADS * QUERIES_PER_KV * HEAD_SIZE) + columns
    tl.store(target, normalize(row_max, row_sum, acc, sinks, heads), query_mask)


class Attention(PagedAttention):
    """Needs a block size that is a multiple of the tile's keys."""

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)
        keys_per_tile = self.tiling.config.block_n
        if spec.block_size % keys_per_tile:
            raise sdk.Unsupported(f"blocks must be a multiple of {keys_per_tile} tokens")

    def launch(
        self, tiling: Tiling, query: Tensor, arguments: tuple[object, ...], sinks: Tensor | None
    ) -> Tensor:
        out = query.new_empty(len(query), query[0].numel())
        grid = tiling.grid(len(query), len(self.batch.sequence_lengths))
        span = self.spec.sparse_span
        gathers = (
            tiling.num_selected is not None and span is not None and span < tiling.config.block_n
        )
        constants = self.constants | tiling.constants() | {"GATHERS": gathers}
        arguments = (*arguments, tiling.key_ends, sinks, out)
        self.launcher.launch(attend_pages, grid, tiling.config, *arguments, **constants)
        return out
