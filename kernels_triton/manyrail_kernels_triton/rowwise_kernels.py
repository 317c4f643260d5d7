"""Row-wise kernels, where a row is a token or one head of a token. They compute in float32."""

import triton
import triton.language as tl


@triton.jit
def row_indices(BLOCK_M: tl.constexpr) -> tl.tensor:
    """This program's rows, as `[BLOCK_M, 1]`. In int64, since offsets come from them."""
    return (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]


@triton.jit
def activate(y: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """An `sdk.ActivationKind`, or "squared_relu"."""
    if KIND == "silu":
        y = y / (1 + tl.exp(-y))
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        y = y / (1 + tl.exp(y * (-1.59576912 - 0.0713548163 * y * y)))
    elif KIND == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.707106781))
    elif KIND == "sigmoid":
        y = 1 / (1 + tl.exp(-y))
    elif KIND == "squared_relu":
        y = tl.where(y < 0, 0.0, y * y)
    else:
        y = tl.where(y < 0, 0.0, y)
    return y


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Keeps its relative precision for negative `x`, where models' small steps lie."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def _head_offsets(
    rows: tl.tensor, stride: tl.tensor, NUM_HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return rows // NUM_HEADS * stride + rows % NUM_HEADS * WIDTH


@triton.jit(do_not_specialize=["num_rows"])
def norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SUBTRACT_MEAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """RMSNorm or LayerNorm. With a residual, adds `x` to it in place, and normalizes the sum."""
    rows = row_indices(BLOCK_M)
    columns = tl.arange(0, BLOCK_N)[None, :]
    column_mask = columns < WIDTH
    mask = (rows < num_rows) & column_mask
    y = tl.load(x + _head_offsets(rows, x_stride, NUM_HEADS, WIDTH) + columns, mask, 0.0).to(
        tl.float32
    )
    if residual is not None:
        residual_ptrs = residual + rows * residual_stride + columns
        total = (y + tl.load(residual_ptrs, mask, 0.0).to(tl.float32)).to(out.dtype.element_ty)
        tl.debug_barrier()  # warps may hold copies of a value, and all must read before one writes
        tl.store(residual_ptrs, total, mask)
        y = total.to(tl.float32)
    if SUBTRACT_MEAN:
        y = tl.where(column_mask, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
    y *= tl.load(weight + columns, column_mask, 0.0)
    if bias is not None:
        y += tl.load(bias + columns, column_mask, 0.0)
    tl.store(out + rows * WIDTH + columns, y, mask)


@triton.jit(do_not_specialize=["num_rows"])
def gated_norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    NORM_BEFORE_GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """RMSNorm with a gate. A row is one group of a token's features."""
    rows = row_indices(BLOCK_M)
    columns = tl.arange(0, BLOCK_N)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    y = tl.load(x + _head_offsets(rows, x_stride, NUM_GROUPS, WIDTH) + columns, mask, 0.0)
    z = tl.load(gate + _head_offsets(rows, gate_stride, NUM_GROUPS, WIDTH) + columns, mask, 0.0)
    y = y.to(tl.float32)
    z = activate(z.to(tl.float32), ACTIVATION)
    if not NORM_BEFORE_GATE:
        y *= z
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
    y *= tl.load(weight + rows % NUM_GROUPS * WIDTH + columns, mask, 0.0)
    if NORM_BEFORE_GATE:
        y *= z
    tl.store(out + rows * WIDTH + columns, y, mask)


@triton.jit(do_not_specialize=["num_rows"])
def activation(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """An activation function. `ALPHA`, `LIMIT` and `UP_OFFSET` belong to the clamped SwiGLU."""
    rows = row_indices(BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    source = x + rows * x_stride + columns
    y = tl.load(source, mask, 0.0).to(tl.float32)
    if KIND == "clamped_swiglu":
        y = tl.where(y > LIMIT, LIMIT, y)  # `tl.minimum` would drop NaN
        y = y / (1 + tl.exp(-ALPHA * y))
    else:
        y = activate(y, KIND)
    if GATED:
        up = tl.load(source + WIDTH, mask, 0.0).to(tl.float32)
        if KIND == "clamped_swiglu":
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + UP_OFFSET
        y *= up
    tl.store(out + rows * WIDTH + columns, y, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def rope(
    query: tl.tensor,
    query_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    positions: tl.tensor,
    num_tokens: tl.tensor,
    cos_sin_table: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HALF_HEAD_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """NeoX-style RoPE, in place. A row is one head, and the keys' tiles follow the queries'."""
    rows = row_indices(BLOCK_M)
    num_query_tiles = tl.cdiv(num_tokens * NUM_HEADS, BLOCK_M)
    if tl.program_id(0) < num_query_tiles:
        _rotate_heads(
            query,
            query_stride,
            rows,
            positions,
            num_tokens,
            cos_sin_table,
            query_weight,
            query_eps,
            NUM_HEADS,
            HALF_HEAD_SIZE,
            BLOCK_N,
        )
    else:
        _rotate_heads(
            key,
            key_stride,
            rows - num_query_tiles * BLOCK_M,
            positions,
            num_tokens,
            cos_sin_table,
            key_weight,
            key_eps,
            NUM_KV_HEADS,
            HALF_HEAD_SIZE,
            BLOCK_N,
        )


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    num_tokens: tl.tensor,
    cos_sin_table: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HALF_HEAD_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """With `norm_weight`, RMSNorm comes first."""
    num_rows = num_tokens * NUM_HEADS
    columns = tl.arange(0, BLOCK_N)[None, :]
    column_mask = columns < HALF_HEAD_SIZE
    mask = (rows < num_rows) & column_mask
    source = x + _head_offsets(rows, x_stride, NUM_HEADS, 2 * HALF_HEAD_SIZE) + columns
    x1 = tl.load(source, mask, 0.0).to(tl.float32)
    x2 = tl.load(source + HALF_HEAD_SIZE, mask, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * HALF_HEAD_SIZE) + eps)
        x1 *= scale * tl.load(norm_weight + columns, column_mask, 0.0)
        x2 *= scale * tl.load(norm_weight + HALF_HEAD_SIZE + columns, column_mask, 0.0)
    position = tl.load(positions + rows // NUM_HEADS, rows < num_rows, 0).to(tl.int64)
    cos_sin_ptrs = cos_sin_table + position * (2 * HALF_HEAD_SIZE) + columns
    cos = tl.load(cos_sin_ptrs, mask, 0.0)
    sin = tl.load(cos_sin_ptrs + HALF_HEAD_SIZE, mask, 0.0)
    tl.debug_barrier()  # as in `norm`: every warp must read before one writes
    tl.store(source, x1 * cos - x2 * sin, mask)
    tl.store(source + HALF_HEAD_SIZE, x2 * cos + x1 * sin, mask)
