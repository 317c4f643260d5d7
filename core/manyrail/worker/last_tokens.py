"""Feeds sampled tokens to the next step on the device, so that steps can overlap."""

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.worker.shapes import StepShapes


def token_placeholder(row: int) -> int:
    """The negative id that stands for the token which this row sampled last."""
    return -1 - row


def resolve_placeholders(token_ids: Tensor, sampled: Tensor) -> Tensor:
    """The ids, with each `token_placeholder(index)` replaced by `sampled[index]`."""
    indices = token_ids.bitwise_not().clamp_(min=0)  # -1 - id
    return torch.where(token_ids < 0, sampled.index_select(0, indices), token_ids)


class LastSampledTokens:
    """The token that each row sampled last, and one entry more for padding to write to."""

    def __init__(self, platform: sdk.Platform, shapes: StepShapes) -> None:
        self._shapes = shapes
        (self._token_ids,) = platform.upload([shapes.pad_indices([], shapes.max_num_seqs + 1)])

    def padded_rows(self, rows: list[int], size: int) -> np.ndarray:
        """Pads the rows that a step samples for. Upload the result, and pass it to `store`."""
        return self._shapes.pad_indices(rows, size, fill=self._shapes.max_num_seqs)

    def store(self, rows: Tensor, token_ids: Tensor) -> None:
        valid = token_ids.clamp(min=0)  # a failed row may still have a later step in flight
        self._token_ids.index_put_((rows,), valid)

    def fill(self, token_ids: Tensor, rows: Tensor) -> None:
        """`fill_placeholders` in fewer launches, for a step that has one for each of `rows`."""
        torch.index_select(self._token_ids, 0, rows, out=token_ids)

    def fill_placeholders(self, token_ids: Tensor) -> None:
        """Replaces each `token_placeholder` with its row's token."""
        token_ids.copy_(resolve_placeholders(token_ids, self._token_ids))
