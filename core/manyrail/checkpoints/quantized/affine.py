"""Quantizes a matrix in groups of 32, each with the scale and offset of least weighted error.

The format is the K-quants': a group's scale and offset are each an int8 times a float16 that a
super-block shares. Every step is elementwise or a sum in a fixed order, so a row's result depends
on neither the other rows nor the thread count.
"""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from manyrail.checkpoints.quantized.packing import pack_nibbles
from manyrail.checkpoints.quantized.quantize import map_row_chunks, round_to_nearest
from manyrail.checkpoints.quantized.reduction import pairwise_sum_
from manyrail.sdk import QuantizedWeights, SuperBlocks
from manyrail.sdk.quantized import Layout

_GROUP_SIZE = 32
_OVERHANGS = (-0.15, 0.35)
"""How many steps beyond the outermost code the search puts a group's least or greatest weight."""
_MAX_FINE = 127
_FLOAT32_EXPONENT_MASK = 0x7F800000
_SMALLEST_FLOAT16 = 2.0**-24


class _Fit(NamedTuple):
    """Each group's least-squares line from its codes to its values."""

    slope: Tensor
    mean_code: Tensor
    explained_variance: Tensor


def to_affine(weight: Tensor, bits: int, importance: Tensor | None = None) -> QuantizedWeights:
    """Quantizes to the `int4` layout, which needs an even number of inputs, or to `int8` if wider.

    `importance` is `[inputs]`, positive, and weighs each column's squared error.
    """
    if importance is None:
        importance = torch.ones(weight.shape[1], device="cpu")
    quantizer = _RowQuantizer(bits, importance)
    codes, scales, offsets, *factors = map_row_chunks(weight, quantizer)
    layout: Layout = "int4" if bits == 4 else "int8"
    weights = QuantizedWeights(layout, codes, _GROUP_SIZE, scales, offsets)
    return weights.with_factors(SuperBlocks(*factors[:2]), SuperBlocks(*factors[2:]))


class _RowQuantizer:
    """Quantizes a few rows at a time, laid out as `[group_size, rows, groups]` to vectorize."""

    def __init__(self, bits: int, importance: Tensor) -> None:
        self._bits = bits
        self._max_code = 2 ** (bits - 1) - 1
        self._min_code = -self._max_code - 1
        self._num_padding = -len(importance) % _GROUP_SIZE
        grouped = _to_groups(functional.pad(importance[None], (0, self._num_padding)))
        self._importance = grouped / pairwise_sum_(grouped.clone())

    def __call__(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Returns the codes, the scales, the offsets, and the factors of the last two."""
        input_size = rows.shape[1]
        if self._num_padding:  # repeating a weight leaves the last group's range as it is
            rows = functional.pad(rows, (0, self._num_padding), mode="replicate")
        groups = _to_groups(rows)
        if self._importance.shape[1] < len(rows):  # broadcasting would be much slower
            self._importance = self._importance[:, :1].repeat(1, len(rows), 1)
        importance = self._importance[:, : len(rows)]

        mean = pairwise_sum_(groups * importance)
        fit = self._search(groups, importance, mean)
        scales, scale_factors = _factor(fit.slope, min_fine=1)
        offsets, offset_factors = _factor(mean - scales * fit.mean_code, -_MAX_FINE)

        codes = self._round(groups.sub_(offsets), scales).to(torch.int8)
        codes = codes.permute(1, 2, 0).flatten(1)[:, :input_size]
        if self._bits == 4:
            codes = pack_nibbles((codes + 8).view(torch.uint8))
        return codes, scales.half(), offsets.half(), *scale_factors, *offset_factors

    def _round(self, values: Tensor, scales: Tensor) -> Tensor:
        return round_to_nearest(values, scales, self._min_code, self._max_code)

    def _search(self, groups: Tensor, importance: Tensor, mean: Tensor) -> _Fit:
        """Fits a few roundings of each group's range, and refines the best."""
        low = groups.amin(0)
        spread = groups.amax(0) - low
        unit = spread.masked_fill(spread == 0, 1)
        positions = (groups - low).div_(unit)  # from 0 to 1
        centered = (groups - mean).div_(unit)
        num_steps = self._max_code - self._min_code

        def fit_range(below: float, above: float) -> _Fit:
            codes = (positions * (num_steps + below + above)).add_(self._min_code - below)
            return _fit(codes.round_(), centered, importance)

        best, *others = (fit_range(*overhangs) for overhangs in product(_OVERHANGS, repeat=2))
        for other in others:
            is_better = other.explained_variance > best.explained_variance
            best = _Fit(*(new.where(is_better, old) for new, old in zip(other, best, strict=True)))

        codes = self._round(centered + best.slope * best.mean_code, best.slope)
        best = _fit(codes, centered, importance)
        return best._replace(slope=best.slope * spread)


def _fit(codes: Tensor, centered: Tensor, importance: Tensor) -> _Fit:
    """Weighted linear regression. In each group, `importance` sums to 1. Overwrites `codes`."""
    weighted_codes = codes * importance
    covariance = pairwise_sum_(weighted_codes * centered)
    mean_square = pairwise_sum_(codes.mul_(weighted_codes))
    mean_code = pairwise_sum_(weighted_codes).clone()  # a view would hold a whole chunk
    variance = (mean_square - mean_code * mean_code).clamp_(min=1e-4)
    slope = covariance / variance
    return _Fit(slope, mean_code, slope * covariance)


def _factor(values: Tensor, min_fine: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Rounds `[rows, groups]` values to `coarse * fine`. Returns the products and the factors.

    `coarse` gets four significant bits and `fine` seven, so float16 holds each product
    exactly: kernels that keep the factors and kernels that do not see the same weights.
    """
    num_groups = values.shape[1]
    groups_per_block = SuperBlocks.SIZE // _GROUP_SIZE
    blocks = functional.pad(values, (0, -num_groups % groups_per_block))
    blocks = blocks.unflatten(1, (-1, groups_per_block))
    least = blocks.abs().amax(2, keepdim=True) / _MAX_FINE
    leading_bit = (least.view(torch.int32) & _FLOAT32_EXPONENT_MASK).view(torch.float32)
    last_bit = (leading_bit / 8).clamp_(min=_SMALLEST_FLOAT16)
    coarse = (least / last_bit).ceil_().mul_(last_bit)
    fine = round_to_nearest(blocks, coarse, min_fine, _MAX_FINE)
    products = (coarse * fine).flatten(1)[:, :num_groups]
    return products, (coarse[..., 0].half(), fine.flatten(1)[:, :num_groups].to(torch.int8))


def _to_groups(rows: Tensor) -> Tensor:
    groups: Tensor = rows.unflatten(1, (-1, _GROUP_SIZE)).permute(2, 0, 1)
    return groups.clone(memory_format=torch.contiguous_format)
