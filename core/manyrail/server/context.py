"""What the server knows about a request apart from its body."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.responses import Response
from starlette.types import Scope

from manyrail.frontend.validation.fields import check_cache_salt
from manyrail.server.errors import ApiError, openai_error_response
from manyrail.server.request_record import RequestRecord, as_label

CONTEXT_KEY = "manyrail.context"
PROBE_PATHS = ("/health", "/ping", "/load", "/metrics")
"""These need no API key, and are neither logged nor traced."""


@dataclass
class RequestContext:
    """One request's identity and caller. The middlewares fill it in."""

    record: RequestRecord = field(default_factory=RequestRecord)
    api_key_index: int | None = None
    """Which of the server's API keys it authenticated with, if any."""
    cache_tenant: int | None = None
    """Requests of different tenants share no prefix cache blocks."""
    error_response: Callable[[ApiError], Response] = openai_error_response
    """Writes an error in the format of the API that it calls."""
    _has_clients_id: bool = field(default=False, init=False)

    @property
    def request_id(self) -> str:
        """The client may have chosen it, so it is neither unique nor secret."""
        return self.record.request_id

    def offer_request_id(self, request_id: str | bytes) -> None:
        """Takes the first id that the client gives: its header's, and then its body's."""
        if request_id and not self._has_clients_id:
            self.record.request_id = as_label(request_id)
            self._has_clients_id = True

    def cache_salt(self, requested_salt: str | None) -> str | None:
        """Hashes the tenant into the salt, so that no salt can reach another tenant's cache."""
        if self.cache_tenant is None:
            return requested_salt
        scoped_salt = f"{self.cache_tenant}:{check_cache_salt(requested_salt)}"
        return hashlib.sha256(scoped_salt.encode()).hexdigest()


def request_context(scope: Scope) -> RequestContext:
    context: RequestContext = scope[CONTEXT_KEY]
    return context
