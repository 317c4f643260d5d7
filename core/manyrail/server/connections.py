"""Keeps clients from holding connections or memory, and the server from running out of them."""

import asyncio
import contextlib
import resource
import socket
import ssl

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# An idle client does not answer the close of TLS, and would hold up a drain.
_TLS_CLOSE_SECONDS = 5
_MAX_HEADER_BYTES = 1 << 20


class TlsServer(uvicorn.Server):
    """Serves HTTPS with timeouts on the handshake and the close, which uvicorn does not offer."""

    def __init__(
        self, config: uvicorn.Config, context: ssl.SSLContext, handshake_seconds: float
    ) -> None:
        super().__init__(config)
        self._context = context
        self._handshake_seconds = handshake_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        for listener in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                self._create_protocol,
                sock=listener,
                backlog=self.config.backlog,
                ssl=self._context,
                ssl_handshake_timeout=self._handshake_seconds,
                ssl_shutdown_timeout=_TLS_CLOSE_SECONDS,
            )
            self.servers.append(server)

    def _create_protocol(self) -> asyncio.Protocol:
        return self.config.http_protocol_class(  # type: ignore[call-arg]
            config=self.config, server_state=self.server_state, app_state=self.lifespan.state
        )


def raise_open_file_limit() -> None:
    """Raises the soft limit to the hard one: the usual 1,024 is less than the request queue."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class _BoundedHeadersProtocol(HttpToolsProtocol):
    """httptools would buffer a URL, headers or trailers of any length, even without a key."""

    _header_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)  # until the parser finds their end, or a body
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too large.")

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)


def http_protocol_with_limits(timeout_seconds: float) -> type[asyncio.Protocol]:
    """Returns uvicorn's HTTP protocol, extended to drop stalled clients and endless headers."""

    class TimeoutProtocol(_BoundedHeadersProtocol):
        _close_timer: asyncio.TimerHandle
        _write_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._close_timer = self.loop.call_later(timeout_seconds, transport.close)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._close_timer.cancel()
            self._close_timer = self.loop.call_later(timeout_seconds, self.transport.close)

        def on_headers_complete(self) -> None:
            self._close_timer.cancel()
            super().on_headers_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            # Over TCP the kernel drops a client that has stopped reading, but not here.
            if self.transport.get_extra_info("socket").family == socket.AF_UNIX:
                self._write_timer = self.loop.call_later(timeout_seconds, self.transport.abort)

        def resume_writing(self) -> None:
            if self._write_timer:
                self._write_timer.cancel()
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._close_timer.cancel()
            super().connection_lost(exc)

    return TimeoutProtocol
