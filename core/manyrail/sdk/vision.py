"""The interfaces of a multimodal model's vision half: its image processor, and its tower."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from manyrail.sdk.images import ImageTile
from manyrail.sdk.model import Module

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from manyrail.layers.runtime.uploader import Uploader


class ProcessedImage(NamedTuple):
    """An image, as a model takes it."""

    text: str
    """Replaces the placeholder in the prompt. It has each tile's tokens, in order."""
    tiles: list[ImageTile]


class ImageProcessor(ABC):
    """Resizes and crops images as in the model's training. It must not import torch."""

    placeholder: str
    """The token that stands for an image in a prompt, as the chat template writes it."""
    image_token_id: int
    """The token whose embedding the tower's output replaces."""
    max_tile_tokens: int
    max_tile_patches: int

    @abstractmethod
    def __call__(self, image: Image) -> ProcessedImage:
        """Takes an RGB image, in any thread. Raises `RequestError` if the model cannot."""


class VisionTower(Module, ABC):
    """A vision encoder and its projector. It takes one tile at a time, so no batch can sway it."""

    processor: ImageProcessor
    num_deepstack_layers: int = 0
    """So many of the language model's first layers have features added to their outputs."""

    @abstractmethod
    def rename(self, stored_name: str) -> str | None:
        """Turns a stored tensor's name into its path in the tower. None if it is another's."""

    @abstractmethod
    def forward(self, tile: ImageTile, upload: Uploader) -> Tensor:
        """A row for each image token: its embedding, and then each deepstack layer's features."""
