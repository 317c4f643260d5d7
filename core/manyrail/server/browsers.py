"""Keeps web pages from using the server through their visitors' browsers."""

import ipaddress
from collections.abc import Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from manyrail.server.auth import key_index
from manyrail.server.errors import ApiError
from manyrail.server.settings import ServerSettings, host_name
from manyrail.server.transport import error_response

# No stranger's name server answers for these.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_FORM_TYPES = ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data")


class RefuseForeignPages:
    """Checks `Host` and `Origin` on each request that has no API key.

    A page elsewhere can send a POST without asking first, but the browser adds its `Origin`. It can
    also point its own name at this server (DNS rebinding), but `Host` then holds that name.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, address: str) -> None:
        """`address` is the one that the server is bound to."""
        self._app = app
        self._origins: Sequence[str] = settings.allowed_origins
        self._names = [*_LOCAL_NAMES, settings.host.lower(), *settings.allowed_hosts]
        # Proxies and clusters reach a public address by names that the server cannot know.
        self._checks_host = bool(settings.allowed_hosts) or _is_loopback(address)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        needs_check = scope["type"] == "http" and key_index(scope) is None
        if needs_check and (reason := self._refusal(Headers(scope=scope))):
            return await error_response(ApiError(403, reason))(scope, receive, send)
        return await self._app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host = headers.get("host")  # a browser always sends one
        if self._checks_host and host and not self._is_known(host):
            return f"the host {host!r:.200} is not allowed; the server needs it in --allowed-hosts"
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return None
        if self._is_own_page(origin, headers):
            return None
        return (
            f"the origin {origin!r:.200} is not allowed; the server needs it in --allowed-origins"
        )

    def _is_own_page(self, origin: str, headers: Headers) -> bool:
        """Whether the page comes from the address that it calls, as it may behind a proxy."""
        scheme, _, authority = origin.lower().partition("://")
        # A rebound name is same-origin too, but there is no certificate for it here.
        if headers.get("sec-fetch-site") == "same-origin":  # the proxy may have replaced `Host`
            return scheme == "https" or self._is_known(authority)
        if authority != headers.get("host", "").lower():
            return False
        # A form, unlike a script, may go from an https page to plain HTTP at the same name.
        may_be_form = headers.get("content-type", "").lower().startswith(_FORM_TYPES)
        return self._is_known(authority) or (scheme == "https" and not may_be_form)

    def _is_known(self, authority: str) -> bool:
        name = host_name(authority)
        if name is None:
            return False
        return _is_address(name) or any(fnmatchcase(name, known) for known in self._names)


def _is_address(name: str) -> bool:
    """An address, unlike a name, cannot be pointed elsewhere."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(
        address.removeprefix("::ffff:") if "." in address else address
    ).is_loopback
