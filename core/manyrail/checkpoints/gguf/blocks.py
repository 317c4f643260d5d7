"""Unpacks ggml's quantized blocks into codes, scales and offsets, without rounding any code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from manyrail.sdk.quantized import Layout

Array = NDArray[Any]


class Unpacked(NamedTuple):
    """A weight is `code * scale + offset`. Each array has a row for every block."""

    codes: Array  # int8
    scales: Array  # float32, one for each group of the block
    offsets: Array | None = None


class BlockType(NamedTuple):
    layout: Layout
    group_size: int
    unpack: Callable[[Array], Unpacked]  # from uint8 [blocks, bytes]


def _fields(data: Array, bits: int, run: int) -> Array:
    """ggml's packing: a run of bytes holds `run` values in its lowest bits, the next above them."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    values = data.reshape(len(data), -1, 1, run) >> shifts
    values &= 2**bits - 1
    return values.reshape(len(data), -1).view(np.int8)


def _half(data: Array) -> Array:
    return data.view(np.float16).astype(np.float32)


def _centred(codes: Array, middle: int, scales: Array, lowest: Array) -> Unpacked:
    """For codes that count up from a group's lowest weight."""
    return Unpacked(codes - middle, scales, lowest + middle * scales)


def _q8_0(blocks: Array) -> Unpacked:
    scale, codes = np.hsplit(blocks, [2])
    return Unpacked(codes.view(np.int8), _half(scale))


def _q4_0(blocks: Array) -> Unpacked:
    scale, codes = np.hsplit(blocks, [2])
    return Unpacked(_fields(codes, 4, 16) - 8, _half(scale))


def _q4_1(blocks: Array) -> Unpacked:
    scale, lowest, codes = np.hsplit(blocks, [2, 4])
    return _centred(_fields(codes, 4, 16), 8, _half(scale), _half(lowest))


def _five_bits(high: Array, low: Array) -> Array:
    fifth = np.unpackbits(high, axis=1, bitorder="little").view(np.int8)
    return _fields(low, 4, 16) + fifth * 16


def _q5_0(blocks: Array) -> Unpacked:
    scale, high, low = np.hsplit(blocks, [2, 6])
    return Unpacked(_five_bits(high, low) - 16, _half(scale))


def _q5_1(blocks: Array) -> Unpacked:
    scale, lowest, high, low = np.hsplit(blocks, [2, 4, 8])
    return _centred(_five_bits(high, low), 16, _half(scale), _half(lowest))


def _q2_k(blocks: Array) -> Unpacked:
    steps, codes, scale, depth = np.hsplit(blocks, [16, 80, 82])
    return _centred(
        _fields(codes, 2, 32), 2, _half(scale) * (steps & 15), -_half(depth) * (steps >> 4)
    )


def _q3_k(blocks: Array) -> Unpacked:
    high, low, steps_low, steps_high, scale = np.hsplit(blocks, [32, 96, 104, 108])
    steps = _fields(steps_low, 4, 8) + _fields(steps_high, 2, 4) * 16 - 32
    return Unpacked(_fields(low, 2, 32) + _fields(high, 1, 32) * 4 - 4, _half(scale) * steps)


def _k_groups(head: Array) -> tuple[Array, Array]:
    """The scales and lowest weights of a Q4_K or Q5_K block, from its first 16 bytes."""
    scale, depth, steps = np.hsplit(head, [2, 4])
    scale_steps, depth_steps = quants.Q4_K.get_scale_min(steps)
    return _half(scale) * scale_steps, -_half(depth) * depth_steps


def _q4_k(blocks: Array) -> Unpacked:
    head, codes = np.hsplit(blocks, [16])
    return _centred(_fields(codes, 4, 32), 8, *_k_groups(head))


def _q5_k(blocks: Array) -> Unpacked:
    head, high, low = np.hsplit(blocks, [16, 48])
    return _centred(_fields(low, 4, 32) + _fields(high, 1, 32) * 16, 16, *_k_groups(head))


def _q6_k(blocks: Array) -> Unpacked:
    low, high, steps, scale = np.hsplit(blocks, [128, 192, 208])
    codes = _fields(low, 4, 64) + _fields(high, 2, 32) * 16 - 32
    return Unpacked(codes, _half(scale) * steps.view(np.int8))


def _levels(indices: Array) -> Array:
    return np.array(quants.IQ4_NL.kvalues, np.int8)[_fields(indices, 4, 16)]


def _iq4_nl(blocks: Array) -> Unpacked:
    scale, indices = np.hsplit(blocks, [2])
    return Unpacked(_levels(indices), _half(scale))


def _iq4_xs(blocks: Array) -> Unpacked:
    scale, steps_high, steps_low, indices = np.hsplit(blocks, [2, 4, 8])
    steps = _fields(steps_low, 4, 1) + _fields(steps_high, 2, 1) * 16 - 32
    return Unpacked(_levels(indices), _half(scale) * steps)


BLOCK_TYPES = {
    Type.Q8_0: BlockType("int8", 32, _q8_0),
    Type.Q4_0: BlockType("int4", 32, _q4_0),
    Type.Q4_1: BlockType("int4", 32, _q4_1),
    Type.Q5_0: BlockType("int8", 32, _q5_0),
    Type.Q5_1: BlockType("int8", 32, _q5_1),
    Type.Q2_K: BlockType("int4", 16, _q2_k),
    Type.Q3_K: BlockType("int4", 16, _q3_k),
    Type.Q4_K: BlockType("int4", 32, _q4_k),
    Type.Q5_K: BlockType("int8", 32, _q5_k),
    Type.Q6_K: BlockType("int8", 16, _q6_k),
    Type.IQ4_NL: BlockType("int8", 32, _iq4_nl),
    Type.IQ4_XS: BlockType("int8", 32, _iq4_xs),
}
