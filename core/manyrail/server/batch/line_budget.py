"""Bounds what a batch's large lines hold. Where the server would answer 429, a batch waits."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")

MAX_BYTES = 1 << 30
_MAX_LOADING_LINES = 16


class LineBudget:
    """Counts the lines whose images or inputs are loading, and the bytes of those that run."""

    def __init__(self) -> None:
        self._num_loading = 0
        self._num_bytes = 0
        self._released = asyncio.Event()
        self._first_in_line = asyncio.Lock()  # so that a release wakes one task, and not hundreds

    async def wait_for_room(self) -> None:
        """Call it before reading a line, which may itself hold megabytes."""
        async with self._first_in_line:
            while self._num_loading >= _MAX_LOADING_LINES or self._num_bytes >= MAX_BYTES:
                self._released.clear()
                await self._released.wait()

    @asynccontextmanager
    async def hold(self, loading: Awaitable[T], size_of: Callable[[T], int]) -> AsyncIterator[T]:
        """Yields what a line has loaded, whose bytes count until the line is done."""
        self._num_loading += 1
        try:
            loaded = await loading
        finally:
            self._num_loading -= 1
            self._released.set()

        num_bytes = size_of(loaded)
        self._num_bytes += num_bytes
        try:
            yield loaded
        finally:
            self._num_bytes -= num_bytes
            self._released.set()
