"""Gemma 4's image processor, which keeps an image's aspect ratio within a budget of tokens."""

import math

import numpy as np
from PIL import Image

from manyrail.layers.patches import NUM_CHANNELS, cut_patches
from manyrail.models.vision.config import PixelNormalizer, TowerConfig, new_tile, read_resampling
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.images import ImageTile
from manyrail.sdk.vision import ImageProcessor, ProcessedImage

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # those that the models were trained with


class Gemma4Processor(ImageProcessor):
    """A token stands for a square of patches. With `merges_patches`, the square is one patch."""

    placeholder = "<|image|>"

    def __init__(self, config: TowerConfig, merges_patches: bool = False) -> None:
        processor = config.processor.with_defaults(do_normalize=False, image_mean=0, image_std=1)
        processor.expect("do_resize", True)
        self._resampling = read_resampling(processor, Image.Resampling.BICUBIC)
        self._normalize = PixelNormalizer.read(processor)
        self.image_token_id = config.model.count("image_token_id", 258_880)
        self.max_tile_tokens = processor.size("max_soft_tokens", 280)
        if self.max_tile_tokens not in _TOKEN_BUDGETS:
            raise CheckpointError(
                f"max_soft_tokens must be one of {_TOKEN_BUDGETS}, not {self.max_tile_tokens}"
            )

        patch_size = _shared_size(config, "patch_size", 16)
        self._token_size = patch_size * _shared_size(config, "pooling_kernel_size", 3)  # in pixels
        self.patch_size = self._token_size if merges_patches else patch_size
        self.kernel_size = self._token_size // self.patch_size
        self.max_tile_patches = self.max_tile_tokens * self.kernel_size**2
        self.max_grid_side = self.max_tile_tokens * self.kernel_size

    def __call__(self, image: Image.Image) -> ProcessedImage:
        num_rows, num_columns = self._token_grid(image)
        size = (num_columns * self._token_size, num_rows * self._token_size)
        resized = image.resize(size, self._resampling)
        tile = new_tile(resized, self.patch_size, num_rows * num_columns, num_columns)
        return ProcessedImage(f"<|image>{self.placeholder * tile.num_tokens}<image|>", [tile])

    def patches(self, tile: ImageTile) -> np.ndarray:
        """Returns `[patches, patch_size * patch_size * 3]`, each pixel's channels side by side."""
        patches = cut_patches(self._normalize(tile), self.patch_size)
        by_channel = patches.reshape(tile.num_patches, NUM_CHANNELS, -1)
        return by_channel.transpose(0, 2, 1).reshape(tile.num_patches, -1)

    def positions(self, tile: ImageTile) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's row and column."""
        return np.divmod(np.arange(tile.num_patches), tile.width // self.patch_size)

    def _token_grid(self, image: Image.Image) -> tuple[int, int]:
        """The rows and columns of tokens, when the image is scaled to fill the budget."""
        budget = self.max_tile_tokens
        scale = math.sqrt(budget * self._token_size**2 / (image.height * image.width))
        num_rows = math.floor(scale * image.height / self._token_size)
        num_columns = math.floor(scale * image.width / self._token_size)
        if not num_rows:
            return 1, budget
        if not num_columns:
            return budget, 1
        return num_rows, num_columns


def _shared_size(config: TowerConfig, key: str, default: int) -> int:
    size = config.vision.size(key, default)
    if config.processor.size(key, default) != size:
        raise CheckpointError(f"the image processor's {key} is not the model's, which is {size}")
    return size
