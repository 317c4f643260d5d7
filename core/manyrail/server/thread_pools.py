"""The threads that parse, validate and tokenize requests, off the event loop."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from manyrail.server.json_parser import parse_json

T = TypeVar("T")

_NUM_THREADS = 4
_LARGE_BODY_BYTES = 1 << 18


class RequestThreadPool:
    """Runs request handlers in threads.

    Large bodies get a single thread of their own, which bounds their memory use and keeps them
    from delaying small requests.
    """

    def __init__(self, name: str, max_json_depth: int) -> None:
        self._max_json_depth = max_json_depth
        self._small_body_executor = ThreadPoolExecutor(_NUM_THREADS, f"manyrail-{name}")
        self._large_body_executor = ThreadPoolExecutor(1, f"manyrail-large-{name}")

    async def run(self, handler: Callable[[object], T], body: bytes) -> T:
        """Parses `body` as JSON and calls `handler` with the result, both in a thread."""
        is_large = len(body) > _LARGE_BODY_BYTES
        executor = self._large_body_executor if is_large else self._small_body_executor
        context = contextvars.copy_context()  # so that what it logs has the request's id
        return await asyncio.get_running_loop().run_in_executor(
            executor, context.run, lambda: handler(parse_json(body, self._max_json_depth))
        )
