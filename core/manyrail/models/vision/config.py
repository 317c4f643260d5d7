"""What a checkpoint says of its vision half."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.checkpoints.rope_config import rope_parameters
from manyrail.checkpoints.source import ModelSource
from manyrail.config.parsing import unknown_name_error
from manyrail.layers.patches import NUM_CHANNELS, pixels_of
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.images import ImageTile

CLIP_STATISTICS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
"""The defaults of some processors."""


@dataclass(frozen=True)
class TowerConfig:
    """The files that a tower and its processor are made from."""

    model: ConfigReader
    """All of `config.json`."""
    vision: ConfigReader
    text_hidden_size: int
    processor: ConfigReader
    """The processor's and the image processor's keys together, with the user's over them."""
    options: ConfigReader
    """The user's alone."""
    tokenizer: ConfigReader

    @classmethod
    def read(
        cls,
        source: ModelSource,
        values: dict[str, Any],
        text_hidden_size: int,
        options: Mapping[str, Any],
        option_names: Collection[str],
    ) -> Self:
        """`options` are the user's `mm_processor_kwargs`, which may be these `option_names`."""
        for name in options:
            if name not in option_names:
                raise unknown_name_error("key of mm_processor_kwargs", name, option_names)
        processor = ConfigReader(source.read_json("processor_config.json") or {})
        # transformers 5 saves the second inside the first.
        nested = processor.section("image_processor").values
        image_processor = nested or source.read_json("preprocessor_config.json")
        if not image_processor:
            raise CheckpointError("the checkpoint has no preprocessor_config.json")
        stored = {**processor.values, **image_processor}
        overridden = {name: _override(name, stored.get(name), options[name]) for name in options}
        model = ConfigReader(values)
        return cls(
            model=model,
            vision=model.section("vision_config"),
            text_hidden_size=text_hidden_size,
            processor=ConfigReader(stored | overridden),
            options=ConfigReader(dict(options)),
            tokenizer=ConfigReader(source.read_json("tokenizer_config.json") or {}),
        )


@dataclass(frozen=True)
class PixelNormalizer:
    """Rescales and normalizes pixels, by a table of each channel's 256 values."""

    table: np.ndarray

    @classmethod
    def read(cls, processor: ConfigReader) -> Self:
        values = np.arange(256.0)
        if processor.flag("do_rescale", True):
            values *= processor.number("rescale_factor", 1 / 255)
        table = np.tile(values.astype(np.float32), (NUM_CHANNELS, 1))
        if processor.flag("do_normalize", True):
            table -= _per_channel(processor, "image_mean")
            table /= _per_channel(processor, "image_std")
        return cls(table)

    def __call__(self, tile: ImageTile) -> np.ndarray:
        """Returns `[height, width, 3]`, in float32."""
        pixels = pixels_of(tile)
        channels = [values.take(pixels[..., index]) for index, values in enumerate(self.table)]
        return np.stack(channels, axis=-1)


def read_resampling(processor: ConfigReader, default: Image.Resampling) -> Image.Resampling:
    processor.expect("resample", *Image.Resampling)
    return Image.Resampling(processor.get("resample", default))


def read_axial_theta(vision: ConfigReader, default: float = 10_000.0) -> float:
    """The base of a tower's `AxialRope`."""
    rope = rope_parameters(vision)
    rope.expect("rope_type", "axial", "default")
    return rope.number("rope_theta", vision.get("rope_theta", default))


def new_tile(image: Image.Image, patch_size: int, num_tokens: int, num_columns: int) -> ImageTile:
    return ImageTile(
        height=image.height,
        width=image.width,
        pixels=image.tobytes(),
        num_patches=(image.height // patch_size) * (image.width // patch_size),
        num_tokens=num_tokens,
        num_columns=num_columns,
    )


def _override(name: str, stored: object, option: object) -> object:
    """An option such as `size` changes only the keys that it names."""
    if not (isinstance(stored, dict) and isinstance(option, dict)):
        return option
    for key in option:
        if key not in stored:
            raise unknown_name_error(f"key of {name} in mm_processor_kwargs", key, stored)
    return stored | option


def _per_channel(processor: ConfigReader, key: str) -> np.ndarray:
    value = processor.get(key, 0.5)
    values = value if isinstance(value, list) else [value] * NUM_CHANNELS
    if len(values) != NUM_CHANNELS or any(type(each) not in (int, float) for each in values):
        raise CheckpointError(f"{key} must be a number or list {NUM_CHANNELS}, not {value!r}")
    return np.array(values, np.float32)[:, None]
