"""The response object around the output items, and the numbering of a stream's events."""

import itertools
import time

from manyrail.server.api import Json
from manyrail.server.errors import ApiError
from manyrail.server.responses.protocol import ResponsesRequest
from manyrail.server.responses.store import new_response_id
from manyrail.server.transport import ServerSentEvent

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
"""The error code at which agents compact their history."""


class Envelope:
    """One response's own fields. It exists before the request is processed, which may fail."""

    def __init__(self, body: ResponsesRequest, model_name: str, is_stored: bool) -> None:
        self.id = new_response_id()
        self.fields: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "background": False,
            "store": is_stored,
            **body.echoed_fields(),
        }
        self._sequence_numbers = itertools.count()

    def complete(self) -> None:
        self.fields |= {"status": "completed", "completed_at": int(time.time())}

    def cut_off(self) -> None:
        self.fields |= {
            "status": "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"},
        }

    def fail(self, error: ApiError) -> None:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        if error.overflow is not None:
            code = CONTEXT_LENGTH_EXCEEDED
        self.fields |= {"status": "failed", "error": {"code": code, "message": error.message}}

    def response(self, output: list[Json]) -> Json:
        return self.fields | {"output": output}

    def event(self, fields: Json) -> ServerSentEvent:
        numbered = fields | {"sequence_number": next(self._sequence_numbers)}
        return ServerSentEvent(numbered, fields["type"])

    def opening_events(self) -> list[ServerSentEvent]:
        created = self.event({"type": "response.created", "response": self.response([])})
        return [created, self.status_event([])]

    def status_event(self, output: list[Json]) -> ServerSentEvent:
        """Returns `response.in_progress`, `.completed`, `.incomplete` or `.failed`."""
        event_type = f"response.{self.fields['status']}"
        return self.event({"type": event_type, "response": self.response(output)})
