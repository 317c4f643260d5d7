"""The ASGI endpoints that take a request from its body to the last byte of its response.

Each holds the request's share of the server's capacity until then, and aborts its engine requests
however it ends.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from manyrail.frontend.engine_client import EngineClient, RequestOutputStream
from manyrail.frontend.multimodal import PreparedImage
from manyrail.server.api import Json, RequestParser, ResponseBuilder
from manyrail.server.context import RequestContext, request_context
from manyrail.server.errors import as_api_error
from manyrail.server.limits import CapacityLimiter, Reservation
from manyrail.server.pooling.response import PoolingResponseBuilder
from manyrail.server.request_record import RequestRecord, as_label
from manyrail.server.settings import ServerSettings
from manyrail.server.thread_pools import RequestThreadPool
from manyrail.server.transport import (
    EventStream,
    cancel_on_disconnect,
    read_body,
    send_json,
    send_json_from_thread,
)
from manyrail.text.chat.image_parts import ImagePart

T = TypeVar("T")

_MAX_FULL_SIZE_BODIES = 32  # all bodies in memory may total this many times max_body_bytes


@dataclass(frozen=True)
class _Admitted:
    """A request's body, and its shares of the server's capacity."""

    body: bytes
    context: RequestContext
    sequences: Reservation
    """Of one sequence, to resize once the need is known."""
    memory: Reservation
    """Of the body's bytes, and then of its images'."""


@dataclass(frozen=True)
class _Deferred:
    """What a request has to wait for, before it can be processed."""

    image_parts: Sequence[ImagePart]
    needs_grammar: bool


class ServerState:
    """What all endpoints share: the engine client, capacity limits and thread pools."""

    def __init__(self, client: EngineClient, settings: ServerSettings) -> None:
        self.client = client
        self.settings = settings
        max_sequences = settings.capacity(client.info.max_num_seqs)
        self._max_body_bytes = settings.body_limit(client.input_processor.multimodal.takes_images)
        max_total_body_bytes = _MAX_FULL_SIZE_BODIES * self._max_body_bytes
        self._sequence_limiter = CapacityLimiter(max_sequences, "sequences")
        self._body_limiter = CapacityLimiter(max_total_body_bytes, "bytes of requests")
        self._preprocess_pool = RequestThreadPool("preprocess", settings.max_json_depth)
        # Compiling a grammar can block a thread for `grammar_timeout`, so it has its own pool.
        self._grammar_pool = RequestThreadPool("grammar", settings.max_json_depth)

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[_Admitted]:
        """Reserves capacity for a request, or raises a 429, and reads its body."""
        with (
            self._sequence_limiter.reserve() as sequences,
            self._body_limiter.reserve() as memory,
        ):
            body = await read_body(
                request,
                max_bytes=self._max_body_bytes,
                idle_timeout_seconds=self.settings.client_timeout,
                on_bytes_read=memory.resize,
            )
            yield _Admitted(body, request_context(request.scope), sequences, memory)

    async def preprocess(self, parse: RequestParser[T], admitted: _Admitted) -> T:
        """Parses, validates and tokenizes a request in a thread, once its images are loaded."""

        def process_or_defer(request_json: object) -> T | _Deferred:
            self._read_labels(request_json, admitted.context)
            parsed = parse(request_json, admitted.context)
            if parsed.image_parts or parsed.needs_grammar:
                return _Deferred(parsed.image_parts, parsed.needs_grammar)
            return parsed.process(())

        def process(images: Sequence[PreparedImage], request_json: object) -> T:
            return parse(request_json, admitted.context).process(images)

        result = await self._preprocess_pool.run(process_or_defer, admitted.body)
        if not isinstance(result, _Deferred):
            return result
        # It may wait long, for a host or a grammar thread. Parsed JSON would take memory that no
        # limit counts, so it waits as bytes, and is parsed again.
        images: Sequence[PreparedImage] = ()
        if result.image_parts:
            loader = self.client.input_processor.image_loader
            images = await loader.load(result.image_parts, admitted.memory.grow)
        pool = self._grammar_pool if result.needs_grammar else self._preprocess_pool
        return await pool.run(partial(process, images), admitted.body)

    def _read_labels(self, request_json: object, context: RequestContext) -> None:
        """Notes a body's id and model before it is validated, so that an error has them too."""
        if not isinstance(request_json, dict):
            return
        request_id = request_json.get("request_id")
        if isinstance(request_id, str | int):
            context.offer_request_id(str(request_id))
        model = request_json.get("model") or self.settings.served_model_name[0]
        if isinstance(model, str):
            context.record.model = as_label(model)


