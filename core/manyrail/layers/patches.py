"""Cuts an image into patches, and embeds them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from manyrail import sdk
from manyrail.sdk.images import ImageTile

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder

NUM_CHANNELS = 3


def pixels_of(tile: ImageTile) -> np.ndarray:
    return np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, NUM_CHANNELS)


def cut_patches(pixels: np.ndarray, size: int) -> np.ndarray:
    """Turns `[height, width, 3]` into `[rows, columns, 3 * size * size]`, as a Conv2d reads it."""
    num_rows = pixels.shape[0] // size
    num_columns = pixels.shape[1] // size
    whole = pixels[: num_rows * size, : num_columns * size]
    blocks = whole.reshape(num_rows, size, num_columns, size, NUM_CHANNELS)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(num_rows, num_columns, -1)


def group_neighbours(features: Tensor, num_columns: int, size: int) -> Tensor:
    """Turns a grid of `[patches, features]` into `[groups, size * size, features]`, by squares."""
    num_features = features.shape[1]
    squares = features.view(-1, size, num_columns // size, size, num_features).transpose(1, 2)
    return squares.reshape(-1, size * size, num_features)


def average_pool(features: Tensor, num_columns: int, size: int) -> Tensor:
    """The mean of each square, in float32. It adds in one order, whatever the threads."""
    first, *others = group_neighbours(features, num_columns, size).float().unbind(1)
    return sum(others, first) / size**2


class PatchEmbedding(sdk.Module):
    """A convolution whose stride is its size, which is a linear layer on each patch."""

    def __init__(self, patch_size: int, hidden_size: int, bias: bool) -> None:
        self.patch_size = patch_size
        self.hidden_size = hidden_size
        self.bias = bias
        self.activation_size = NUM_CHANNELS * patch_size**2 + hidden_size

    def load(self, builder: LayerBuilder, path: str) -> None:
        bias = builder.weights.load(f"{path}.bias", self.hidden_size) if self.bias else None
        weight = self.load_weight(builder, f"{path}.weight").flatten(1)
        self._linear = builder.build_op(sdk.Linear, sdk.LinearWeights(weight, bias))

    def load_weight(self, builder: LayerBuilder, name: str) -> Tensor:
        size = self.patch_size
        return builder.weights.load(name, self.hidden_size, NUM_CHANNELS, size, size)

    def __call__(self, patches: Tensor) -> Tensor:
        return self._linear(patches)
