"""Gemma 3: SigLIP over an image that is stretched to a square, and then average pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from PIL import Image

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.norm import Norm, NormConfig
from manyrail.layers.patches import average_pool
from manyrail.models.vision.config import PixelNormalizer, TowerConfig, new_tile, read_resampling
from manyrail.models.vision.siglip import SIGLIP_NAMES, Siglip
from manyrail.models.vision.tower import Tower
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.images import ImageTile
from manyrail.sdk.vision import ImageProcessor, ProcessedImage
from manyrail.utils.numbers import ceil_div

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder
    from manyrail.layers.runtime.uploader import Uploader

_MAX_CROPS = 64


@dataclass(frozen=True)
class PanAndScan:
    """Cuts a long image across, into crops that are about square."""

    min_crop_size: int
    max_num_crops: int
    min_aspect_ratio: float

    @classmethod
    def read(cls, processor: ConfigReader) -> Self:
        return cls(
            processor.size("pan_and_scan_min_crop_size", 256),
            processor.size("pan_and_scan_max_num_crops", 4, at_most=_MAX_CROPS),
            processor.number("pan_and_scan_min_ratio_to_activate", 1.2),
        )

    def __call__(self, image: Image.Image) -> list[Image.Image]:
        shorter, longer = sorted(image.size)
        if longer / shorter < self.min_aspect_ratio:
            return []
        num_crops = min(math.floor(longer / shorter + 0.5), longer // self.min_crop_size)
        num_crops = min(max(2, num_crops), self.max_num_crops)
        length = ceil_div(longer, num_crops)
        if min(length, shorter) < self.min_crop_size:
            return []
        bounds = [(start, min(start + length, longer)) for start in range(0, longer, length)]
        if image.width >= image.height:
            return [image.crop((left, 0, right, shorter)) for left, right in bounds]
        return [image.crop((0, top, shorter, bottom)) for top, bottom in bounds]


class Gemma3Processor(ImageProcessor):
    placeholder = "<start_of_image>"

    def __init__(self, config: TowerConfig, encoder: Siglip, num_columns: int) -> None:
        processor = config.processor
        processor.expect("do_resize", True)
        size = processor.section("size")
        if {size.size("height", 224), size.size("width", 224)} != {encoder.image_size}:
            raise CheckpointError(f"size is not the image_size of {encoder.image_size}")
        self._tile_size = (encoder.image_size, encoder.image_size)
        self._resampling = read_resampling(processor, Image.Resampling.BILINEAR)
        pans_and_scans = processor.flag("do_pan_and_scan")
        self._pan_and_scan = PanAndScan.read(processor) if pans_and_scans else None
        self._patch_size = encoder.patch_size
        self._num_columns = num_columns
        model = config.model.with_aliases(image_token_index="image_token_id")
        self.image_token_id = model.count("image_token_index", 262_144)
        self.max_tile_tokens = num_columns**2
        self.max_tile_patches = encoder.grid_size**2

    def __call__(self, image: Image.Image) -> ProcessedImage:
        tokens = "<image_soft_token>" * self.max_tile_tokens
        text = f"\n\n<start_of_image>{tokens}<end_of_image>\n\n"
        crops = self._pan_and_scan(image) if self._pan_and_scan else []
        if crops:
            text = (
                f"Here is the original image {text} and here are some crops to help you see better "
                + " ".join([text] * len(crops))
            )
        return ProcessedImage(text, [self._tile(each) for each in (image, *crops)])

    def _tile(self, image: Image.Image) -> ImageTile:
        square = image.resize(self._tile_size, self._resampling)
        return new_tile(square, self._patch_size, self.max_tile_tokens, self._num_columns)


class Gemma3Projector(sdk.Module):
    """An RMSNorm, and a linear layer whose weight is stored as `[inputs, outputs]`."""

    def __init__(self, norm: NormConfig, output_size: int) -> None:
        self.mm_soft_emb_norm = Norm(norm)
        self.shape = (norm.size, output_size)

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        weight = builder.weights.load(f"{path}.mm_input_projection_weight", *self.shape)
        self._linear = builder.build_op(sdk.Linear, sdk.LinearWeights(weight.T.contiguous()))

    def __call__(self, features: Tensor) -> Tensor:
        return self._linear(self.mm_soft_emb_norm(features))


class Gemma3Tower(Tower):
    model_types = ("gemma3",)
    stored_prefixes = ("vision_tower", "multi_modal_projector")
    renames = ((r"^vision_tower\.vision_model\.", "vision_tower."), *SIGLIP_NAMES)
    option_names = (
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )

    def __init__(self, config: TowerConfig) -> None:
        config.vision.expect("model_type", "siglip_vision_model")
        encoder = Siglip(config.vision)
        num_tokens = config.model.size("mm_tokens_per_image", 256)
        num_columns = math.isqrt(num_tokens)
        if num_columns**2 != num_tokens or encoder.grid_size % num_columns:
            raise CheckpointError(
                f"{encoder.grid_size**2} patches do not pool to {num_tokens} mm_tokens_per_image"
            )
        self.vision_tower = encoder
        self.kernel_size = encoder.grid_size // num_columns
        eps = config.vision.number("layer_norm_eps", 1e-6)
        norm = NormConfig(encoder.hidden_size, eps, weight="zero_centered")
        self.multi_modal_projector = Gemma3Projector(norm, config.text_hidden_size)
        self.normalize = PixelNormalizer.read(config.processor)
        self.processor = Gemma3Processor(config, encoder, num_columns)

    def forward(self, tile: ImageTile, upload: Uploader) -> Tensor:
        features = self.vision_tower(self.normalize(tile), upload)
        pooled = average_pool(features, self.vision_tower.grid_size, self.kernel_size)
        return self.multi_modal_projector(pooled.to(features.dtype))
