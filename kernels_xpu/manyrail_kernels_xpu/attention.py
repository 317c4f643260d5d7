"""Paged attention for Intel's GPUs.

It differs from the CUDA kernel in two ways. A tile of keys never crosses a page, so it is one
dense rectangle behind one table lookup, where a gather would hold an address for each key.
And there is one running softmax, where segments would need a second accumulator. Both spare the
register file. Long decodes are not split.
"""

import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.cache import PagedAttention
from manyrail_kernels_triton.cache_kernels import load_heads
from manyrail_kernels_triton.softmax import absorb_keys, empty_state, locate_tile


@triton.jit(do_not_specialize=["num_sequences", "table_width"])
def attend_pages(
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
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, tokens, heads, positions, live, first_key, end_key = locate_tile(
        query_starts, lengths, num_sequences, GROUP, WINDOW, ROWS
    )
    if first_key >= end_key:
        return
    slots, features = tl.arange(0, COLUMNS)[:, None], tl.arange(0, FEATURES)[None, :]
    columns = heads[:, None] * HEAD_SIZE + features
    inside = live[:, None] & (features < HEAD_SIZE)
    query = tl.load(queries + tokens[:, None] * query_stride + columns, inside, 0.0)
    peak, total, weighted = empty_state(ROWS, FEATURES)
    for start in range(first_key // COLUMNS * COLUMNS, end_key, COLUMNS):
        block = tl.load(block_tables + sequence * table_width + start // BLOCK_SIZE).to(tl.int64)
        places = (block * KV_HEADS + tl.program_id(1)) * BLOCK_SIZE + start % BLOCK_SIZE + slots
        written = (slots >= first_key - start) & (slots < end_key - start)  # others may hold NaN
        keys = load_heads(key_cache, key_scales, places, written, HEAD_SIZE, FEATURES)
        values = load_heads(value_cache, value_scales, places, written, HEAD_SIZE, FEATURES)
        distance = positions[:, None] - start - tl.arange(0, COLUMNS)[None, :]
        peak, total, weighted = absorb_keys(
            peak, total, weighted, query, keys, values, distance, scale, WINDOW, SOFT_CAP
        )
    target = out + tokens[:, None] * (KV_HEADS * GROUP * HEAD_SIZE) + columns
    tl.store(target, weighted / total[:, None], inside)


class Attention(PagedAttention):
    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)
        if spec.block_size % self.tile.columns:
            raise sdk.Unsupported(f"blocks must be a multiple of {self.tile.columns} tokens")

    def attend(self, layer: int, query: Tensor) -> Tensor:
        out = query.new_empty(len(query), query[0].numel())
        arguments = (*self.arguments(layer, query), out)
        self.launch(attend_pages, self.grid(query), self.tile, *arguments, **self.constants)
        return out
