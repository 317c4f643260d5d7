"""API key authentication."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from manyrail.server.context import request_context
from manyrail.server.errors import ApiError

_PUBLIC_PATHS = ("/health", "/metrics")
"""Open to probes and scrapers. Every other path needs a key, whether or not it has a route."""


class AuthenticationMiddleware:
    """Rejects requests without a valid bearer key, and records which key the others used."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], shares_cache: bool) -> None:
        self._app = app
        self._keys_are_tenants = len(api_keys) > 1 and not shares_cache
        self._key_digests = [_digest(os.fsencode(key)) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = request_context(scope)
        context.api_key_index = self._match_key(scope)
        if self._keys_are_tenants:
            context.cache_tenant = context.api_key_index
        if context.api_key_index is not None or scope["path"] in _PUBLIC_PATHS:
            return await self._app(scope, receive, send)
        error = ApiError(401, "a valid API key is needed", headers={"WWW-Authenticate": "Bearer"})
        return await context.error_response(error)(scope, receive, send)

    def _match_key(self, scope: Scope) -> int | None:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        scheme, _, key = authorization.partition(b" ")
        # Digests all have one length, and all are compared, so timing reveals nothing of a key.
        key_digest = _digest(key.strip())
        matches = [hmac.compare_digest(key_digest, digest) for digest in self._key_digests]
        if scheme.lower() == b"bearer" and any(matches):
            return matches.index(True)
        return None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
