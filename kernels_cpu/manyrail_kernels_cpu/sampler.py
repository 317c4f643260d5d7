"""The sampler and logprobs."""

import torch
from torch import Tensor, float32, int32

from manyrail import sdk
from manyrail_kernels_cpu.native import address, floats, native_of, strided_rows


class Sampler(sdk.Sampler):
    invariant = True

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._native = native_of(context)

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        rows, vocab_size = logits.shape
        token_ids = logits.new_empty(rows, dtype=int32)
        if not self._native.library.sample(
            self._native.threads,
            *strided_rows(logits, vocab_size),
            vocab_size,
            address(batch.temperature, float32, rows),
            address(batch.min_p, float32, rows),
            address(batch.top_k, int32, rows),
            address(batch.top_p, float32, rows),
            address(batch.streams, int32, rows, 4),
            *_mask_arguments(batch.masks, rows, vocab_size),
            *_edit_arguments(batch.edits),
            token_ids.data_ptr(),
        ):
            raise IndexError("an edit or a mask lies outside the batch")
        return token_ids


class Logprobs(sdk.Logprobs):
    invariant = True

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._native = native_of(context)

    def __call__(self, logits: Tensor, token_ids: Tensor, num_top: int) -> sdk.LogprobRows:
        rows, vocab_size = logits.shape
        if num_top > vocab_size:
            raise ValueError(f"{num_top} top tokens were asked of a vocabulary of {vocab_size}")
        result = sdk.LogprobRows(
            floats(rows),
            torch.empty_like(token_ids),
            token_ids.new_empty(rows, num_top),
            floats(rows, num_top),
        )
        if not self._native.library.logprobs(
            self._native.threads,
            *strided_rows(logits, vocab_size),
            vocab_size,
            address(token_ids, int32, rows),
            num_top,
            *(tensor.data_ptr() for tensor in result),
        ):
            raise IndexError(f"a token lies outside the vocabulary of {vocab_size}")
        return result


def _mask_arguments(masks: sdk.TokenMasks | None, rows: int, vocab_size: int) -> tuple[int, ...]:
    if masks is None:
        return (0,) * 3
    count, num_words = len(masks.bits), -(-vocab_size // 32)
    return (
        address(masks.mask_of_row, int32, rows),
        address(masks.bits, int32, count, num_words),
        count,
    )


def _edit_arguments(edits: sdk.LogitEdits | None) -> tuple[int, ...]:
    if edits is None:
        return (0,) * 6
    count, dtypes = len(edits.rows), (int32, int32, float32, float32, float32)
    return *(address(x, dtype, count) for x, dtype in zip(edits, dtypes, strict=True)), count
