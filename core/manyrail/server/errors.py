"""Errors in the shape that OpenAI's clients expect."""

import logging
from collections.abc import Mapping
from typing import Any

from manyrail.sdk.errors import EngineError, RequestError

logger = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "internal_server_error",
    503: "service_unavailable_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.headers = status, param, headers

    def body(self) -> dict[str, Any]:
        # A message may quote a request's text, lone surrogates and all.
        message = str(self).encode(errors="backslashreplace").decode()
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": message, "type": kind, "param": self.param, "code": self.status}
        }


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error), error.param)
        case EngineError():
            return ApiError(503, str(error))
        case _:
            logger.error("A request failed", exc_info=error)
            return ApiError(500, "internal error; the server's log has the details")
