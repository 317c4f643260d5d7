"""Unpacks ggml's quantized blocks into codes, scales and offsets, without rounding any code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as GgmlType
from gguf import quants
from numpy.typing import NDArray

from manyrail.sdk.quantized import Layout

Array = NDArray[Any]

_IQ4_CODES = quants.IQ4_NL.kvalues
_BYTE_PAIRS = np.arange(1 << 12, dtype=np.uint16).view(np.uint8)
_IQ4_CODE_PAIRS = np.array(_IQ4_CODES, np.int8)[_BYTE_PAIRS & 15].view(np.uint16)
"""The codes for two bytes that each hold an index. It halves the number of look-ups."""


class Factors(NamedTuple):
    """Each group's scale or minimum, which is `coarse * fine`."""

    coarse: Array  # float16, one for the block
    fine: Array | None = None  # int8, one for each group of a super-block; otherwise there is none


class UnpackedBlocks(NamedTuple):
    """Blocks whose weights are `(code + code_shift) * scale + minimum`, one block in each row."""

    codes: Array  # int8
    scales: Factors
    minimums: Factors | None = None
    code_shift: int = 0


class BlockType(NamedTuple):
    """How one ggml quantization type maps onto the sdk's layouts."""

    layout: Layout
    group_size: int
    unpack: Callable[[Array], UnpackedBlocks]  # from uint8 [blocks, bytes]
    code_values: Sequence[int] = range(-128, 128)  # those that `int8` blocks can hold


