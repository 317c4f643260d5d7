"""LoRA. No shape depends on which tokens have an adapter, so a step can be captured."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import ceil_div, get_launcher
from manyrail_kernels_triton.matmul_kernels import add_product
from manyrail_kernels_triton.rowwise_kernels import row_indices

_RANK_MULTIPLE = 16  # keeps each projection's share of the low-rank rows aligned


@triton.jit(do_not_specialize=["num_rows"])
def lora_matmul(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    slots: tl.tensor,
    num_rows: tl.tensor,
    ADD: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Multiplies each row by its slot's `[OUT_FEATURES, IN_FEATURES]`; skips rows without one.

    The grid's third axis is the slot. A sequence's tokens are adjacent, so they need no sorting.
    """
    rows = row_indices(BLOCK_M)
    slot = tl.program_id(2)
    row_mask = tl.load(slots + rows, rows < num_rows, -1) == slot
    if tl.max(row_mask.to(tl.int32)) == 0:
        return
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k_offsets = tl.arange(0, BLOCK_K)[None, :]
    column_mask = columns < OUT_FEATURES
    source = x + rows * x_stride + k_offsets
    matrix = (
        weights + (slot.to(tl.int64) * OUT_FEATURES + columns[:, None]) * IN_FEATURES + k_offsets
    )
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, IN_FEATURES, BLOCK_K):
        a = tl.load(source + start, row_mask & (k_offsets < IN_FEATURES - start), 0.0)
        b = tl.load(matrix + start, column_mask[:, None] & (k_offsets < IN_FEATURES - start), 0.0)
        acc = add_product(acc, a, b)
    target = out + rows * out_stride + columns[None, :]
    mask = row_mask & column_mask[None, :]
    if ADD:
        acc += tl.load(target, mask, 0.0).to(tl.float32)
    tl.store(target, acc, mask)


class Lora(sdk.Lora):
    """One shrink GEMM for all projections, and an expand GEMM for each. Ranks are zero-padded."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, spec: sdk.LoraSpec) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(spec.num_slots, *shape, dtype=context.dtype, device=context.device)

        self._launcher = get_launcher(context)
        self._outputs = list(spec.outputs)
        self._config = self._launcher.table.matmul[context.dtype.itemsize]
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
        low_rank = x.new_empty(len(x), self._a.shape[1])
        self._multiply(x, self._a, low_rank, slots, add=False)
        sources = low_rank.split(self._rank, dim=1)
        targets = y.split_with_sizes(self._outputs, dim=1)
        for source, b, target in zip(sources, self._b, targets, strict=True):
            self._multiply(source, b, target, slots, add=True)
        return y

    def _multiply(self, x: Tensor, weights: Tensor, out: Tensor, slots: Tensor, add: bool) -> None:
        config = self._config
        if add:  # the rank may be less than two matrix instructions take
            config = config._replace(block_k=math.gcd(config.block_k, self._rank), kpack=None)
        num_slots, outputs, inputs = weights.shape
        self._launcher.launch(
            lora_matmul,
            (ceil_div(len(x), config.block_m), ceil_div(outputs, config.block_n), num_slots),
            config,
            x,
            x.stride(0),
            weights,
            out,
            out.stride(0),
            slots,
            len(x),
            ADD=add,
            OUT_FEATURES=outputs,
            IN_FEATURES=inputs,
            BLOCK_K=config.block_k,
        )
