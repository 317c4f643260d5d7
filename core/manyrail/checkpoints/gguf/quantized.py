"""Reads a GGUF file's quantized tensors into the sdk's layouts."""

from functools import cache

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from manyrail.checkpoints.gguf.blocks import BLOCK_TYPES, Array, Factors
from manyrail.checkpoints.gguf.file import StoredTensor
from manyrail.checkpoints.quantized.streaming import range_by_range
from manyrail.sdk import QuantizedWeights, StreamedWeights, SuperBlocks
from manyrail.sdk.errors import CheckpointError


def stream_quantized(
    stored: StoredTensor, start: int, output_size: int, input_size: int
) -> StreamedWeights:
    """Streams `output_size` rows, from the value at `start` on."""

    def read_range(rows: range) -> QuantizedWeights:
        data = stored.read(start + rows.start * input_size, len(rows) * input_size)
        weights = _unpack(stored.type, data, len(rows))
        if not _is_finite(weights.scales) or not _is_finite(weights.offsets):
            raise CheckpointError(
                f"{stored.path} is corrupt: {stored.name} has scales out of range"
            )
        return weights

    template = _template(stored.type, input_size)
    code_values = BLOCK_TYPES[stored.type].code_values
    return StreamedWeights(output_size, range_by_range(read_range), template, code_values)


@cache
def _template(ggml_type: GGMLQuantizationType, input_size: int) -> QuantizedWeights:
    block_size, block_bytes = GGML_QUANT_SIZES[ggml_type]
    return _unpack(ggml_type, np.zeros(input_size // block_size * block_bytes, np.uint8), 1)


def _unpack(ggml_type: GGMLQuantizationType, data: Array, num_rows: int) -> QuantizedWeights:
    """Unpacks the bytes of whole rows.

    Scales and offsets are rounded to float16, within one part in 2^11. Subnormal ones stay exact,
    since they are sums of integer multiples of float16 values.
    """
    block_type = BLOCK_TYPES[ggml_type]
    _, block_bytes = GGML_QUANT_SIZES[ggml_type]
    blocks = block_type.unpack(data.reshape(-1, block_bytes))

    def by_row(array: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).view(num_rows, -1)

    def product(factors: Factors) -> Tensor:
        coarse = torch.from_numpy(factors.coarse).float()
        if factors.fine is not None:
            coarse = torch.from_numpy(factors.fine).float().mul_(coarse)
        return coarse.reshape(num_rows, -1)

    def super_blocks(factors: Factors | None) -> SuperBlocks | None:
        if factors is None or factors.fine is None:
            return None
        return SuperBlocks(by_row(factors.coarse), by_row(factors.fine))

    scales = product(blocks.scales)
    offsets = None
    if blocks.minimums is not None:
        offsets = product(blocks.minimums).add_(scales, alpha=blocks.code_shift).half()
    codes = _pack_nibbles(blocks.codes) if block_type.layout == "int4" else blocks.codes
    weights = QuantizedWeights(
        block_type.layout, by_row(codes), block_type.group_size, scales.half(), offsets
    )
    factored_scales = super_blocks(blocks.scales)
    if factored_scales is None:
        return weights
    return weights.with_factors(factored_scales, super_blocks(blocks.minimums), blocks.code_shift)


def _pack_nibbles(codes: Array) -> Array:
    pairs = (codes + 8).view(np.uint16)
    pairs |= pairs >> 4
    return pairs.astype(np.uint8)


def _is_finite(halves: Tensor | None) -> bool:
    """Tests the exponents' bits, which is many times faster than `isfinite`."""
    return halves is None or bool((halves.numpy().view(np.uint16) & 0x7FFF).max() < 0x7C00)
