"""What the server knows about a request apart from its body."""

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.responses import Response
from starlette.types import Scope

from manyrail.frontend.validation.fields import check_cache_salt
from manyrail.server.errors import ApiError, openai_error_response

CONTEXT_KEY = "manyrail.context"


@dataclass
class RequestContext:
    """One request's identity and caller. The middlewares fill it in."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    api_key_index: int | None = None
    """Which of the server's API keys it authenticated with, if any."""
    cache_tenant: int | None = None
    """Requests of different tenants share no prefix cache blocks."""
    error_response: Callable[[ApiError], Response] = openai_error_response
    """Writes an error in the format of the API that it calls."""

    def cache_salt(self, requested_salt: str | None) -> str | None:
        """Hashes the tenant into the salt, so that no salt can reach another tenant's cache."""
        if self.cache_tenant is None:
            return requested_salt
        scoped_salt = f"{self.cache_tenant}:{check_cache_salt(requested_salt)}"
        return hashlib.sha256(scoped_salt.encode()).hexdigest()


def request_context(scope: Scope) -> RequestContext:
    context: RequestContext = scope[CONTEXT_KEY]
    return context