def _unpack_bits(data: Array, bits: int, stride: int) -> Array:
    """Unpacks values of `bits` bits each.

    In ggml's packing, `stride` bytes hold the first `stride` values in their low bits, the next
    `stride` values in the bits above, and so on.
    """
    # numpy is slow on short rows, so it shifts one flat array, and moves each run as one item.
    byte_pairs = np.ascontiguousarray(data).reshape(-1).view(np.uint16)
    mask = (2**bits - 1) * 0x0101
    run = np.dtype((np.void, stride))
    runs = np.empty((data.size // stride, 8 // bits), run)
    for index in range(8 // bits):
        runs[:, index] = (byte_pairs >> index * bits & mask).view(run)
    return runs.view(np.int8).reshape(len(data), -1)


def _factors(coarse: Array, fine: Array | None = None) -> Factors:
    """Reads factors from their bytes."""
    return Factors(coarse.view(np.float16), None if fine is None else fine.view(np.int8))


def _negated(factors: Factors) -> Factors:
    return Factors(-factors.coarse, factors.fine)


def _from_min(codes: Array, midpoint: int, scales: Factors, minimums: Factors) -> UnpackedBlocks:
    """Converts unsigned codes, which count up from a group's minimum, to signed ones."""
    return UnpackedBlocks(codes - midpoint, scales, minimums, midpoint)


def _q8_0(blocks: Array) -> UnpackedBlocks:
    scale, codes = np.hsplit(blocks, [2])
    return UnpackedBlocks(codes.view(np.int8), _factors(scale))


def _q4_0(blocks: Array) -> UnpackedBlocks:
    scale, codes = np.hsplit(blocks, [2])
    return UnpackedBlocks(_unpack_bits(codes, 4, 16) - 8, _factors(scale))


def _q4_1(blocks: Array) -> UnpackedBlocks:
    scale, minimum, codes = np.hsplit(blocks, [2, 4])
    return _from_min(_unpack_bits(codes, 4, 16), 8, _factors(scale), _factors(minimum))


def _unpack_5_bits(high: Array, low: Array) -> Array:
    fifth = np.unpackbits(high, axis=1, bitorder="little").view(np.int8)
    return _unpack_bits(low, 4, 16) + fifth * 16


def _q5_0(blocks: Array) -> UnpackedBlocks:
    scale, high, low = np.hsplit(blocks, [2, 6])
    return UnpackedBlocks(_unpack_5_bits(high, low) - 16, _factors(scale))


def _q5_1(blocks: Array) -> UnpackedBlocks:
    scale, minimum, high, low = np.hsplit(blocks, [2, 4, 8])
    return _from_min(_unpack_5_bits(high, low), 16, _factors(scale), _factors(minimum))


def _q2_k(blocks: Array) -> UnpackedBlocks:
    sub_scales, codes, scale, dmin = np.hsplit(blocks, [16, 80, 82])
    scales = _factors(scale, sub_scales & 15)
    mins = _negated(_factors(dmin, sub_scales >> 4))
    return _from_min(_unpack_bits(codes, 2, 32), 2, scales, mins)


def _q3_k(blocks: Array) -> UnpackedBlocks:
    high, low, sub_scales_low, sub_scales_high, scale = np.hsplit(blocks, [32, 96, 104, 108])
    sub_scales = _unpack_bits(sub_scales_low, 4, 8) + _unpack_bits(sub_scales_high, 2, 4) * 16 - 32
    codes = _unpack_bits(low, 2, 32) + _unpack_bits(high, 1, 32) * 4 - 4
    return UnpackedBlocks(codes, _factors(scale, sub_scales))


def _k_scales_and_mins(header: Array) -> tuple[Factors, Factors]:
    """Returns the group scales and minimums of a Q4_K or Q5_K block, from its first 16 bytes."""
    scale, dmin, packed = np.hsplit(header, [2, 4])
    sub_scales, sub_mins = quants.Q4_K.get_scale_min(packed)
    return _factors(scale, sub_scales), _negated(_factors(dmin, sub_mins))


def _q4_k(blocks: Array) -> UnpackedBlocks:
    header, codes = np.hsplit(blocks, [16])
    return _from_min(_unpack_bits(codes, 4, 32), 8, *_k_scales_and_mins(header))


def _q5_k(blocks: Array) -> UnpackedBlocks:
    header, high, low = np.hsplit(blocks, [16, 48])
    codes = _unpack_bits(low, 4, 32) + _unpack_bits(high, 1, 32) * 16
    return _from_min(codes, 16, *_k_scales_and_mins(header))


def _q6_k(blocks: Array) -> UnpackedBlocks:
    low, high, sub_scales, scale = np.hsplit(blocks, [128, 192, 208])
    codes = _unpack_bits(low, 4, 64) + _unpack_bits(high, 2, 32) * 16 - 32
    return UnpackedBlocks(codes, _factors(scale, sub_scales))


def _iq4_codes(indices: Array) -> Array:
    index_pairs = _unpack_bits(indices, 4, 16).view(np.uint16)
    code_pairs: Array = _IQ4_CODE_PAIRS.take(index_pairs)
    return code_pairs.view(np.int8)


def _iq4_nl(blocks: Array) -> UnpackedBlocks:
    scale, indices = np.hsplit(blocks, [2])
    return UnpackedBlocks(_iq4_codes(indices), _factors(scale))


def _iq4_xs(blocks: Array) -> UnpackedBlocks:
    scale, sub_scales_high, sub_scales_low, indices = np.hsplit(blocks, [2, 4, 8])
    sub_scales = _unpack_bits(sub_scales_low, 4, 1) + _unpack_bits(sub_scales_high, 2, 1) * 16 - 32
    return UnpackedBlocks(_iq4_codes(indices), _factors(scale, sub_scales))


BLOCK_TYPES = {
    GgmlType.Q8_0: BlockType("int8", 32, _q8_0),
    GgmlType.Q4_0: BlockType("int4", 32, _q4_0),
    GgmlType.Q4_1: BlockType("int4", 32, _q4_1),
    GgmlType.Q5_0: BlockType("int8", 32, _q5_0, range(-16, 16)),
    GgmlType.Q5_1: BlockType("int8", 32, _q5_1, range(-16, 16)),
    GgmlType.Q2_K: BlockType("int4", 16, _q2_k),
    GgmlType.Q3_K: BlockType("int4", 16, _q3_k),
    GgmlType.Q4_K: BlockType("int4", 32, _q4_k),
    GgmlType.Q5_K: BlockType("int8", 32, _q5_k, range(-16, 16)),
    GgmlType.Q6_K: BlockType("int8", 16, _q6_k, range(-32, 32)),
    GgmlType.IQ4_NL: BlockType("int8", 32, _iq4_nl, _IQ4_CODES),
    GgmlType.IQ4_XS: BlockType("int8", 32, _iq4_xs, _IQ4_CODES),
}
