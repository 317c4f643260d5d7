"""Bidirectional attention within each sequence of a packed batch, without a cache.

A head is its first `MAIN_SIZE` features, and a tail of up to `TAIL_SIZE` more. Each part has a tile
of its own.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.online_softmax import (
    accumulate,
    dot_products,
    empty_state,
    exponentiate,
)
from manyrail_kernels_triton.tiles import locate_rows


@triton.jit
def _load_part(
    heads: tl.tensor, row_mask: tl.tensor, dims: tl.tensor, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    """Loads features `dims` of the heads at these addresses. Masked ones are zeros."""
    mask = row_mask[:, None] & (dims < HEAD_SIZE)[None, :]
    return tl.load(heads[:, None] + dims[None, :], mask, 0.0)


@triton.jit
def _store_part(
    heads: tl.tensor, row_mask: tl.tensor, dims: tl.tensor, x: tl.tensor, HEAD_SIZE: tl.constexpr
) -> None:
    mask = row_mask[:, None] & (dims < HEAD_SIZE)[None, :]
    tl.store(heads[:, None] + dims[None, :], x, mask)


@triton.jit
def _relative_bias(
    bias: tl.tensor, heads: tl.tensor, distance: tl.tensor, REACH: tl.constexpr
) -> tl.tensor:
    """Each score's bias. `distance` is the key's position minus the query's."""
    centres = heads * (2 * REACH + 1) + REACH
    return tl.load(bias + (centres[:, None] + tl.minimum(tl.maximum(distance, -REACH), REACH)))


@triton.jit(do_not_specialize=["num_sequences"])
def attend_packed(
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    sequence_starts: tl.tensor,
    num_sequences: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MAIN_SIZE: tl.constexpr,
    TAIL_SIZE: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    BIAS_REACH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attention for one tile of queries and one KV head."""
    _sequence, start, length, first_row = locate_rows(
        sequence_starts, num_sequences, QUERIES_PER_KV, BLOCK_M
    )
    if first_row >= length * QUERIES_PER_KV:
        return
    start = start.to(tl.int64)
    first_key = 0
    end_key = length
    if MAX_DISTANCE is not None:
        last_position = (first_row + BLOCK_M - 1) // QUERIES_PER_KV
        first_key = tl.maximum(first_row // QUERIES_PER_KV - MAX_DISTANCE, 0)
        end_key = tl.minimum(last_position + MAX_DISTANCE + 1, length)

    kv_head = tl.program_id(1)
    rows = first_row + tl.arange(0, BLOCK_M)
    positions = rows // QUERIES_PER_KV
    row_mask = positions < length
    tokens = start + positions
    heads = kv_head * QUERIES_PER_KV + rows % QUERIES_PER_KV
    query_heads = queries + tokens * query_stride + heads * HEAD_SIZE
    dims = tl.arange(0, MAIN_SIZE)
    query = _load_part(query_heads, row_mask, dims, HEAD_SIZE)
    row_max, row_sum, acc = empty_state(BLOCK_M, MAIN_SIZE)
    if TAIL_SIZE > 0:
        tail_dims = MAIN_SIZE + tl.arange(0, TAIL_SIZE)
        tail_query = _load_part(query_heads, row_mask, tail_dims, HEAD_SIZE)
        tail_acc = tl.zeros((BLOCK_M, TAIL_SIZE), tl.float32)

    columns = tl.arange(0, BLOCK_N)
    for first in range(first_key, end_key, BLOCK_N):
        key_positions = first + columns
        key_mask = key_positions < end_key
        token = start + first  # in 64 bits, which offsets within a tile do not need
        key_heads = keys + token * key_stride + (columns * key_stride + kv_head * HEAD_SIZE)
        value_heads = values + token * value_stride + (columns * value_stride + kv_head * HEAD_SIZE)

        scores = dot_products(query, _load_part(key_heads, key_mask, dims, HEAD_SIZE), BLOCK_K)
        if TAIL_SIZE > 0:
            tail_keys = _load_part(key_heads, key_mask, tail_dims, HEAD_SIZE)
            scores += dot_products(tail_query, tail_keys, BLOCK_K)
        scores *= scale
        distance = key_positions[None, :] - positions[:, None]
        if bias is not None:
            scores += _relative_bias(bias, heads, distance, BIAS_REACH)
        visible = key_mask[None, :]
        if MAX_DISTANCE is not None:
            visible &= tl.abs(distance) <= MAX_DISTANCE
        scores = tl.where(visible, scores, -float("inf"))

        row_max, probs, alpha = exponentiate(row_max, scores)
        row_sum = row_sum * alpha + tl.sum(probs, 1)
        acc = accumulate(acc, alpha, probs, _load_part(value_heads, key_mask, dims, HEAD_SIZE))
        if TAIL_SIZE > 0:
            tail_values = _load_part(value_heads, key_mask, tail_dims, HEAD_SIZE)
            tail_acc = accumulate(tail_acc, alpha, probs, tail_values)

    output_heads = out + (tokens * (NUM_KV_HEADS * QUERIES_PER_KV) + heads) * HEAD_SIZE
    _store_part(output_heads, row_mask, dims, acc / row_sum[:, None], HEAD_SIZE)
    if TAIL_SIZE > 0:
        _store_part(output_heads, row_mask, tail_dims, tail_acc / row_sum[:, None], HEAD_SIZE)
