"""API key authentication."""

import hashlib
import hmac
import os
from collections.abc import Iterator, Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from manyrail.server.context import PROBE_PATHS, request_context
from manyrail.server.errors import ApiError


class AuthenticationMiddleware:
    """Rejects requests without a valid API key, and records which key the others used."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], shares_cache: bool) -> None:
        self._app = app
        self._keys_are_tenants = len(api_keys) > 1 and not shares_cache
        self._key_digests = [_digest(os.fsencode(key)) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = request_context(scope)
        context.api_key_index = self._match_key(scope)
        if self._keys_are_tenants:
            context.cache_tenant = context.api_key_index
        if context.api_key_index is not None or scope["path"] in PROBE_PATHS:
            return await self._app(scope, receive, send)
        error = ApiError(401, "a valid API key is needed", headers={"WWW-Authenticate": "Bearer"})
        return await context.error_response(error)(scope, receive, send)

    def _match_key(self, scope: Scope) -> int | None:
        for key in _offered_keys(scope):
            # Digests all have one length, and all are compared, so timing reveals nothing of a key.
            key_digest = _digest(key.strip())
            matches = [hmac.compare_digest(key_digest, digest) for digest in self._key_digests]
            if any(matches):
                return matches.index(True)
        return None


def _offered_keys(scope: Scope) -> Iterator[bytes]:
    """Yields the bearer token, then `x-api-key`. A client may send both, and only one be ours."""
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield token
    if b"x-api-key" in headers:
        yield headers[b"x-api-key"]


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
