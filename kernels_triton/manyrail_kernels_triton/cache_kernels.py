"""Stores to and loads from the paged caches, in each of their dtypes.

A `head_index` counts the (block, KV head, token) vectors before this one in a KV cache. An int8
cache comes with `scales`, one for each of those vectors.

A token cache has one key for every `TOKENS_PER_KEY` tokens, laid out as `sdk.pooling` says.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.quantization import encode_fp8, encode_int8, widen_fp8
from manyrail_kernels_triton.rowwise_kernels import row_indices
from manyrail_kernels_triton.tiles import locate_tokens


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads from a cache of floats. Masked elements are zeros."""
    x = tl.load(pointers, mask, 0.0)
    if tl.constexpr(x.dtype.primitive_bitwidth) == 8:
        x = widen_fp8(x)
    return x


@triton.jit
def _store_floats(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    x = x.to(tl.float32)
    if tl.constexpr(pointers.dtype.element_ty.primitive_bitwidth) == 8:
        x = encode_fp8(x).to(pointers.dtype.element_ty, bitcast=True)
    elif pointers.dtype.element_ty == tl.float16:  # saturate: one infinite key would give NaN
        x = tl.where(x > 65504, 65504.0, tl.where(x < -65504, -65504.0, x))
    tl.store(pointers, x, mask)


@triton.jit
def _key_slots(
    blocks: tl.tensor, positions: tl.tensor, BLOCK_SIZE: tl.constexpr, TOKENS_PER_KEY: tl.constexpr
) -> tl.tensor:
    """The slots of the keys whose last tokens are at `positions`, in `blocks`."""
    keys_per_block: tl.constexpr = (BLOCK_SIZE + TOKENS_PER_KEY - 1) // TOKENS_PER_KEY
    return blocks * keys_per_block + positions % BLOCK_SIZE // TOKENS_PER_KEY


@triton.jit
def lookup_slots(
    block_table: tl.tensor,
    keys: tl.tensor,
    mask: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr,
) -> tl.tensor:
    """The slots that hold these keys of a sequence."""
    positions = keys * TOKENS_PER_KEY + (TOKENS_PER_KEY - 1)
    blocks = tl.load(block_table + positions // BLOCK_SIZE, mask, 0).to(tl.int64)
    return _key_slots(blocks, positions, BLOCK_SIZE, TOKENS_PER_KEY)


@triton.jit
def load_heads(
    cache: tl.tensor,
    scales: tl.tensor,
    head_index: tl.tensor,
    row_mask: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr,
) -> tl.tensor:
    """Loads keys or values. `head_index` and `row_mask` are `[n, 1]`; masked rows are zeros."""
    dims = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    pointers = cache + head_index * HEAD_SIZE + dims
    mask = row_mask & (dims < HEAD_SIZE)
    if scales is None:
        x = load_floats(pointers, mask)
    else:
        x = tl.load(pointers, mask, 0).to(tl.float32) * tl.load(scales + head_index, row_mask, 0.0)
    return x


@triton.jit
def _store_heads(
    cache: tl.tensor,
    scales: tl.tensor,
    head_index: tl.tensor,
    row_mask: tl.tensor,
    x: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> None:
    dims = tl.arange(0, x.shape[1])[None, :]
    pointers = cache + head_index * HEAD_SIZE + dims
    mask = row_mask & (dims < HEAD_SIZE)
    if scales is None:
        _store_floats(pointers, x, mask)
    else:
        codes, scale = encode_int8(x.to(tl.float32))
        tl.store(scales + head_index, scale, row_mask)
        tl.store(pointers, codes, mask)


@triton.jit(do_not_specialize=["num_rows"])
def write_cache(
    key: tl.tensor,
    key_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    slots: tl.tensor,
    num_rows: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes new keys and values to their slots. A row is one KV head of one token."""
    rows = row_indices(BLOCK_M)
    dims = tl.arange(0, BLOCK_N)[None, :]
    tokens = rows // NUM_KV_HEADS
    heads = rows % NUM_KV_HEADS
    slot = tl.load(slots + tokens, rows < num_rows, -1).to(tl.int64)
    head_index = (slot // BLOCK_SIZE * NUM_KV_HEADS + heads) * BLOCK_SIZE + slot % BLOCK_SIZE
    row_mask = slot >= 0
    columns = heads * HEAD_SIZE + dims
    mask = row_mask & (dims < HEAD_SIZE)
    keys = tl.load(key + tokens * key_stride + columns, mask, 0.0)
    values = tl.load(value + tokens * value_stride + columns, mask, 0.0)
    _store_heads(key_cache, key_scales, head_index, row_mask, keys, HEAD_SIZE)
    _store_heads(value_cache, value_scales, head_index, row_mask, values, HEAD_SIZE)


@triton.jit(do_not_specialize=["num_sequences", "num_rows"])
def write_tokens(
    key: tl.tensor,
    key_stride: tl.tensor,
    rope_key: tl.tensor,
    rope_stride: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    sequence_lengths: tl.tensor,
    num_sequences: tl.tensor,
    num_rows: tl.tensor,
    KEY_SIZE: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS_PER_KEY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes each key from its last token's row, followed by its rotary key if there is one."""
    rows = row_indices(BLOCK_M)
    dims = tl.arange(0, BLOCK_N)[None, :]
    slot = tl.load(slots + rows, rows < num_rows, -1).to(tl.int64)
    if TOKENS_PER_KEY > 1:
        _sequence, positions = locate_tokens(rows, query_starts, sequence_lengths, num_sequences)
        is_last = (slot >= 0) & (positions % TOKENS_PER_KEY == TOKENS_PER_KEY - 1)
        key_slot = _key_slots(slot // BLOCK_SIZE, positions, BLOCK_SIZE, TOKENS_PER_KEY)
        slot = tl.where(is_last, key_slot, -1)
    target = cache + slot * (KEY_SIZE + ROPE_SIZE) + dims
    mask = (slot >= 0) & (dims < KEY_SIZE)
    _store_floats(target, tl.load(key + rows * key_stride + dims, mask, 0.0), mask)
    if ROPE_SIZE > 0:
        mask = (slot >= 0) & (dims < ROPE_SIZE)
        source = rope_key + rows * rope_stride + dims
        _store_floats(target + KEY_SIZE, tl.load(source, mask, 0.0), mask)