class _Endpoint(ABC, Generic[T]):
    """A POST route whose body `parse` turns into a `T`."""

    runs_model: ClassVar[bool] = True

    def __init__(self, state: ServerState, parse: RequestParser[T]) -> None:
        self._state = state
        self._parse = parse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_context(scope).record.runs_model = self.runs_model
        async with self._state.admit(Request(scope, receive)) as admitted:
            await cancel_on_disconnect(receive, self._handle(admitted, send))

    async def _handle(self, admitted: _Admitted, send: Send) -> None:
        processed = await self._state.preprocess(self._parse, admitted)
        await self._respond(processed, admitted, send)

    @abstractmethod
    async def _respond(self, processed: T, admitted: _Admitted, send: Send, /) -> None: ...


class JsonEndpoint(_Endpoint[Json]):
    """Answers without the engine."""

    runs_model = False

    async def _respond(self, content: Json, admitted: _Admitted, send: Send) -> None:
        await send_json_from_thread(send, lambda: content)


class TextEndpoint(_Endpoint[str]):
    """Answers without the engine, with a line of plain text."""

    runs_model = False

    async def _respond(self, text: str, admitted: _Admitted, send: Send) -> None:
        response = PlainTextResponse(text)
        await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body})


class PoolingEndpoint(_Endpoint[PoolingResponseBuilder]):
    """Embeds, scores or classifies."""

    async def _respond(
        self, builder: PoolingResponseBuilder, admitted: _Admitted, send: Send
    ) -> None:
        admitted.sequences.resize(len(builder.request_states))
        admitted.context.record.request_states = builder.request_states
        with self._state.client.submit(builder.request_states, streaming=False) as outputs:
            await outputs.wait_until_finished()
        await send_json_from_thread(send, builder.lazy_full_response)


class GenerationEndpoint(_Endpoint[ResponseBuilder]):
    """Generates, and answers with JSON or with server-sent events."""

    async def _respond(self, builder: ResponseBuilder, admitted: _Admitted, send: Send) -> None:
        admitted.sequences.resize(builder.num_sequences)
        record = admitted.context.record
        record.request_states = builder.request_states
        with self._state.client.submit(builder.request_states, builder.streaming) as outputs:
            if builder.streaming:
                await self._stream(builder, outputs, record, send)
                return
            await outputs.wait_until_finished()
        await send_json(send, builder.lazy_full_response())

    async def _stream(
        self,
        builder: ResponseBuilder,
        outputs: RequestOutputStream,
        record: RequestRecord,
        send: Send,
    ) -> None:
        keep_alive_seconds = self._state.settings.sse_keep_alive_interval
        if keep_alive_seconds is None:
            keep_alive_seconds = builder.keep_alive_seconds

        events = EventStream(send, keep_alive_seconds or None)
        await events.open()
        try:
            await events.write(builder.opening_events())
            is_finished = False
            while not is_finished:
                is_finished = await outputs.wait(deadline=events.keep_alive_time)
                await events.write(builder.new_events())
                if events.needs_keep_alive and not is_finished:
                    await events.write(builder.keep_alive_events())
            await events.write(builder.closing_events())
        except Exception as error:  # the 200 status has gone out, so it becomes an event
            api_error = as_api_error(error)
            record.error_status = api_error.status
            await events.write(builder.error_events(api_error))
        await events.close()
