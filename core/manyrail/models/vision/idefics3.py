"""SmolVLM and Idefics3: SigLIP over square crops of an image, and then over a thumbnail of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from PIL import Image

from manyrail.layers.linear import ColumnParallelLinear
from manyrail.layers.patches import group_neighbours
from manyrail.layers.sharding import Replicated
from manyrail.models.vision.config import PixelNormalizer, TowerConfig, new_tile, read_resampling
from manyrail.models.vision.siglip import SIGLIP_NAMES, Siglip
from manyrail.models.vision.tower import Tower
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.images import ImageTile
from manyrail.sdk.vision import ImageProcessor, ProcessedImage
from manyrail.utils.numbers import ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.uploader import Uploader

_MAX_EDGE = 4096
_BORDER = "<fake_token_around_image>"
_VISION_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class Idefics3Processor(ImageProcessor):
    placeholder = "<image>"

    def __init__(self, config: TowerConfig, encoder: Siglip, scale_factor: int) -> None:
        processor = config.processor
        processor.expect("do_resize", True)
        self._tile_size = processor.section("max_image_size").size("longest_edge", 364)
        if self._tile_size != encoder.image_size:
            raise CheckpointError(f"max_image_size is not the image_size of {encoder.image_size}")
        self._longest_edge = processor.section("size").size("longest_edge", 4 * 364, _MAX_EDGE)
        self._splits = processor.flag("do_image_splitting", True)
        self._resampling = read_resampling(processor, Image.Resampling.LANCZOS)
        self._patch_size = encoder.patch_size
        self._num_columns = encoder.grid_size // scale_factor
        self.image_token_id = config.model.count("image_token_id", 128_257)
        self.max_tile_tokens = self._num_columns**2
        self.max_tile_patches = encoder.grid_size**2

    def __call__(self, image: Image.Image) -> ProcessedImage:
        size = self._tile_size
        tokens = self.placeholder * self.max_tile_tokens
        image = image.resize(_fit(image, self._longest_edge, multiple=2), self._resampling)

        text = ""
        crops = []
        if self._splits and max(image.size) > size:
            longest_edge = ceil_div(max(image.size), size) * size
            image = image.resize(_fit(image, longest_edge, multiple=size), self._resampling)
            for row, top in enumerate(range(0, image.height, size), 1):
                for column, left in enumerate(range(0, image.width, size), 1):
                    crops.append(image.crop((left, top, left + size, top + size)))
                    text += f"{_BORDER}<row_{row}_col_{column}>{tokens}"
                text += "\n"
            text += "\n"
        crops.append(image.resize((size, size), self._resampling))
        text += f"{_BORDER}<global-img>{tokens}{_BORDER}"

        tiles = [
            new_tile(crop, self._patch_size, self.max_tile_tokens, self._num_columns)
            for crop in crops
        ]
        return ProcessedImage(text, tiles)


def _fit(image: Image.Image, longest_edge: int, multiple: int) -> tuple[int, int]:
    """The width and height with that longest edge. The shorter is rounded up to a `multiple`."""
    aspect_ratio = image.width / image.height
    is_wide = image.width >= image.height
    shorter = int(longest_edge / aspect_ratio if is_wide else longest_edge * aspect_ratio)
    shorter = max(1, ceil_div(shorter, multiple) * multiple)
    return (longest_edge, shorter) if is_wide else (shorter, longest_edge)


class Idefics3Tower(Tower):
    model_types = ("idefics3", "smolvlm")
    stored_prefixes = ("vision_model", "connector")
    renames = (*SIGLIP_NAMES, (r"^connector\.modality_projection\.proj\.", "projector."))
    option_names = ("do_image_splitting", "size")

    def __init__(self, config: TowerConfig) -> None:
        self.vision_model = Siglip(config.vision.with_defaults(**_VISION_DEFAULTS))
        self.scale_factor = config.model.size("scale_factor", 2)
        if self.vision_model.grid_size % self.scale_factor:
            raise CheckpointError(f"a scale_factor of {self.scale_factor} leaves patches over")
        self.projector = ColumnParallelLinear(
            self.vision_model.hidden_size * self.scale_factor**2,
            Replicated(config.text_hidden_size),
        )
        self.normalize = PixelNormalizer.read(config.processor)
        self.processor = Idefics3Processor(config, self.vision_model, self.scale_factor)

    def forward(self, tile: ImageTile, upload: Uploader) -> Tensor:
        features = self.vision_model(self.normalize(tile), upload)
        squares = group_neighbours(features, self.vision_model.grid_size, self.scale_factor)
        return self.projector(squares.flatten(1))
