"""The HTTP side of a request: reading its body, noticing a hang-up, writing JSON and events."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Send

from manyrail.server import lazy_json
from manyrail.server.errors import ApiError, as_api_error

_SLICE_BYTES = 1 << 16
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


def json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def error_response(error: ApiError) -> Response:
    return Response(json.dumps(error.body()), error.status, error.headers, "application/json")


async def read_body(
    request: Request, max_bytes: int, timeout: float, hold: Callable[[int], None]
) -> bytes:
    """Stops at the limit, whatever Content-Length claims. Tells `hold` how much it has read."""
    too_large = ApiError(413, f"the request body is larger than {max_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(timeout) as deadline:
            async for piece in request.stream():
                body += piece
                if len(body) > max_bytes:
                    raise too_large
                hold(len(body))
                deadline.reschedule(loop.time() + timeout)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(
            408, "the request body stopped short", headers={"Connection": "close"}
        ) from None
    return bytes(body)


async def until_hang_up(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Runs `work`, and cancels it if the client goes away. The body must have been read."""
    task, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        task.cancel()
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def send_json(send: Send, content: object) -> None:
    """Writes lazy JSON no faster than the client reads it. A short reply states its length."""
    slices = _slices(lazy_json.encode(content))
    first = next(slices)
    headers = [(b"content-type", b"application/json")]
    if len(first) < _SLICE_BYTES:
        headers.append((b"content-length", b"%d" % len(first)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _write_all(send, chain([first], slices))
    await _write(send, b"", more=False)


async def send_events(send: Send, batches: AsyncIterator[Iterable[object]]) -> None:
    """Server-sent events. The status has gone out by the time of an error, so that is an event."""
    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    try:
        async for events in batches:
            for event in events:
                await _write_all(send, _event(event))
    except Exception as error:
        await _write_all(send, _event(as_api_error(error).body()))
    await _write(send, b"data: [DONE]\n\n", more=False)


async def _write_all(send: Send, slices: Iterable[bytes]) -> None:
    for body in slices:
        await _write(send, body)
        await asyncio.sleep(0)  # other requests take their turn between slices


async def _write(send: Send, body: bytes, more: bool = True) -> None:
    """Waits while the connection's buffers are full."""
    await send({"type": "http.response.body", "body": body, "more_body": more})


def _slices(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes in slices of one size, but for a shorter last one."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        while len(buffer) >= _SLICE_BYTES:
            yield bytes(buffer[:_SLICE_BYTES])
            del buffer[:_SLICE_BYTES]
    if buffer:
        yield bytes(buffer)


def _event(content: object) -> Iterator[bytes]:
    return _slices(chain([b"data: "], map(_in_ascii, lazy_json.encode(content)), [b"\n\n"]))


def _in_ascii(piece: bytes) -> bytes:
    """Some clients split lines at U+2028 and its like."""
    if piece.isascii():
        return piece
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], piece.decode()).encode()
