"""ASGI I/O: reads request bodies, detects disconnects, and writes JSON and server-sent events."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Send

from manyrail.server import streaming_json
from manyrail.server.errors import ApiError

T = TypeVar("T")

_SLICE_BYTES = 1 << 16
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")
_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx buffers the stream
]


@dataclass(frozen=True, slots=True)
class ServerSentEvent:
    """An event whose data is lazy JSON. Without data it is a comment, which clients skip."""

    data: object = None
    name: str | None = None

    def encode(self) -> Iterator[bytes]:
        if self.data is None:
            return iter([b": keep-alive\n\n"])
        head = f"event: {self.name}\ndata: " if self.name else "data: "
        json_pieces = map(_escape_non_ascii, streaming_json.encode(self.data))
        return _fixed_size_slices(chain([head.encode()], json_pieces, [b"\n\n"]))


def json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


async def read_body(
    request: Request,
    max_bytes: int,
    idle_timeout_seconds: float,
    on_bytes_read: Callable[[int], None],
) -> bytes:
    """Reads a body of at most `max_bytes`, whatever its Content-Length claims.

    After each chunk, it calls `on_bytes_read` with the total so far.
    """
    too_large = ApiError(413, f"the request body is larger than {max_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(idle_timeout_seconds) as deadline:
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
                on_bytes_read(len(body))
                deadline.reschedule(loop.time() + idle_timeout_seconds)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(
            408, "the request body stopped short", headers={"Connection": "close"}
        ) from None
    return bytes(body)


async def cancel_on_disconnect(receive: Receive, handler: Coroutine[Any, Any, T]) -> T | None:
    """Runs `handler`, or cancels it and returns None if the client disconnects.

    The body must have been read.
    """
    handler_task = asyncio.ensure_future(handler)
    disconnect_task = asyncio.ensure_future(receive())  # the only message left is the disconnect
    try:
        await asyncio.wait([handler_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect_task.cancel()
        handler_task.cancel()
        await asyncio.wait([handler_task])
    return None if handler_task.cancelled() else handler_task.result()


async def send_json(send: Send, content: object) -> None:
    """Sends lazy JSON, no faster than the client reads it.

    A response that fits in one slice gets a Content-Length. A longer one is chunked.
    """
    slices = _fixed_size_slices(streaming_json.encode(content))
    first_slice = next(slices)
    await _start_json(send, first_slice)
    await _write_slices(send, chain([first_slice], slices))
    await _write(send, b"", more_body=False)


async def send_json_from_thread(send: Send, build_content: Callable[[], object]) -> None:
    """Like `send_json`, but the content is built, and each slice encoded, off the event loop."""

    def encode() -> Iterator[bytes]:
        yield from _fixed_size_slices(streaming_json.encode(build_content()))

    slices = encode()
    body = await asyncio.to_thread(next, slices, b"")
    await _start_json(send, body)
    while len(body) == _SLICE_BYTES:
        await _write(send, body)
        body = await asyncio.to_thread(next, slices, b"")
    await _write(send, body, more_body=False)


class EventStream:
    """A response of server-sent events, which knows when it has been silent for too long."""

    def __init__(self, send: Send, keep_alive_seconds: float | None) -> None:
        self._send = send
        self._keep_alive_seconds = keep_alive_seconds
        self._loop = asyncio.get_running_loop()
        self._last_write_time = self._loop.time()

    @property
    def keep_alive_time(self) -> float | None:
        """The loop time by which something should be written, if any."""
        if self._keep_alive_seconds is None:
            return None
        return self._last_write_time + self._keep_alive_seconds

    @property
    def needs_keep_alive(self) -> bool:
        return self.keep_alive_time is not None and self._loop.time() >= self.keep_alive_time

    async def open(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})

    async def write(self, events: Iterable[ServerSentEvent]) -> None:
        slices = chain.from_iterable(event.encode() for event in events)
        if await _write_slices(self._send, slices):
            self._last_write_time = self._loop.time()

    async def close(self) -> None:
        await _write(self._send, b"", more_body=False)


async def _start_json(send: Send, first_slice: bytes) -> None:
    headers = [(b"content-type", b"application/json")]
    if len(first_slice) < _SLICE_BYTES:
        headers.append((b"content-length", b"%d" % len(first_slice)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _write_slices(send: Send, slices: Iterable[bytes]) -> bool:
    """Returns whether there were any."""
    has_written = False
    for body in slices:
        if has_written:
            await asyncio.sleep(0)  # lets other requests run between slices
        await _write(send, body)
        has_written = True
    return has_written


async def _write(send: Send, body: bytes, more_body: bool = True) -> None:
    """Sends part of a response, waiting while the connection's buffers are full."""
    await send({"type": "http.response.body", "body": body, "more_body": more_body})


def _fixed_size_slices(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Regroups bytes into slices of `_SLICE_BYTES`. The last may be shorter."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        while len(buffer) >= _SLICE_BYTES:
            yield bytes(buffer[:_SLICE_BYTES])
            del buffer[:_SLICE_BYTES]
    if buffer:
        yield bytes(buffer)


def _escape_non_ascii(json_piece: bytes) -> bytes:
    """Escapes non-ASCII characters, since some SSE clients split lines at U+2028 and the like."""
    if json_piece.isascii():
        return json_piece
    escaped = _NOT_ASCII.sub(lambda match: json.dumps(match[0]).strip('"'), json_piece.decode())
    return escaped.encode()
