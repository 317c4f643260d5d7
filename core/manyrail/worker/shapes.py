"""The limits of a step, and the sizes that steps are padded to."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from manyrail.utils.numbers import ceil_div


@dataclass(frozen=True)
class StepShapes:
    """What bounds the shapes of a step's tensors."""

    max_num_seqs: int
    max_model_len: int
    block_size: int
    index_dtype: str
    buckets: tuple[int, ...] = ()
    """The token counts that steps are padded to. Empty if they are not."""
    max_mtp_drafts: int = 0

    @cached_property
    def max_blocks(self) -> int:
        return ceil_div(self.max_model_len, self.block_size)

    def padded(self, count: int) -> int:
        return bucket_for(count, self.buckets) or count

    def pad_indices(self, values: Sequence[int], length: int, fill: int = 0) -> np.ndarray:
        """`pad`, in the platform's index type."""
        return pad(values, length, self.index_dtype, fill)


def bucket_for(count: int, buckets: tuple[int, ...]) -> int | None:
    """The smallest bucket that holds `count`, if one does."""
    index = bisect_left(buckets, count)
    return buckets[index] if index < len(buckets) else None


def pad(values: Sequence[object], length: int, dtype: Any, fill: object = 0) -> np.ndarray:
    """A new array of `length` rows: the values, and then `fill`."""
    padding = [fill] * (length - len(values))
    return np.array([*values, *padding], dtype)
