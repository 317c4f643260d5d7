"""Round-to-nearest quantization of a dense matrix to int8 or FP8, per output channel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from manyrail.sdk import QuantizedWeights

_VALUES_PER_CHUNK = 1 << 17  # small enough to stay in the CPU's cache through a scale search
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def to_int8(weight: Tensor) -> QuantizedWeights:
    """Quantizes per channel: one scale for each output feature."""
    codes, scales = map_row_chunks(weight, _quantize_int8)
    return QuantizedWeights("int8", codes, weight.shape[1], scales)


def to_fp8(weight: Tensor) -> QuantizedWeights:
    """Quantizes to E4M3 per channel. Its scales are float32: they are too small for float16."""
    codes, scales = map_row_chunks(weight, _quantize_fp8)
    return QuantizedWeights("fp8", codes, weight.shape[1], scales)


def map_row_chunks(weight: Tensor, function: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """Applies `function` to a few float32 rows at a time, and joins each of its results."""
    output_size, input_size = weight.shape
    rows_per_chunk = max(1, _VALUES_PER_CHUNK // input_size)
    results: list[Tensor] = []
    for start in range(0, output_size, rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        parts = function(weight[rows].float().contiguous())
        results = results or [part.new_empty(output_size, *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[rows] = part
    return results


def _quantize_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.abs().amax(1, keepdim=True) / 127).half()
    return round_to_nearest(rows, scales, -127, 127).to(torch.int8), scales


def _quantize_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True) / _FP8_MAX
    scaled = rows / scales.masked_fill(scales == 0, 1)
    return scaled.clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn), scales


def round_to_nearest(values: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    nonzero_scales = scales.float().masked_fill(scales == 0, 1)
    return (values / nonzero_scales).round_().clamp_(low, high)
