"""Writes heads to the cache and reads them back, in each of its types.

A head's `place` counts the heads before it. An int8 cache comes with `scales`, one for each place.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.codes import decode_fp8, encode_fp8, encode_int8
from manyrail_kernels_triton.rowwise_kernels import row_indices


@triton.jit
def load_heads(
    cache: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """`places` and `live` are columns. Heads that are not live are zero, whatever they hold."""
    features = tl.arange(0, FEATURES)[None, :]
    x = tl.load(cache + places * HEAD_SIZE + features, live & (features < HEAD_SIZE), 0.0)
    if scales is not None:
        x = x.to(tl.float32) * tl.load(scales + places, live, 0.0)
    elif cache.dtype.element_ty == tl.uint8:
        x = tl.where(x & 0x7F == 0x7F, float("nan"), decode_fp8(x))
    return x


@triton.jit
def _store_heads(
    cache: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    x: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> None:
    x, features = x.to(tl.float32), tl.arange(0, x.shape[1])[None, :]
    if scales is not None:
        x, scale = encode_int8(x)
        tl.store(scales + places, scale, live)
    elif cache.dtype.element_ty == tl.uint8:
        x = encode_fp8(x)
    elif cache.dtype.element_ty == tl.float16:  # one infinite key would spoil a whole sequence
        x = tl.where(x > 65504, 65504.0, tl.where(x < -65504, -65504.0, x))
    tl.store(cache + places * HEAD_SIZE + features, x, live & (features < HEAD_SIZE))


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
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, features = row_indices(ROWS), tl.arange(0, COLUMNS)[None, :]
    tokens, heads = rows // KV_HEADS, rows % KV_HEADS
    slot = tl.load(slots + tokens, rows < num_rows, -1).to(tl.int64)
    places = (slot // BLOCK_SIZE * KV_HEADS + heads) * BLOCK_SIZE + slot % BLOCK_SIZE
    live, columns = slot >= 0, heads * HEAD_SIZE + features
    inside = live & (features < HEAD_SIZE)
    keys = tl.load(key + tokens * key_stride + columns, inside, 0.0)
    values = tl.load(value + tokens * value_stride + columns, inside, 0.0)
    _store_heads(key_cache, key_scales, places, live, keys, HEAD_SIZE)
    _store_heads(value_cache, value_scales, places, live, values, HEAD_SIZE)
