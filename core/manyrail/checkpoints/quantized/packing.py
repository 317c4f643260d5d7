"""Codes inside bytes and words. Every format puts the first code in the lowest bits."""

import torch
from torch import Tensor


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """From uint8 `[rows, columns]` to the `int4` layout."""
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def unpack(words: Tensor, bits: int) -> Tensor:
    """The unsigned codes along each row, as uint8. `bits` is 4 or 8."""
    octets = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(1)
