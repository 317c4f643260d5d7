"""Errors in the format of Anthropic's API."""

from manyrail.server.api import Json
from manyrail.server.errors import ApiError

_ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError, request_id: str | None) -> Json:
    """Returns the body of an error response, which is also the data of an `error` event."""
    message = error.message
    if overflow := error.overflow:
        # Claude Code compacts its history only at these exact words.
        sizes = f"{overflow.num_tokens} tokens > {overflow.max_model_len} maximum"
        message = f"prompt is too long: {sizes}"
    error_type = _ERROR_TYPE_BY_STATUS.get(error.status, "invalid_request_error")
    return {
        "type": "error",
        "error": {"type": error_type, "message": message},
        "request_id": request_id,
    }
