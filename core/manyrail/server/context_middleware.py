"""The outermost middleware: it gives a request its route, id and context, and records its end."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manyrail.server.api import ApiProtocol
from manyrail.server.context import CONTEXT_KEY, PROBE_PATHS, RequestContext
from manyrail.server.request_record import RequestRecord, RequestTracker, as_label
from manyrail.utils.logs import current_request

REQUEST_ID_HEADERS = ("x-request-id", "request-id")
"""OpenAI's client reads the first, and Anthropic's the second."""

_TRACE_HEADERS = (b"traceparent", b"tracestate")
_MAX_TRACE_HEADER_BYTES = 512  # what the W3C asks a server to pass on


@dataclass(frozen=True)
class RootPath:
    """The prefix under which a proxy serves `routes`. The proxy may strip it or pass it on."""

    prefix: str
    routes: Sequence[BaseRoute]

    def route_path(self, scope: Scope) -> str:
        """The request's path less the prefix, unless that is a route's own beginning, as /v1 is."""
        path: str = scope["path"]
        if not self.prefix or not path.startswith(f"{self.prefix}/"):
            return path
        is_route = any(route.matches(scope)[0] != Match.NONE for route in self.routes)
        return path if is_route else path.removeprefix(self.prefix)


class RequestContextMiddleware:
    """It is outside all else, as even an error needs the context."""

    def __init__(
        self,
        app: ASGIApp,
        apis: Sequence[ApiProtocol],
        root_path: RootPath,
        tracker: RequestTracker,
    ) -> None:
        self._app = app
        self._apis = sorted(apis, key=lambda api: -len(api.path_prefix))
        self._root_path = root_path
        self._tracker = tracker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The root path goes here and only here, so that the key check and the router see one path.
        path = self._root_path.route_path(scope)
        context = self._create_context(scope, path)
        scope = {**scope, "path": path, CONTEXT_KEY: context}

        record = context.record
        token = current_request.set(record)
        try:
            with nullcontext() if path in PROBE_PATHS else self._tracker.track(record):
                await self._run(scope, receive, partial(_send, send, record), record)
        finally:
            current_request.reset(token)

    def _create_context(self, scope: Scope, path: str) -> RequestContext:
        context = RequestContext()
        for api in self._apis:
            if path.startswith(api.path_prefix):
                context.error_response = api.error_response
                break
        context.record.method = scope["method"]
        context.record.route = as_label(path)
        for name, value in scope["headers"]:
            if name == b"x-request-id":
                context.offer_request_id(value)
            elif name in _TRACE_HEADERS and len(value) <= _MAX_TRACE_HEADER_BYTES:
                context.record.trace_headers[name.decode()] = value.decode("latin-1")
        return context

    async def _run(self, scope: Scope, receive: Receive, send: Send, record: RequestRecord) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception:
            # Starlette raises again what its error handler has logged and answered.
            if not record.is_response_complete:
                record.error_status = 500
                raise


async def _send(send: Send, record: RequestRecord, message: Message) -> None:
    """Adds the request's id to its response, and notes how far that has got."""
    if message["type"] == "http.response.start":
        record.status = message["status"]
        id_headers = [(name.encode(), record.request_id.encode()) for name in REQUEST_ID_HEADERS]
        message = {**message, "headers": [*message.get("headers", ()), *id_headers]}
    elif not message.get("more_body"):
        record.is_response_complete = True
    await send(message)
