"""Loads a conversation's images, without blocking the event loop or the tokenizer's threads."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from manyrail.config.engine import EngineSettings
from manyrail.frontend.multimodal import MultimodalProcessor, PreparedImage
from manyrail.media.data_urls import read_data_url
from manyrail.media.errors import errors_about
from manyrail.media.local_files import LocalFiles, file_url_to_path
from manyrail.sdk.errors import RequestError
from manyrail.text.chat.image_parts import ImagePart

if TYPE_CHECKING:
    from manyrail.media.fetching import Fetcher

Charge = Callable[[int], None]
"""Told of each change in the bytes that a request holds. It may raise, to refuse them."""

_NUM_THREADS = 4


class ImageLoader:
    """Fetches or reads images, checks them all, and then decodes and resizes one at a time."""

    def __init__(self, settings: EngineSettings, processor: MultimodalProcessor) -> None:
        self._settings = settings
        self._processor = processor
        self._local_files = LocalFiles(settings.allowed_local_media_path, settings.max_image_bytes)
        # Two pools, so that a bad header is refused without waiting for others' large images.
        self._reading_threads = ThreadPoolExecutor(_NUM_THREADS, "manyrail-image-reading")
        self._decoding_threads = ThreadPoolExecutor(_NUM_THREADS, "manyrail-image-decoding")

    async def load(
        self, parts: Sequence[ImagePart], charge: Charge = lambda _: None
    ) -> list[PreparedImage]:
        """Returns the parts' images, whose tiles stay charged. Cancelling it ends the work."""
        self._processor.check_count(len(parts), "messages")
        tasks = [asyncio.ensure_future(self._get_file(part, charge)) for part in parts]
        try:
            files = await asyncio.gather(*tasks)
        finally:  # one has failed, or the client has left
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        loop = asyncio.get_running_loop()
        images: list[PreparedImage] = []
        for part, file in zip(parts, files, strict=True):
            with errors_about(part.where):
                image = await loop.run_in_executor(
                    self._decoding_threads, self._processor.prepare, file, images
                )
            charge(image.num_bytes)
            images.append(image)
        charge(-sum(map(_num_bytes, files)))
        return images

    def load_blocking(self, parts: Sequence[ImagePart]) -> list[PreparedImage]:
        """Like `load`, in any thread. A notebook's has an event loop running already."""
        if not parts:
            return []
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self.load(parts)).result()

    async def _get_file(self, part: ImagePart, charge: Charge) -> object:
        """Returns an image's bytes, or the image that a program gave, with its header checked."""
        loop = asyncio.get_running_loop()
        source = part.source
        with errors_about(part.where):
            if isinstance(source, str) and _scheme(source) in ("http", "https"):
                file: object = await self._fetcher.fetch(source.strip(), charge)
            else:
                file = await loop.run_in_executor(self._reading_threads, self._read, source)
                charge(_num_bytes(file))
            await loop.run_in_executor(self._reading_threads, self._processor.check, file)
        return file

    def _read(self, source: object) -> object:
        if isinstance(source, Path):
            return self._local_files.read(source)
        if not isinstance(source, str):
            return source
        if _scheme(source) == "data":
            return read_data_url(source, self._settings.max_image_bytes)
        if _scheme(source) == "file":
            return self._local_files.read(file_url_to_path(source.strip()))
        raise RequestError("the URL must begin with https:, http:, file: or data:image/...;base64,")

    @cached_property
    def _fetcher(self) -> Fetcher:
        from manyrail.media.fetching import Fetcher  # aiohttp is slow to import, and seldom needed

        settings = self._settings
        return Fetcher(
            settings.allowed_media_domains, settings.max_image_bytes, settings.media_fetch_timeout
        )


def _scheme(url: str) -> str:
    return url[:64].partition(":")[0].strip().lower()


def _num_bytes(file: object) -> int:
    return len(file) if isinstance(file, bytes) else 0
