"""The engine's view of a transformers model's processor and vision tower. Imports no torch."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from manyrail import sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.models.transformers.description import Description
from manyrail.models.transformers.processor_process import ProcessorProcess, ProcessorSpec
from manyrail.sdk.errors import RequestError
from manyrail.sdk.images import ImageTile
from manyrail.sdk.vision import ImageProcessor, ProcessedImage, VisionTower

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder
    from manyrail.layers.runtime.uploader import Uploader

# A processor does not say how many tokens it may make, and the cache of features needs a bound.
_MAX_IMAGE_TOKENS = 16_384


class BackendImageProcessor(ImageProcessor):
    """The model's `AutoProcessor`, loaded for the first image. An image is one tile."""

    max_tile_tokens = _MAX_IMAGE_TOKENS

    def __init__(self, spec: ProcessorSpec) -> None:
        self.spec = spec
        self.placeholder = spec.inputs.placeholder
        self.image_token_id = spec.inputs.image_token_id
        self._lock = threading.Lock()

    def __call__(self, image: Image) -> ProcessedImage:
        with self._lock:
            processed = self._process(image)
        (tile,) = processed.tiles
        if tile.num_tokens > self.max_tile_tokens:
            raise RequestError(
                f"it takes {tile.num_tokens} tokens, but the limit is {self.max_tile_tokens}"
            )
        return processed

    @cached_property
    def _process(self) -> Callable[[Image], ProcessedImage]:
        """A process without torch leaves the work to a child."""
        if "torch" not in sys.modules:
            return ProcessorProcess(self.spec)
        from manyrail.models.transformers.runtime.processor import Processor

        return Processor(self.spec)


class BackendTower(VisionTower):
    """The modules that a transformers model runs on images alone."""

    processor: BackendImageProcessor

    def __init__(
        self,
        source: ModelSource,
        trust_remote_code: bool,
        description: Description,
        options: Mapping[str, Any],
    ) -> None:
        inputs = description.image_inputs
        if isinstance(inputs, str):
            raise sdk.Unsupported(inputs)
        self._description = description
        self.processor = BackendImageProcessor(
            ProcessorSpec(
                folder=str(source.folder),
                repo_id=source.repo_id,
                access=source.access,
                trust_remote_code=trust_remote_code,
                inputs=inputs,
                options=dict(options),
            )
        )

    def check(self, builder: LayerBuilder, upload: Uploader) -> None:
        """Raises `Unsupported` unless steps can give the model's own results for an image.

        It needs transformers' model untouched, so it comes before the language model loads.
        """
        from manyrail.models.transformers.runtime.errors import refuse_on_error
        from manyrail.models.transformers.runtime.image_check import check_images
        from manyrail.models.transformers.runtime.processor import Processor
        from manyrail.models.transformers.runtime.tower import Tower
        from manyrail.models.transformers.runtime.weights import PretrainedWeights

        assert isinstance(builder.weights, PretrainedWeights)
        with refuse_on_error("it cannot be checked on an image"):
            processor = Processor(self.processor.spec)
            sample = check_images(builder.weights.model, self._description, processor)
            self._tower = Tower(builder.weights, self._description, sample, upload)
            self.processor.max_tile_patches = processor.num_patches_of_a_large_image()
        self.activation_size = self._tower.activation_size
        self.processor.max_tile_tokens = min(_MAX_IMAGE_TOKENS, builder.max_model_len)

    def rename(self, stored_name: str) -> None:
        """transformers has read the tensors."""

    def load(self, builder: LayerBuilder, path: str) -> None:
        self._tower.load(builder)

    def forward(self, tile: ImageTile, upload: Uploader) -> Tensor:
        return self._tower.forward(tile)
