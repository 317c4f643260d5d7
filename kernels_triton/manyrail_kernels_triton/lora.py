"""Low-rank adapters. No shape depends on which tokens have one."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import ceil_div, launcher_of
from manyrail_kernels_triton.rowwise_kernels import row_indices

_RANK_MULTIPLE = 16  # keeps each projection's share of the low-rank rows aligned


@triton.jit(do_not_specialize=["num_rows"])
def slot_matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    slots: tl.tensor,
    num_rows: tl.tensor,
    ADD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Multiplies each row by its slot's `[OUTPUTS, INPUTS]`, and leaves rows without one alone.

    The grid's third axis is the slot. A sequence's tokens are neighbours, so they need no sorting.
    """
    rows, slot = row_indices(ROWS), tl.program_id(2)
    own = tl.load(slots + rows, rows < num_rows, -1) == slot
    if tl.max(own.to(tl.int32)) == 0:
        return
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    depths, exists = tl.arange(0, DEPTH)[None, :], columns < OUTPUTS
    source = x + rows * x_stride + depths
    matrix = weights + (slot.to(tl.int64) * OUTPUTS + columns[:, None]) * INPUTS + depths
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        a = tl.load(source + start, own & (depths < INPUTS - start), 0.0)
        b = tl.load(matrix + start, exists[:, None] & (depths < INPUTS - start), 0.0)
        sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee")  # never TF32
    target, live = out + rows * out_stride + columns[None, :], own & exists[None, :]
    if ADD:
        sums += tl.load(target, live, 0.0).to(tl.float32)
    tl.store(target, sums, live)


class Lora(sdk.Lora):
    """Lower ranks are padded with zeros."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, spec: sdk.LoraSpec) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(spec.num_slots, *shape, dtype=context.dtype, device=context.device)

        self._launch, self._outputs = launcher_of(context), list(spec.outputs)
        self._tile = self._launch.table.matmul[context.dtype.itemsize]
        self._rank = ceil_div(spec.max_rank, _RANK_MULTIPLE) * _RANK_MULTIPLE
        self._a = zeros(len(spec.outputs) * self._rank, spec.inputs)
        self._b = [zeros(outputs, self._rank) for outputs in spec.outputs]

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        for a, b, update in zip(self._a[slot].split(self._rank), self._b, updates, strict=True):
            a.zero_()
            b[slot].zero_()
            if update is not None:
                a[: len(update.a)] = update.a
                b[slot, :, : len(update.a)] = update.b

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        low = x.new_empty(len(x), self._a.shape[1])
        self._multiply(x, self._a, low, slots, add=False)
        parts = low.split(self._rank, dim=1), self._b, y.split_with_sizes(self._outputs, dim=1)
        for source, b, target in zip(*parts, strict=True):
            self._multiply(source, b, target, slots, add=True)
        return y

    def _multiply(self, x: Tensor, weights: Tensor, out: Tensor, slots: Tensor, add: bool) -> None:
        tile, (num_slots, outputs, inputs) = self._tile, weights.shape
        self._launch(
            slot_matmul,
            (ceil_div(len(x), tile.rows), ceil_div(outputs, tile.columns), num_slots),
            tile,
            *(x, x.stride(0), weights, out, out.stride(0), slots, len(x)),
            ADD=add,
            OUTPUTS=outputs,
            INPUTS=inputs,
            DEPTH=math.gcd(tile.depth, self._rank) if add else tile.depth,
        )
