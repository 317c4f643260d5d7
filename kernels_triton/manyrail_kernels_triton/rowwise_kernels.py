"""Kernels in which each token, or each head of one, stands alone. They compute in float32."""

import triton
import triton.language as tl


@triton.jit
def row_indices(ROWS: tl.constexpr) -> tl.tensor:
    """`[ROWS, 1]`, in 64 bits, since offsets are made from them."""
    return (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def _head_offsets(
    rows: tl.tensor, stride: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return rows // HEADS * stride + rows % HEADS * WIDTH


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
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With a residual, adds `x` to it in place, and normalizes the sum."""
    rows, columns = row_indices(ROWS), tl.arange(0, COLUMNS)[None, :]
    inside = columns < WIDTH
    live = (rows < num_rows) & inside
    y = tl.load(x + _head_offsets(rows, x_stride, HEADS, WIDTH) + columns, live, 0.0).to(tl.float32)
    if residual is not None:
        stream = residual + rows * residual_stride + columns
        total = (y + tl.load(stream, live, 0.0).to(tl.float32)).to(out.dtype.element_ty)
        tl.debug_barrier()  # warps may hold copies of a value, and all must read before one writes
        tl.store(stream, total, live)
        y = total.to(tl.float32)
    if CENTRED:
        y = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
    y *= tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + columns, inside, 0.0)
    tl.store(out + rows * WIDTH + columns, y, live)


@triton.jit(do_not_specialize=["num_rows"])
def activation(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = row_indices(ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, source = (rows < num_rows) & (columns < WIDTH), x + rows * x_stride + columns
    y = tl.load(source, live, 0.0).to(tl.float32)
    if KIND == "silu":
        y = y / (1 + tl.exp(-y))
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        y = y / (1 + tl.exp(y * (-1.59576912 - 0.0713548163 * y * y)))
    elif KIND == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.707106781))
    else:
        y = tl.where(y < 0, 0.0, y)
    if GATED:
        y *= tl.load(source + WIDTH, live, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, y, live)


@triton.jit(do_not_specialize=["num_rows"])
def rope(
    x: tl.tensor,
    x_stride: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head. With a weight, it is RMS-normalized before it is rotated."""
    rows, columns = row_indices(ROWS), tl.arange(0, COLUMNS)[None, :]
    inside = columns < HALF
    live = (rows < num_rows) & inside
    source = x + _head_offsets(rows, x_stride, HEADS, 2 * HALF) + columns
    low = tl.load(source, live, 0.0).to(tl.float32)
    high = tl.load(source + HALF, live, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low *= scale * tl.load(norm_weight + columns, inside, 0.0)
        high *= scale * tl.load(norm_weight + HALF + columns, inside, 0.0)
    position = tl.load(positions + rows // HEADS, rows < num_rows, 0).to(tl.int64)
    angles = table + position * (2 * HALF) + columns
    cos, sin = tl.load(angles, live, 0.0), tl.load(angles + HALF, live, 0.0)
    target = out + rows * (2 * HALF) + columns
    tl.store(target, low * cos - high * sin, live)
    tl.store(target + HALF, high * cos + low * sin, live)
