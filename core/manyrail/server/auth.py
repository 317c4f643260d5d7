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

_KEY_INDEX = "manyrail.key_index"


class RequireKey:
    """Refuses a request without a key, and notes which key any other has."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        scope[_KEY_INDEX] = self._find_key(scope)
        if key_index(scope) is not None or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        error = ApiError(401, "a valid API key is needed", headers={"WWW-Authenticate": "Bearer"})
        return await error_response(error)(scope, receive, send)

    def _find_key(self, scope: Scope) -> int | None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = _digest(key.strip())  # digests have one length, so timing shows nothing of a key
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return matches.index(True) if scheme.lower() == b"bearer" and any(matches) else None


def key_index(scope: Scope) -> int | None:
    """Which of the server's keys a request came with, if any."""
    return scope.get(_KEY_INDEX)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
