"""What an HTTP API implements: it parses requests, and encodes events, responses and errors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from fastapi import APIRouter
from starlette.responses import Response

from manyrail.frontend.multimodal import PreparedImage
from manyrail.frontend.output_processor import RequestState
from manyrail.server import streaming_json
from manyrail.server.context import RequestContext
from manyrail.server.errors import ApiError, openai_error_response
from manyrail.server.transport import ServerSentEvent
from manyrail.text.chat.image_parts import ImagePart

Json = dict[str, Any]
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class ParsedRequest(Generic[T_co]):
    """A request whose fields have been read, and what it must wait for before it is processed."""

    process: Callable[[Sequence[PreparedImage]], T_co]
    """Validates and tokenizes it, given its images. It blocks, so call it off the event loop."""
    image_parts: Sequence[ImagePart] = ()
    needs_grammar: bool = False


RequestParser = Callable[[object, RequestContext], ParsedRequest[T_co]]
"""Reads a request's JSON. It runs in a thread, and twice for a request that has to wait."""


class ResponseBuilder(ABC):
    """Builds the response to one request, whole or as events, while its outputs grow."""

    keep_alive_seconds: ClassVar[float | None] = None
    """How long a stream may be silent, unless `sse_keep_alive_interval` says otherwise."""

    def __init__(self, request_states: list[RequestState], streaming: bool) -> None:
        self.request_states = request_states
        self.streaming = streaming

    @property
    def num_sequences(self) -> int:
        """The number of prompts times `n`."""
        return sum(len(state.requests) for state in self.request_states)

    def full_response(self) -> Json:
        """Returns the non-streaming response. Every request must have finished."""
        response: Json = streaming_json.evaluate(self.lazy_full_response())
        return response

    @abstractmethod
    def lazy_full_response(self) -> Json:
        """Like `full_response`, but its arrays may be iterators, as `streaming_json` takes them."""

    def opening_events(self) -> Iterable[ServerSentEvent]:
        """Returns what a stream begins with, before the request has run."""
        return ()

    @abstractmethod
    def new_events(self) -> Iterable[ServerSentEvent]:
        """Returns the events for the output since the last call, of which there may be none."""

    @abstractmethod
    def keep_alive_events(self) -> Iterable[ServerSentEvent]:
        """Returns what tells the client, after a silence, that the request is still running."""

    def closing_events(self) -> Iterable[ServerSentEvent]:
        """Returns what follows the last output of a stream that has succeeded."""
        return ()

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterable[ServerSentEvent]:
        """Returns what ends a stream that has failed."""


class ApiProtocol(ABC):
    """One API's routes, and its format of errors."""

    path_prefix: ClassVar[str]
    """Errors on the paths that begin with it, even a wrong key or path, are in this API's form."""

    @abstractmethod
    def generation_routes(self) -> Mapping[str, RequestParser[ResponseBuilder]]:
        """Returns the POST routes that run the model, by path."""

    def json_routes(self) -> Mapping[str, RequestParser[Json]]:
        """Returns the POST routes that answer without the engine, such as counting tokens."""
        return {}

    def router(self) -> APIRouter:
        """Returns the routes that take no body."""
        return APIRouter()

    def error_response(self, error: ApiError) -> Response:
        return openai_error_response(error)
