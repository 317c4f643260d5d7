"""The sampler's first stage: masks, bias and penalties."""

import triton
import triton.language as tl
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import Tile, ceil_div, launcher_of
from manyrail_kernels_triton.rowwise_kernels import row_indices

_EDIT_TILE = Tile(rows=512, columns=1, warps=4)


@triton.jit(do_not_specialize=["num_rows"])
def apply_masks(
    logits: tl.tensor,
    stride: tl.tensor,
    mask_of_row: tl.tensor,
    bits: tl.tensor,
    num_rows: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, ids = row_indices(ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = tl.load(mask_of_row + rows, rows < num_rows, -1).to(tl.int64)
    live = (mask >= 0) & (ids < VOCAB)
    words = tl.load(bits + mask * ((VOCAB + 31) // 32) + ids // 32, live, 0)
    tl.store(logits + rows * stride + ids, -float("inf"), live & (words >> ids % 32 & 1 == 0))


@triton.jit(do_not_specialize=["num_edits"])
def apply_edits(
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    token_ids: tl.tensor,
    bias: tl.tensor,
    repetition: tl.tensor,
    penalty: tl.tensor,
    num_edits: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    edits = row_indices(ROWS)
    live = edits < num_edits
    row = tl.load(rows + edits, live, 0).to(tl.int64)
    target = logits + row * stride + tl.load(token_ids + edits, live, 0)
    x = tl.load(target, live, 0.0) + tl.load(bias + edits, live, 0.0)
    factor = tl.load(repetition + edits, live, 1.0)
    x = tl.where(x > 0, tl.div_rn(x, factor), x * factor)
    tl.store(target, x - tl.load(penalty + edits, live, 0.0), live)


class EditLogits(sdk.EditLogits):
    invariant = True

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        launch, (num_rows, vocab_size) = launcher_of(self.context), logits.shape
        if batch.masks is not None:
            tile = launch.table.along_rows(vocab_size, warps=4)
            grid = (ceil_div(num_rows, tile.rows), ceil_div(vocab_size, tile.columns))
            arguments = (logits, logits.stride(0), *batch.masks, num_rows)
            launch(apply_masks, grid, tile, *arguments, VOCAB=vocab_size)
        if batch.edits is not None:
            count = len(batch.edits.rows)
            edits = (logits, logits.stride(0), *batch.edits, count)
            launch(apply_edits, (ceil_div(count, _EDIT_TILE.rows),), _EDIT_TILE, *edits)
        return logits
