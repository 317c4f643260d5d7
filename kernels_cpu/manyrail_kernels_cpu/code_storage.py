"""Chooses the narrowest storage for int8 codes, which in most GGUF types need fewer than 8 bits.

Decode is bound by the bytes that it reads. The codes keep their values, so no result changes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CODEBOOK_SIZE = 16
_DOUBLED_E2M1 = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]


class CodeStorage(NamedTuple):
    """One of the storage types that csrc/quantized.h describes."""

    layout: str
    codebook: Sequence[int] = ()
    """For `codebook` and `e2m1`: the int8 code that each 4-bit index stands for."""


def narrowest_storage(layout: str, codes: Tensor, group_size: int) -> CodeStorage:
    """The storage with the fewest bits that holds these codes exactly.

    csrc/integer_gemm.cpp compiles int6 only for blocks of 16 inputs, and int5 and the codebook
    only for blocks of 32, as in the GGUF types that need them.
    """
    if layout in ("mxfp4", "nvfp4"):
        return CodeStorage("e2m1", _DOUBLED_E2M1)
    if layout != "int8":
        return CodeStorage(layout)
    if group_size % 32:
        return CodeStorage("int6" if _num_bits(codes) <= 6 else "int8")
    if codebook := _find_codebook(codes):
        return CodeStorage("codebook", codebook)
    return CodeStorage("int5" if _num_bits(codes) <= 5 else "int8")


def _num_bits(codes: Tensor) -> int:
    """The width of the narrowest signed integer that holds every code."""
    lowest, highest = map(int, codes.aminmax())
    return max(highest, ~lowest).bit_length() + 1


def _find_codebook(codes: Tensor) -> list[int] | None:
    """The distinct codes, padded to a full codebook with the last; None if there are too many."""
    if len(codes[0].unique()) > _CODEBOOK_SIZE:  # one row is usually enough to tell
        return None
    counts = codes.view(torch.uint8).flatten().bincount()
    distinct: list[int] = counts.nonzero().flatten().to(torch.int8).tolist()
    if len(distinct) > _CODEBOOK_SIZE:
        return None
    return distinct + distinct[-1:] * (_CODEBOOK_SIZE - len(distinct))
