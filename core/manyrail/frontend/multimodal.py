"""Turns images into tiles, and finds the tiles' places in a prompt."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from manyrail.config.engine import EngineSettings
from manyrail.frontend.errors import ContextLengthError
from manyrail.frontend.validation.fields import check_token_ids, raise_invalid
from manyrail.media.decoding import decode_image, open_image
from manyrail.media.errors import check_num_bytes, errors_about
from manyrail.scheduling.encoder_cache import ImageLimits
from manyrail.sdk.errors import RequestError
from manyrail.sdk.images import ImageSpan, ImageTile
from manyrail.sdk.vision import ImageProcessor
from manyrail.text.model_metadata import ModelMetadata

_FIELD = "multi_modal_data"


@dataclass(frozen=True)
class PreparedImage:
    """An image that is decoded, resized and hashed, so that little is left to do for it."""

    text: str
    """Replaces its placeholder."""
    tiles: list[ImageTile]
    tile_hashes: list[bytes]

    @property
    def num_bytes(self) -> int:
        return sum(tile.num_bytes for tile in self.tiles)


class MultimodalProcessor:
    """The frontend's work on images. With a `no_images_reason`, it refuses every one."""

    def __init__(
        self,
        settings: EngineSettings,
        model_metadata: ModelMetadata,
        max_model_len: int,
        limits: ImageLimits | None,
        no_images_reason: str,
    ) -> None:
        self._settings = settings
        self._model_metadata = model_metadata
        self._max_model_len = max_model_len
        self._no_images_reason = no_images_reason
        self._max_tile_tokens = limits.max_tile_tokens if limits else 0
        self._image_processor = None
        if not no_images_reason:
            tower = model_metadata.model_config.new_tower(settings.mm_processor_kwargs or {})
            self._image_processor = tower.processor

    @property
    def takes_images(self) -> bool:
        return self._image_processor is not None

    @property
    def placeholder(self) -> str:
        return self._processor.placeholder

    @property
    def vocab_size(self) -> int:
        """That of a prompt with images, whose image token the language model may lack."""
        model_config = self._model_metadata.model_config
        return max(model_config.vocab_size, self._processor.image_token_id + 1)

    def within_vocabulary(self, token_ids: list[int], spans: Sequence[ImageSpan]) -> list[int]:
        """Puts token 0 for an image token that has neither an embedding nor a logit."""
        vocab_size = self._model_metadata.model_config.vocab_size
        if not spans or self._processor.image_token_id < vocab_size:
            return token_ids
        image_token_id = self._processor.image_token_id
        token_ids = [0 if each == image_token_id else each for each in token_ids]
        return check_token_ids("prompt", token_ids, vocab_size)

    def check_count(self, num_images: int, param: str) -> None:
        """Raises unless the engine takes a request with so many images."""
        if num_images and self._no_images_reason:
            raise RequestError(f"the model takes no images, as {self._no_images_reason}", param)
        limit = self._settings.max_images
        if num_images > limit:
            raise RequestError(
                f"the request has {num_images} images, but the limit is {limit} "
                "(limit_mm_per_prompt)",
                param,
            )

    def check(self, image: object) -> None:
        """Checks a file's bytes, a PIL image or an array against the limits, without decoding."""
        open_image(self._as_source(image), self._settings.max_image_pixels)

    def prepare(self, image: object, earlier: Sequence[PreparedImage]) -> PreparedImage:
        """Decodes and resizes an image. Raises if the context cannot hold it after `earlier`."""
        rgb = decode_image(self._as_source(image), self._settings.max_image_pixels)
        text, tiles = self._processor(rgb)
        prepared = PreparedImage(text, tiles, list(map(_hash_tile, tiles)))
        num_tokens = sum(tile.num_tokens for each in (*earlier, prepared) for tile in each.tiles)
        if num_tokens > self._max_model_len:
            size = f"the images up to this one take {num_tokens} tokens"
            raise ContextLengthError(size, num_tokens, self._max_model_len, param=None)
        num_tile_tokens = max(tile.num_tokens for tile in tiles)
        if num_tile_tokens > self._max_tile_tokens:
            raise RequestError(
                f"the image takes {num_tile_tokens} tokens, but the engine's memory and "
                f"step_timeout allow {self._max_tile_tokens}; send a smaller one, or have it "
                "scaled down with mm_processor_kwargs"
            )
        return prepared

    def prepare_data(self, multi_modal_data: object) -> list[PreparedImage]:
        """Prepares the images of a prompt's `multi_modal_data`."""
        if not isinstance(multi_modal_data, Mapping):
            raise_invalid(_FIELD, '{"image": ...}', multi_modal_data)
        for modality in multi_modal_data.keys() - {"image"}:
            raise RequestError(f"{_FIELD} has {modality!r}; only image is supported", _FIELD)
        given = multi_modal_data.get("image", [])
        images = given if isinstance(given, list | tuple) else [given]
        self.check_count(len(images), _FIELD)

        places = [f"{_FIELD}.image[{index}]" for index in range(len(images))]
        for where, image in zip(places, images, strict=True):
            with errors_about(where):
                self.check(image)  # every header is checked before any slow work
        prepared: list[PreparedImage] = []
        for where, image in zip(places, images, strict=True):
            with errors_about(where):
                prepared.append(self.prepare(image, prepared))
        return prepared

    def expand_text(self, text: str, images: Sequence[PreparedImage]) -> str:
        """Writes out each placeholder. As in transformers, this comes before tokenizing."""
        self._check_num_placeholders(text.count(self.placeholder), len(images))
        texts = (image.text for image in images)
        return re.sub(re.escape(self.placeholder), lambda _: next(texts), text)

    def expand_token_ids(self, token_ids: list[int], images: Sequence[PreparedImage]) -> list[int]:
        """Writes out each placeholder, unless a processor has done so already."""
        tokenizer = self._model_metadata.require_tokenizer(_FIELD)
        image_ids = tokenizer.encode(images[0].text.strip(), add_special_tokens=False)
        if self._has_all_image_tokens(token_ids, images) and set(image_ids) <= set(token_ids):
            return token_ids

        placeholder_id = self._placeholder_id
        self._check_num_placeholders(token_ids.count(placeholder_id), len(images))
        texts = (image.text for image in images)
        expanded = []
        for token_id in token_ids:
            if token_id == placeholder_id:
                expanded += tokenizer.encode(next(texts), add_special_tokens=False)
            else:
                expanded.append(token_id)
        return expanded

    def check_no_placeholder(self, token_ids: list[int]) -> None:
        """Raises if a prompt that came without images has a place for one."""
        if self.takes_images and self._model_metadata.tokenizer is not None:
            self._check_num_placeholders(token_ids.count(self._placeholder_id), 0)

    def locate(
        self, token_ids: list[int], images: Sequence[PreparedImage], cache_salt: str
    ) -> tuple[tuple[ImageSpan, ...], dict[bytes, ImageTile]]:
        """Returns a request's `image_spans` and `image_tiles`, given its expanded prompt."""
        if not images:
            return (), {}
        image_token_id = self._processor.image_token_id
        stray_error = RequestError(
            f"the prompt has {self._image_token} tokens that belong to no image", "prompt"
        )
        if not self._has_all_image_tokens(token_ids, images):
            raise stray_error

        spans = []
        tiles = {}
        end = 0
        for image in images:
            for tile, tile_hash in zip(image.tiles, image.tile_hashes, strict=True):
                try:
                    start = token_ids.index(image_token_id, end)
                except ValueError:
                    raise stray_error from None
                end = start + tile.num_tokens
                if token_ids[end - 1 : end] != [image_token_id]:
                    raise stray_error
                digest = hashlib.sha256(tile_hash + cache_salt.encode()).digest()
                spans.append(ImageSpan(digest, start, end, tile.num_columns))
                tiles[digest] = tile
        if image_token_id in token_ids[end:]:
            raise stray_error
        return tuple(spans), tiles

    @property
    def _processor(self) -> ImageProcessor:
        assert self._image_processor is not None, "`check_count` comes first"
        return self._image_processor

    @property
    def _placeholder_id(self) -> int:
        """-1, which no prompt has, if the tokenizer is another model's."""
        backend = self._model_metadata.require_tokenizer(_FIELD).backend
        token_id: int | None = backend.token_to_id(self.placeholder)
        return -1 if token_id is None else token_id

    @property
    def _image_token(self) -> str:
        backend = self._model_metadata.require_tokenizer(_FIELD).backend
        return str(backend.id_to_token(self._processor.image_token_id))

    def _as_source(self, image: object) -> bytes | Image.Image:
        if isinstance(image, bytes):
            check_num_bytes(len(image), self._settings.max_image_bytes)
        elif isinstance(image, np.ndarray) and _is_pixel_array(image):
            return Image.fromarray(image)
        elif not isinstance(image, Image.Image):
            expected = "a PIL image, a file's bytes, or a uint8 array of [height, width, channels]"
            raise_invalid("an image", expected, image)
        return image

    def _has_all_image_tokens(self, token_ids: list[int], images: Sequence[PreparedImage]) -> bool:
        num_expected = sum(image.text.count(self._image_token) for image in images)
        return token_ids.count(self._processor.image_token_id) == num_expected

    def _check_num_placeholders(self, num_placeholders: int, num_images: int) -> None:
        if num_placeholders != num_images:
            raise RequestError(
                f"the prompt needs one {self.placeholder} for each image, "
                f"but it has {num_placeholders} for {num_images}",
                "prompt",
            )


def _is_pixel_array(array: np.ndarray) -> bool:
    has_channels = array.ndim == 3 and array.shape[2] in (3, 4)
    return array.dtype == np.uint8 and array.size > 0 and (has_channels or array.ndim == 2)


def _hash_tile(tile: ImageTile) -> bytes:
    content = hashlib.sha256(b"%d x %d:" % (tile.height, tile.width))
    content.update(tile.pixels)
    for name, tensor in tile.tensors.items():
        content.update(repr((name, tensor.dtype, tensor.shape)).encode())
        content.update(tensor.data)
    return content.digest()
