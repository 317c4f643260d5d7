"""Keeps connections that never send a request from using up the server's files."""

import asyncio
import contextlib
import resource

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def allow_many_files() -> None:
    """The usual soft limit, 1,024, is less than the queue holds."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's, but it closes a connection whose headers take longer than this."""

    class Impatient(HttpToolsProtocol):
        _deadline: asyncio.TimerHandle

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._deadline = self.loop.call_later(seconds, transport.close)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._deadline.cancel()
            self._deadline = self.loop.call_later(seconds, self.transport.close)

        def on_headers_complete(self) -> None:
            self._deadline.cancel()
            super().on_headers_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._deadline.cancel()
            super().connection_lost(exc)

    return Impatient
