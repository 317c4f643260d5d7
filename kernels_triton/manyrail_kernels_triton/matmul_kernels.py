"""A batch-invariant GEMM: one tile shape and one order along K, whatever the batch.

A weight matrix is `codes` (the quantized values) in some `LAYOUT`, with `scales` and optional
`offsets` for each `GROUP_SIZE` inputs. Without a layout, the codes are the weights themselves.
`SCALE_SPAN` adjacent inputs of a tile share a scale: it divides `GROUP_SIZE` and `BLOCK_K`.
NVFP4's `row_scales` multiply the sums, so its weights enter the product exact in any dtype.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.quantization import decode_e8m0, decode_fp4, decode_fp8
from manyrail_kernels_triton.rowwise_kernels import row_indices


@triton.jit
def add_product(acc: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """acc + a @ b.T, never in TF32.

    A float32 tile is summed on its own: one chain over thousands of inputs would lose several bits.
    """
    if a.dtype == tl.float32:
        product = tl.dot(a, tl.trans(b), input_precision="ieee")
        acc = tl.fma(product, 1.0, acc)  # Triton would fold a plain sum back into the chain
    else:
        acc = tl.dot(a, tl.trans(b), acc, input_precision="ieee")
    return acc


@triton.jit
def _load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    outputs: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads and dequantizes `BLOCK_K` weights from `start` on, for each of `outputs` (`[n, 1]`)."""
    if LAYOUT == "int4" or (LAYOUT == "mxfp4" or LAYOUT == "nvfp4"):
        byte_offsets = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        packed = tl.load(
            codes + outputs * (IN_FEATURES // 2) + byte_offsets,
            mask & (byte_offsets < IN_FEATURES // 2),
            0,
        )
        weights = tl.interleave(packed & 15, packed >> 4)
    else:
        inputs = start + tl.arange(0, BLOCK_K)[None, :]
        weights = tl.load(
            codes + outputs * IN_FEATURES + inputs, mask & (inputs < IN_FEATURES), 0.0
        )
    if LAYOUT is not None:
        span_starts = start + SCALE_SPAN * tl.arange(0, BLOCK_K // SCALE_SPAN)[None, :]
        span_mask = mask & (span_starts < IN_FEATURES)
        groups = (
            outputs * ((IN_FEATURES + GROUP_SIZE - 1) // GROUP_SIZE) + span_starts // GROUP_SIZE
        )
        span_scales = _decode_scales(tl.load(scales + groups, span_mask, 0.0), LAYOUT)
        weights = _decode_codes(weights, LAYOUT) * _repeat_columns(span_scales, SCALE_SPAN)
        if offsets is not None:
            weights += _repeat_columns(tl.load(offsets + groups, span_mask, 0.0), SCALE_SPAN)
    return weights


@triton.jit
def _decode_codes(codes: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT == "int4":
        values = codes.to(tl.float32) - 8
    elif LAYOUT == "int8":
        values = codes.to(tl.float32)
    elif LAYOUT == "fp8":
        values = decode_fp8(codes)
    else:
        values = decode_fp4(codes)
    return values


@triton.jit
def _decode_scales(scales: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT == "mxfp4":
        scales = decode_e8m0(scales)
    elif LAYOUT == "nvfp4":
        scales = decode_fp8(scales)
    return scales


@triton.jit
def _repeat_columns(x: tl.tensor, SCALE_SPAN: tl.constexpr) -> tl.tensor:
    """Repeats each column `SCALE_SPAN` times. A single one is left to broadcast."""
    x = x.to(tl.float32)
    if x.shape[1] > 1:
        repeated = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], SCALE_SPAN))
        x = tl.reshape(repeated, (x.shape[0], x.shape[1] * SCALE_SPAN))
    return x


@triton.jit
def _locate_tile(NUM_DIES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tile of rows, and of columns.

    Programs are dealt to the dies in turn. Renumbering gives each die a run of consecutive tiles,
    so that those which read the same weights share an L2 cache.
    """
    row_tile = tl.program_id(0)
    column_tile = tl.program_id(1)
    if NUM_DIES > 1:
        num_row_tiles = tl.num_programs(0)
        num_tiles = num_row_tiles * tl.num_programs(1)
        program = column_tile * num_row_tiles + row_tile
        die = program % NUM_DIES
        first_of_die = die * (num_tiles // NUM_DIES) + tl.minimum(die, num_tiles % NUM_DIES)
        tile = first_of_die + program // NUM_DIES
        row_tile = tile % num_row_tiles
        column_tile = tile // num_row_tiles
    return row_tile, column_tile


@triton.jit
def _locate_expert(
    counts: tl.tensor, row_tile: tl.tensor, NUM_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's expert, its first row among that expert's rows, and the number of those.

    Each expert takes as many consecutive tiles as it needs. A surplus tile gets no rows.
    """
    experts = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    sizes = tl.load(counts + experts, experts < NUM_EXPERTS, 0)
    tiles = (sizes + BLOCK_M - 1) // BLOCK_M
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    first = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * BLOCK_M
    return expert.to(tl.int64), first, tl.load(counts + expert, expert < NUM_EXPERTS, 0)


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    expert_rows: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    NUM_DIES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    LAYOUT: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out = x @ weights.T + bias; with `expert_rows`, a grouped GEMM over experts.

    `expert_rows` is `[NUM_EXPERTS, num_rows]`, and lists the rows of `out` that each expert
    computes. Each row of `x` feeds `PAIRS_PER_ROW` of those. Rows are the grid's fastest axis, so
    programs that run together read the same weights.
    """
    row_tile, column_tile = _locate_tile(NUM_DIES)
    columns = column_tile.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    if expert_rows is None:
        rows = row_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        outputs = columns
        mask = rows < num_rows
    else:
        expert, first, count = _locate_expert(counts, row_tile, NUM_EXPERTS, BLOCK_M)
        if first >= count:
            return
        positions = first + tl.arange(0, BLOCK_M)[:, None]
        outputs = expert * OUT_FEATURES + columns
        mask = positions < count
        rows = tl.load(expert_rows + expert * num_rows + positions, mask, 0).to(tl.int64)

    k_offsets = tl.arange(0, BLOCK_K)[None, :]
    column_mask = columns < OUT_FEATURES
    source = x + rows // PAIRS_PER_ROW * x_stride + k_offsets
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, IN_FEATURES, BLOCK_K):
        a = tl.load(source + start, mask & (k_offsets < IN_FEATURES - start), 0.0)
        b = _load_weights(
            codes,
            scales,
            offsets,
            outputs[:, None],
            column_mask[:, None],
            start,
            LAYOUT,
            IN_FEATURES,
            GROUP_SIZE,
            SCALE_SPAN,
            BLOCK_K,
        )
        acc = add_product(acc, a, b.to(a.dtype))
    if row_scales is not None:
        acc *= tl.load(row_scales + outputs, column_mask, 0.0)[None, :]
    if bias is not None:
        acc += tl.load(bias + outputs, column_mask, 0.0)[None, :]
    tl.store(out + rows * OUT_FEATURES + columns[None, :], acc, mask & column_mask[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def batched_matmul(
    x: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    NUM_HEADS: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out[:, head] = x[:, head] @ weights[head].T, where the grid's third axis is the head."""
    head = tl.program_id(2).to(tl.int64)
    rows = row_indices(BLOCK_M)
    row_mask = rows < num_rows
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    column_mask = columns < OUT_FEATURES
    k_offsets = tl.arange(0, BLOCK_K)[None, :]
    source = x + rows * token_stride + head * head_stride + k_offsets
    matrix = weights + (head * OUT_FEATURES + columns[:, None]) * IN_FEATURES + k_offsets
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, IN_FEATURES, BLOCK_K):
        k_mask = k_offsets < IN_FEATURES - start
        a = tl.load(source + start, row_mask & k_mask, 0.0)
        b = tl.load(matrix + start, column_mask[:, None] & k_mask, 0.0)
        acc = add_product(acc, a, b)
    target = out + (rows * NUM_HEADS + head) * OUT_FEATURES + columns[None, :]
    tl.store(target, acc, row_mask & column_mask[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def embedding_lookup(
    ids: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Gathers and dequantizes rows of the weights."""
    rows = row_indices(BLOCK_M)
    start = tl.program_id(1) * BLOCK_N
    mask = rows < num_rows
    columns = start + tl.arange(0, BLOCK_N)[None, :]
    outputs = tl.load(ids + rows, mask, 0).to(tl.int64)
    weights = _load_weights(
        codes,
        scales,
        offsets,
        outputs,
        mask,
        start,
        LAYOUT,
        IN_FEATURES,
        GROUP_SIZE,
        SCALE_SPAN,
        BLOCK_N,
    )
    if row_scales is not None:
        weights *= tl.load(row_scales + outputs, mask, 0.0)
    tl.store(out + rows * IN_FEATURES + columns, weights, mask & (columns < IN_FEATURES))
