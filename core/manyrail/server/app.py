"""The FastAPI application: routes, middleware and error handlers."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

import manyrail
from manyrail.frontend.engine_client import EngineClient, RequestOutputStream
from manyrail.sdk.errors import ManyrailError
from manyrail.server.auth import AuthenticationMiddleware, api_key_index
from manyrail.server.errors import ApiError, as_api_error
from manyrail.server.limits import CapacityLimiter, Reservation
from manyrail.server.metrics import PrometheusMetrics
from manyrail.server.origin_check import OriginCheckMiddleware
from manyrail.server.pooling.serving import PoolingHandler, PoolingServing
from manyrail.server.response import ResponseBuilder
from manyrail.server.serving import GenerationHandler, OpenAIServing
from manyrail.server.settings import ServerSettings
from manyrail.server.structured_output import may_need_grammar
from manyrail.server.thread_pools import RequestThreadPool
from manyrail.server.transport import (
    cancel_on_disconnect,
    error_response,
    json_response,
    read_body,
    send_json,
    send_json_from_thread,
    send_sse,
)
from manyrail.text.chat.image_parts import ImagePart

T = TypeVar("T")

_MAX_FULL_SIZE_BODIES = 32  # all bodies in memory may total this many times max_body_bytes


def create_app(
    client: EngineClient, settings: ServerSettings, metrics: PrometheusMetrics, bound_address: str
) -> FastAPI:
    """Builds the application. `bound_address` is the IP address that the server listens on."""
    state = _AppState(client, settings)
    app = FastAPI(openapi_url=None)

    for path, handler in state.serving.routes.items():
        endpoint = _GenerationEndpoint(state, path, handler)
        app.router.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]
    for path, pooling_handler in state.pooling.routes.items():
        pooling_endpoint = _PoolingEndpoint(state, pooling_handler)
        app.router.add_route(path, pooling_endpoint, ["POST"])  # type: ignore[arg-type]
    _add_model_and_tokenizer_routes(app, state)
    _add_admin_routes(app, state, metrics)

    for error_type in (ApiError, ManyrailError, HTTPException, Exception):
        app.add_exception_handler(error_type, partial(_handle_error, metrics))

    # The middleware that is added last runs first. That must be CORS: a preflight has no API key.
    app.add_middleware(OriginCheckMiddleware, settings=settings, bound_address=bound_address)
    if settings.api_key:
        app.add_middleware(AuthenticationMiddleware, api_keys=settings.api_key)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


@dataclass(frozen=True)
class _Admitted:
    """A request's body, and its shares of the server's capacity."""

    body: bytes
    sequences: Reservation
    """Of one sequence, to resize once the need is known."""
    memory: Reservation
    """Of the body's bytes, and then of its images'."""


@dataclass(frozen=True)
class _Deferred:
    """What a request has to wait for, before its handler can run."""

    image_parts: list[ImagePart]
    needs_grammar: bool


class _AppState:
    """What all routes share: the engine client, capacity limits and thread pools."""

    def __init__(self, client: EngineClient, settings: ServerSettings) -> None:
        self.client = client
        self.settings = settings
        self.serving = OpenAIServing(client, settings)
        self.pooling = PoolingServing(client, settings, self.serving.resolve_model_name)
        max_sequences = settings.capacity(client.info.max_num_seqs)
        self._max_body_bytes = settings.body_limit(client.input_processor.multimodal.takes_images)
        max_total_body_bytes = _MAX_FULL_SIZE_BODIES * self._max_body_bytes
        self._sequence_limiter = CapacityLimiter(max_sequences, "sequences")
        self._body_limiter = CapacityLimiter(max_total_body_bytes, "bytes of requests")
        self.preprocess_pool = RequestThreadPool("preprocess", settings.max_json_depth)
        # Compiling a grammar can block a thread for `grammar_timeout`, so it has its own pool.
        self.grammar_pool = RequestThreadPool("grammar", settings.max_json_depth)

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[_Admitted]:
        """Reserves capacity for a request, or raises a 429, and reads its body."""
        with (
            self._sequence_limiter.reserve() as sequence_reservation,
            self._body_limiter.reserve() as body_reservation,
        ):
            body = await read_body(
                request,
                max_bytes=self._max_body_bytes,
                idle_timeout_seconds=self.settings.client_timeout,
                on_bytes_read=body_reservation.resize,
            )
            yield _Admitted(body, sequence_reservation, body_reservation)

    def cache_tenant(self, scope: Scope) -> int | None:
        """Returns the index of the request's API key if each key has its own prefix cache."""
        if self.settings.share_prefix_cache_across_keys or len(self.settings.api_key) < 2:
            return None
        return api_key_index(scope)

    async def preprocess(
        self, path: str, handler: Callable[..., T], admitted: _Admitted, compiles_grammars: bool
    ) -> T:
        """Parses, validates and tokenizes a request in a thread, once its images are loaded."""

        def handle_or_defer(request_json: object) -> T | _Deferred:
            image_parts = self.serving.find_images(path, request_json)
            needs_grammar = compiles_grammars and may_need_grammar(request_json)
            if image_parts or needs_grammar:
                return _Deferred(image_parts, needs_grammar)
            return handler(request_json)

        result = await self.preprocess_pool.run(handle_or_defer, admitted.body)
        if not isinstance(result, _Deferred):
            return result
        # It may wait long, for a host or a grammar thread. Parsed JSON would take memory that no
        # limit counts, so it waits as bytes, and is parsed again.
        if result.image_parts:
            loader = self.client.input_processor.image_loader
            images = await loader.load(result.image_parts, admitted.memory.grow)
            handler = partial(handler, images=images)
        pool = self.grammar_pool if result.needs_grammar else self.preprocess_pool
        return await pool.run(handler, admitted.body)


