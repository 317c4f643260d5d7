"""Bounds what a batch's images hold. Where the server would answer 429, a batch waits."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from manyrail.frontend.image_loader import ImageLoader
from manyrail.frontend.multimodal import PreparedImage
from manyrail.text.chat.image_parts import ImagePart

_MAX_LOADING_LINES = 16
_MAX_TILE_BYTES = 1 << 30


class ImageBudget:
    """Counts the lines whose images are loading, and the tiles of those that are running."""

    def __init__(self, loader: ImageLoader) -> None:
        self._loader = loader
        self._num_loading = 0
        self._num_tile_bytes = 0
        self._released = asyncio.Event()

    async def wait_for_room(self) -> None:
        """Call it before reading a line, which may itself hold megabytes of images."""
        while self._num_loading >= _MAX_LOADING_LINES or self._num_tile_bytes >= _MAX_TILE_BYTES:
            self._released.clear()
            await self._released.wait()

    @asynccontextmanager
    async def load(self, parts: Sequence[ImagePart]) -> AsyncIterator[list[PreparedImage]]:
        """Yields a line's images, which count until the line is done."""
        if not parts:
            yield []
            return
        self._num_loading += 1
        try:
            images = await self._loader.load(parts)
        finally:
            self._num_loading -= 1
            self._released.set()

        num_bytes = sum(image.num_bytes for image in images)
        self._num_tile_bytes += num_bytes
        try:
            yield images
        finally:
            self._num_tile_bytes -= num_bytes
            self._released.set()
