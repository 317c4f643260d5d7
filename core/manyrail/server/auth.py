"""API keys."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from manyrail.server.errors import ApiError
from manyrail.server.transport import error_response

OPEN_PATHS = ("/health", "/metrics")
"""For probes and scrapers. Every other path needs a key, whether or not it has a route."""


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._has_key(scope):
            return await self._app(scope, receive, send)
        error = ApiError(401, "a valid API key is needed", headers={"WWW-Authenticate": "Bearer"})
        return await error_response(error)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = _digest(key.strip())  # digests have one length, so timing shows nothing of a key
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return scheme.lower() == b"bearer" and any(matches)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
