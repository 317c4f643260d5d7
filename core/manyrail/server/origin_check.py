"""Protection against cross-site requests (CSRF) and DNS rebinding from web pages."""

import ipaddress
from collections.abc import Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from manyrail.server.context import request_context
from manyrail.server.errors import ApiError
from manyrail.server.settings import ServerSettings, host_name

# These resolve locally, so an attacker's DNS server cannot rebind them.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_FORM_CONTENT_TYPES = ("text/plain", "application/x-www-form-urlencoded", "multipart/form-data")


class OriginCheckMiddleware:
    """Checks the `Host` and `Origin` headers of each request that has no valid API key.

    A page on another site can send a POST without a CORS preflight, but the browser adds its
    `Origin`. The page can also point its own domain at this server (DNS rebinding), but `Host` then
    holds that domain.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, bound_address: str | None) -> None:
        self._app = app
        self._allowed_origins: Sequence[str] = settings.allowed_origins
        self._allowed_host_patterns = [
            *_LOCAL_NAMES,
            settings.host.lower(),
            *settings.allowed_hosts,
        ]
        # Proxies and clusters reach a public address or a Unix socket by names that we cannot know.
        is_loopback = bound_address is not None and _is_loopback(bound_address)
        self._checks_host = bool(settings.allowed_hosts) or is_loopback
        self._serves_tls = settings.ssl_certfile is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = request_context(scope)
        if context.api_key_index is None:
            reason = self._rejection_reason(Headers(scope=scope))
            if reason is not None:
                return await context.error_response(ApiError(403, reason))(scope, receive, send)
        return await self._app(scope, receive, send)

    def _rejection_reason(self, headers: Headers) -> str | None:
        host = headers.get("host")  # a browser always sends one
        if self._checks_host and host and not self._is_allowed_host(host):
            return f"the host {host!r:.200} is not allowed; the server needs it in --allowed-hosts"
        origin = headers.get("origin")
        if origin is None or origin in self._allowed_origins or "*" in self._allowed_origins:
            return None
        if self._is_same_origin(origin, headers):
            return None
        return (
            f"the origin {origin!r:.200} is not allowed; the server needs it in --allowed-origins"
        )

    def _is_same_origin(self, origin: str, headers: Headers) -> bool:
        """Whether the page was served from the address that it calls, such as a reverse proxy."""
        scheme, _, authority = origin.lower().partition("://")
        # A rebound domain is same-origin too, but this server has no TLS certificate for it.
        if headers.get("sec-fetch-site") == "same-origin":  # the proxy may have replaced `Host`
            return scheme == "https" or self._is_allowed_host(authority)
        if authority != headers.get("host", "").lower():
            return False
        if self._serves_tls and scheme != "https":  # anyone on the network can forge such a page
            return False
        # A form, unlike a script, may go from an https page to plain HTTP at the same name.
        may_be_form = headers.get("content-type", "").lower().startswith(_FORM_CONTENT_TYPES)
        return self._is_allowed_host(authority) or (scheme == "https" and not may_be_form)

    def _is_allowed_host(self, authority: str) -> bool:
        name = host_name(authority)
        if name is None:
            return False
        if _is_ip_address(name):  # unlike a domain, it cannot be rebound
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._allowed_host_patterns)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(address: str) -> bool:
    if "." in address:
        address = address.removeprefix("::ffff:")  # an IPv4-mapped IPv6 address
    return ipaddress.ip_address(address).is_loopback
