"""Matrix products with one tile shape and one order of depth, whatever the batch.

A matrix is `codes` in some `LAYOUT`, with `scales` and perhaps `offsets` for each `GROUP` of
inputs. Without a layout, the codes are the weights. `RUN` divides both a group and a tile's depth.
"""

import triton
import triton.language as tl

from manyrail_kernels_triton.codes import decode_fp8
from manyrail_kernels_triton.rowwise_kernels import row_indices


@triton.jit
def _load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    outputs: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """For a column of outputs, the weights of `DEPTH` inputs from `start` on."""
    if LAYOUT == "int4":
        pairs = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        packed = tl.load(codes + outputs * (INPUTS // 2) + pairs, live & (pairs < INPUTS // 2), 0)
        weights = tl.interleave(packed & 15, packed >> 4).to(tl.float32) - 8
    else:
        inputs = start + tl.arange(0, DEPTH)[None, :]
        weights = tl.load(codes + outputs * INPUTS + inputs, live & (inputs < INPUTS), 0.0)
    if LAYOUT is not None:
        weights = decode_fp8(weights) if LAYOUT == "fp8" else weights.to(tl.float32)
        runs = start + RUN * tl.arange(0, DEPTH // RUN)[None, :]
        groups = outputs * ((INPUTS + GROUP - 1) // GROUP) + runs // GROUP
        weights *= _spread(tl.load(scales + groups, live & (runs < INPUTS), 0.0), RUN)
        if offsets is not None:
            weights += _spread(tl.load(offsets + groups, live & (runs < INPUTS), 0.0), RUN)
    return weights


@triton.jit
def _spread(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Repeats each column `RUN` times. A single one is left to broadcast."""
    x = x.to(tl.float32)
    if x.shape[1] > 1:
        repeated = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], RUN))
        x = tl.reshape(repeated, (x.shape[0], x.shape[1] * RUN))
    return x


@triton.jit
def _locate_expert(
    counts: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Experts take tiles in turn, as many as each needs. Returns this program's expert, its first
    row among that expert's, and how many that has. A spare tile's expert has none.
    """
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32), 0)
    first = (tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS
    return expert.to(tl.int64), first, tl.load(counts + expert, expert < EXPERTS, 0)


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    FAN_OUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Rows are the grid's fastest axis, so programs that run together read the same weights.

    With `members`, which is `[EXPERTS, num_rows]`, each expert computes the rows of `out` that it
    lists there. A row of `x` feeds `FAN_OUT` of those.
    """
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    if members is None:
        rows, outputs = row_indices(ROWS), columns[:, None]
        live = rows < num_rows
    else:
        expert, first, count = _locate_expert(counts, EXPERTS, ROWS)
        if first >= count:
            return
        ranks, outputs = first + tl.arange(0, ROWS)[:, None], expert * OUTPUTS + columns[:, None]
        live = ranks < count
        rows = tl.load(members + expert * num_rows + ranks, live, 0).to(tl.int64)

    depths, exists = tl.arange(0, DEPTH)[None, :], columns < OUTPUTS
    source = x + rows // FAN_OUT * x_stride + depths
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        a = tl.load(source + start, live & (depths < INPUTS - start), 0.0)
        b = _load_weights(
            codes,
            scales,
            offsets,
            outputs,
            exists[:, None],
            start,
            LAYOUT,
            INPUTS,
            GROUP,
            RUN,
            DEPTH,
        )
        sums = tl.dot(a, tl.trans(b.to(a.dtype)), sums, input_precision="ieee")  # never TF32
    if bias is not None:
        sums += tl.load(bias + columns, exists, 0.0)[None, :]
    tl.store(out + rows * OUTPUTS + columns[None, :], sums, live & exists[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def look_up(
    ids: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, start = row_indices(ROWS), tl.program_id(1) * COLUMNS
    live, columns = rows < num_rows, start + tl.arange(0, COLUMNS)[None, :]
    outputs = tl.load(ids + rows, live, 0).to(tl.int64)
    weights = _load_weights(
        codes, scales, offsets, outputs, live, start, LAYOUT, INPUTS, GROUP, RUN, COLUMNS
    )
    tl.store(out + rows * INPUTS + columns, weights, live & (columns < INPUTS))
