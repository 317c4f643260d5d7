"""What became of each request. Its log line, its span and `/load` all come from this."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from manyrail.frontend.output_processor import RequestState

_MAX_LABEL_LENGTH = 200
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that left before its response


class TokenCounts(NamedTuple):
    prompt: int
    cached: int
    generated: int


class Latencies(NamedTuple):
    """In seconds."""

    queue: float
    first_token: float
    """From the arrival of the request's headers, so with its upload and tokenization."""
    prefill: float
    decode: float


@dataclass(eq=False, slots=True)
class RequestRecord:
    """One request's progress. Its id, route and model are safe to write out: see `as_label`."""

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    method: str = ""
    route: str = ""
    model: str | None = None
    runs_model: bool = False
    """Whether its route generates or pools."""
    trace_headers: dict[str, str] = field(default_factory=dict)
    request_states: Sequence[RequestState] = ()
    status: int = _CLIENT_CLOSED_REQUEST
    error_status: int | None = None
    """That of an error which came after `status` had been sent."""
    is_response_complete: bool = False
    start_time: float = field(default_factory=time.monotonic)
    total_seconds: float = 0.0

    def finish_reason(self) -> str | None:
        if self.error_status:
            return "error"
        if not self.is_response_complete:
            return "abort"
        if self.status >= 400:
            return "error"
        completions = (each for state in self.request_states for each in state.output.outputs)
        return ",".join(sorted({each.finish_reason or "abort" for each in completions})) or None

    def token_counts(self) -> TokenCounts | None:
        """None unless the request reached the engine."""
        outputs = [state.output for state in self.request_states]
        if not outputs:
            return None
        return TokenCounts(
            prompt=sum(len(output.prompt_token_ids) for output in outputs),
            cached=sum(output.num_cached_tokens for output in outputs),
            generated=sum(len(each.token_ids) for output in outputs for each in output.outputs),
        )

    def latencies(self) -> Latencies | None:
        """Those of the prompt that was answered first, if any was."""
        candidates = [
            Latencies(
                queue=times.first_scheduled_time - times.arrival_time,
                first_token=times.first_token_time - self.start_time,
                prefill=times.first_token_time - times.first_scheduled_time,
                decode=times.last_token_time - times.first_token_time,
            )
            for times in (state.output.metrics for state in self.request_states)
            if times.first_scheduled_time and times.first_token_time and times.last_token_time
        ]
        return min(candidates, key=lambda each: each.first_token, default=None)


class RequestTracker:
    """Holds the records of open requests, and hands each to the observers when it ends."""

    def __init__(self) -> None:
        self.observers: list[Callable[[RequestRecord], None]] = []
        self._open_records: set[RequestRecord] = set()

    @property
    def load(self) -> int:
        """The number of open requests that generate or pool."""
        return sum(record.runs_model for record in self._open_records)

    @contextmanager
    def track(self, record: RequestRecord) -> Iterator[None]:
        self._open_records.add(record)
        try:
            yield
        finally:
            self._open_records.remove(record)
            record.total_seconds = time.monotonic() - record.start_time
            for observe in self.observers:
                observe(record)
            # The connection may outlive the request, and keeps its record until the next one.
            record.request_states = ()


def as_label(text: str | bytes) -> str:
    """Makes a client's text one short ASCII word, which can end no header, field or line."""
    head = text[:_MAX_LABEL_LENGTH]
    raw = head.encode(errors="replace") if isinstance(head, str) else head
    return quote(raw, safe="/:;,=+@#|%")[:_MAX_LABEL_LENGTH]
