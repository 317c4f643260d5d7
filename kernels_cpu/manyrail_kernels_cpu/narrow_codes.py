"""Finds int8 codes that need fewer bits, as those of most GGUF types do.

Decoding is bound by the bytes that it reads. The codes keep their values, so no result changes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from manyrail import sdk

_NUM_LEVELS = 16


class Storage(NamedTuple):
    """One of the forms that csrc/groups.h describes."""

    layout: str
    levels: Sequence[int] = ()
    """Of `levels`: the code that each nibble stands for."""


def narrowest_storage(weights: sdk.QuantizedWeights, group_size: int) -> Storage:
    """Each narrow form is compiled for one length of run: that of the types which need it."""
    if weights.layout != "int8":
        return Storage(weights.layout)
    low, high = map(int, weights.codes.aminmax())
    bits = max(high, ~low).bit_length() + 1
    if group_size % 32:
        return Storage("int6" if bits <= 6 else "int8")
    if levels := _few_levels(weights.codes):
        return Storage("levels", levels)
    return Storage("int5" if bits <= 5 else "int8")


def _few_levels(codes: Tensor) -> list[int] | None:
    """The distinct codes, if a nibble can number them, with the last repeated to fill a table."""
    if len(codes[0].unique()) > _NUM_LEVELS:  # one row usually settles it
        return None
    counts = codes.view(torch.uint8).flatten().bincount()
    levels: list[int] = counts.nonzero().flatten().to(torch.int8).tolist()
    if len(levels) > _NUM_LEVELS:
        return None
    return levels + levels[-1:] * (_NUM_LEVELS - len(levels))
