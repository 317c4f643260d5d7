"""Chooses the smallest form of a quantized matrix's scales that csrc/quantized.h can hold."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.arithmetic import ceil_div

_MIN_GROUP_SIZE = 16
_SUPER_BLOCK_SIZE = sdk.SuperBlocks.SIZE
_SCALE_DTYPES = {"mxfp4": [torch.uint8], "nvfp4": [torch.float8_e4m3fn]}
_DEFAULT_SCALE_DTYPES = [torch.float16, torch.float32]


class ScaleStorage(NamedTuple):
    """The tensors to pack. With coarse ones, `scales` and `offsets` are the fine factors."""

    group_size: int
    scales: Tensor | None = None
    offsets: Tensor | None = None
    coarse_scales: Tensor | None = None
    coarse_offsets: Tensor | None = None
    row_scales: Tensor | None = None


def smallest_scales(weights: sdk.QuantizedWeights) -> ScaleStorage:
    _, in_features = weights.shape
    is_per_channel = weights.group_size >= in_features
    dtypes = _SCALE_DTYPES.get(weights.layout, _DEFAULT_SCALE_DTYPES)
    if weights.scales.dtype not in dtypes or (
        weights.group_size % _MIN_GROUP_SIZE and not is_per_channel
    ):
        raise sdk.Unsupported(f"groups of {weights.group_size} with {weights.scales.dtype} scales")
    if weights.layout in _SCALE_DTYPES:
        return ScaleStorage(weights.group_size, weights.scales, row_scales=weights.row_scales)
    if weights.factored_scales is not None:
        return _factored(weights.group_size, weights.factored_scales, weights.factored_offsets)
    if is_per_channel and weights.offsets is None:
        return ScaleStorage(_SUPER_BLOCK_SIZE, row_scales=weights.scales.flatten())
    if is_per_channel:
        return _regrouped(weights, _SUPER_BLOCK_SIZE)
    return _regrouped(weights, math.gcd(weights.group_size, _SUPER_BLOCK_SIZE))


def _factored(
    group_size: int, scales: sdk.SuperBlocks, offsets: sdk.SuperBlocks | None
) -> ScaleStorage:
    if offsets is None:
        return ScaleStorage(group_size, scales.fine, coarse_scales=scales.coarse)
    return ScaleStorage(group_size, scales.fine, offsets.fine, scales.coarse, offsets.coarse)


def _regrouped(weights: sdk.QuantizedWeights, group_size: int) -> ScaleStorage:
    """Repeats the scales for smaller groups, since no group may span two super-blocks."""
    if group_size == weights.group_size:
        return ScaleStorage(group_size, weights.scales, weights.offsets)
    _, in_features = weights.shape
    first_inputs = torch.arange(ceil_div(in_features, group_size), device="cpu") * group_size
    groups = first_inputs // weights.group_size
    offsets = None if weights.offsets is None else weights.offsets[:, groups]
    return ScaleStorage(group_size, weights.scales[:, groups], offsets)
