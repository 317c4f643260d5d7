"""Errors with an HTTP status, and their responses in the format of OpenAI's API."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from manyrail.frontend.errors import ContextLengthError
from manyrail.sdk.errors import EngineError, RequestError
from manyrail.utils.encoding import escape_surrogates

logger = logging.getLogger(__name__)

_ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "internal_server_error",
    503: "service_unavailable_error",
}


class ApiError(Exception):
    """An error with an HTTP status. `param` is the request field at fault, if any."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.headers = headers
        self.overflow: ContextLengthError | None = None
        """The cause, if the prompt was too long."""

    @property
    def message(self) -> str:
        """The text to send. It may quote a request's lone surrogates, which UTF-8 lacks."""
        return escape_surrogates(str(self))

    def body(self) -> dict[str, Any]:
        """Returns the JSON body of the error response."""
        error_type = _ERROR_TYPE_BY_STATUS.get(self.status, "invalid_request_error")
        return {
            "error": {
                "message": self.message,
                "type": error_type,
                "param": self.param,
                "code": self.status,
            }
        }


def openai_error_response(error: ApiError) -> Response:
    return Response(json.dumps(error.body()), error.status, error.headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    """Maps any exception to an `ApiError`. An unexpected one is logged and becomes a 500."""
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            api_error = ApiError(400, str(error), error.param)
            api_error.overflow = error
            return api_error
        case RequestError():
            return ApiError(400, str(error), error.param)
        case EngineError():
            return ApiError(503, str(error))
        case _:
            logger.error("A request failed", exc_info=error)
            return ApiError(500, "internal error; the server's log has the details")