class _GenerationEndpoint:
    """The endpoint behind `/v1/completions` and `/v1/chat/completions`.

    It is a plain ASGI app, so that it can hold the request's reserved capacity until the last byte
    of the response is sent, and abort its engine requests however it ends.
    """

    def __init__(self, state: _AppState, path: str, handler: GenerationHandler) -> None:
        self._state = state
        self._path = path
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._state.admit(Request(scope, receive)) as admitted:
            await cancel_on_disconnect(receive, self._generate(scope, admitted, send))

    async def _generate(self, scope: Scope, admitted: _Admitted, send: Send) -> None:
        """Runs one request, from its body to the last byte of its response."""
        handler = partial(self._handler, tenant=self._state.cache_tenant(scope))
        builder = await self._state.preprocess(
            self._path, handler, admitted, compiles_grammars=True
        )
        admitted.sequences.resize(builder.num_sequences)

        streaming = builder.body.stream
        with self._state.client.submit(builder.request_states, streaming) as stream:
            if streaming:
                await send_sse(send, _stream_chunks(builder, stream))
                return
            await stream.wait_until_finished()
        await send_json(send, builder.lazy_full_response())


class _PoolingEndpoint:
    """The endpoint behind the pooling routes. It is a plain ASGI app for the same reasons."""

    def __init__(self, state: _AppState, handler: PoolingHandler) -> None:
        self._state = state
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._state.admit(Request(scope, receive)) as admitted:
            await cancel_on_disconnect(receive, self._pool(scope, admitted, send))

    async def _pool(self, scope: Scope, admitted: _Admitted, send: Send) -> None:
        handler = partial(self._handler, tenant=self._state.cache_tenant(scope))
        builder = await self._state.preprocess_pool.run(handler, admitted.body)
        admitted.sequences.resize(len(builder.request_states))
        with self._state.client.submit(builder.request_states, streaming=False) as stream:
            await stream.wait_until_finished()
        await send_json_from_thread(send, builder.lazy_full_response)


async def _stream_chunks(
    builder: ResponseBuilder[Any], stream: RequestOutputStream
) -> AsyncIterator[Iterable[object]]:
    """Yields the new chunks each time the outputs grow, and then the usage chunk."""
    async for _ in stream:
        yield builder.chunks()
    yield builder.final_chunks()


def _add_model_and_tokenizer_routes(app: FastAPI, state: _AppState) -> None:
    serving = state.serving

    async def run_handler(request: Request, path: str, handler: Callable[..., object]) -> Response:
        def respond(request_json: object, **images: object) -> Response:
            return json_response(handler(request_json, **images))

        async with state.admit(request) as admitted:
            responding = state.preprocess(path, respond, admitted, compiles_grammars=False)
            return await cancel_on_disconnect(request.receive, responding) or Response()

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": serving.model_cards()})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        name = serving.resolve_model_name(name)
        return json_response(next(card for card in serving.model_cards() if card["id"] == name))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await run_handler(request, "/tokenize", serving.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await run_handler(request, "/detokenize", serving.detokenize)


def _add_admin_routes(app: FastAPI, state: _AppState, metrics: PrometheusMetrics) -> None:
    client = state.client

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        client.check_health()
        if client.seconds_silent > state.settings.engine_timeout:
            raise ApiError(
                503, f"the engine has made no progress for {client.seconds_silent:.0f} s"
            )
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": manyrail.__version__})

    @app.get("/metrics")
    async def scrape_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    if state.settings.enable_reset_prefix_cache:

        @app.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            client.reset_prefix_cache()
            return Response()


async def _handle_error(
    metrics: PrometheusMetrics, _request: Request, error: Exception
) -> Response:
    """Turns any exception into an OpenAI-style error response, and counts it."""
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail, headers=error.headers)
    api_error = as_api_error(error)
    metrics.num_errors_by_status[api_error.status] += 1
    return error_response(api_error)
