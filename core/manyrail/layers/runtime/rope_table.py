"""Rotary position embeddings: the table of cosines and sines that `sdk.Rope` reads."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manyrail.checkpoints.rope_config import (
    DynamicNtkScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    MropeAxis,
    ProportionalScaling,
    RopeConfig,
    YarnScaling,
)
from manyrail.layers.grid_rope import MAX_GRID_SIDE


def build_cos_sin_cache(num_positions: int, rope: RopeConfig) -> Tensor:
    """Returns `[num_positions, head_size]` in float32: each row's cosines, then its sines.

    The features without RoPE get an angle of zero. See `RopeConfig.feature_order`.
    """
    inv_freq = _compute_inv_freq(rope, num_positions).numpy()
    attention_factor = 1.0
    if isinstance(rope.scaling, YarnScaling | LongRopeScaling):
        attention_factor = rope.scaling.attention_factor
    return _build_table(num_positions, inv_freq, rope.head_size, attention_factor)


def build_grid_tables(
    frequencies: Sequence[float], axes: Sequence[MropeAxis], head_size: int
) -> list[Tensor]:
    """A table for rows and one for columns, each of which turns only the pairs of its own axis."""
    inv_freq = np.array(frequencies, np.float32)
    return [
        _build_table(MAX_GRID_SIDE, inv_freq * (np.array(axes) == axis), head_size)
        for axis in ("row", "column")
    ]


def inverse_frequencies(rope: RopeConfig, num_positions: int) -> list[float]:
    return _compute_inv_freq(rope, num_positions).tolist()


def _build_table(
    num_positions: int, inv_freq: np.ndarray, head_size: int, attention_factor: float = 1.0
) -> Tensor:
    # Angles are rounded to float32, as they were in training. numpy takes their cosines because
    # torch's last bit can depend on how it splits the work among threads.
    angles = np.outer(np.arange(num_positions, dtype=np.float32), inv_freq)
    cache = np.zeros((num_positions, 2, head_size // 2), np.float32)
    cache[:, 0] = 1  # cos(0)
    rotary = cache[:, :, : len(inv_freq)]
    np.cos(angles, out=rotary[:, 0])
    np.sin(angles, out=rotary[:, 1])
    rotary *= attention_factor
    return torch.from_numpy(cache).view(num_positions, head_size)


def _compute_inv_freq(rope: RopeConfig, num_positions: int) -> Tensor:
    """A scaling that transformers chooses by a sequence's length is chosen by `num_positions`.

    Cached keys must stay valid while a sequence grows.
    """
    rotary_dim = rope.rotary_dim
    inv_freq = _unscaled_inv_freq(rope.theta, rotary_dim)
    match rope.scaling:
        case None:
            return inv_freq
        case LinearScaling(factor):
            return inv_freq / factor
        case Llama3Scaling(factor, original_max_position, low_freq_factor, high_freq_factor):
            num_rotations = original_max_position * inv_freq / (2 * torch.pi)
            smooth = (num_rotations - low_freq_factor) / (high_freq_factor - low_freq_factor)
            return torch.lerp(inv_freq / factor, inv_freq, smooth.clamp(0, 1))
        case YarnScaling() as yarn:
            ramp = _yarn_ramp(yarn, rope.theta, rotary_dim)
            return torch.lerp(inv_freq, inv_freq / yarn.factor, ramp)
        case LongRopeScaling(short_factors, long_factors, original_max_position):
            is_long = num_positions > original_max_position
            return inv_freq / torch.tensor(long_factors if is_long else short_factors)
        case DynamicNtkScaling(factor, original_max_position):
            growth = max(1, factor * num_positions / original_max_position - (factor - 1))
            theta = rope.theta * growth ** (rotary_dim / max(rotary_dim - 2, 1))
            return _unscaled_inv_freq(theta, rotary_dim)
        case ProportionalScaling(factor, num_rotated_pairs):
            return inv_freq[:num_rotated_pairs] / factor


def _unscaled_inv_freq(theta: float, rotary_dim: int) -> Tensor:
    inv_freq: Tensor = 1.0 / theta ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)
    return inv_freq


def _yarn_ramp(yarn: YarnScaling, theta: float, rotary_dim: int) -> Tensor:
    """Returns each pair's weight of interpolation, from 0 (unscaled) to 1 (fully scaled)."""

    def correction_dim(num_rotations: float) -> float:
        ratio = yarn.original_max_position / (2 * math.pi * num_rotations)
        return rotary_dim / 2 * math.log(ratio, theta)

    low = correction_dim(yarn.beta_fast)
    high = correction_dim(yarn.beta_slow)
    if yarn.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, rotary_dim - 1)
    ramp_width = high - low or 1e-3
    return ((torch.arange(rotary_dim // 2) - low) / ramp_width).clamp(0, 1)
