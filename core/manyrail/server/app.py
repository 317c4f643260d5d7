"""The ASGI application: the APIs' routes, the middleware and the error handlers."""

from collections.abc import Sequence
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from manyrail.frontend.engine_client import EngineClient
from manyrail.sdk.errors import ManyrailError
from manyrail.server.admin import admin_router
from manyrail.server.anthropic.api import AnthropicApi
from manyrail.server.api import ApiProtocol
from manyrail.server.auth import AuthenticationMiddleware
from manyrail.server.context import CONTEXT_KEY, RequestContext, request_context
from manyrail.server.endpoints import GenerationEndpoint, JsonEndpoint, PoolingEndpoint, ServerState
from manyrail.server.errors import ApiError, as_api_error
from manyrail.server.generation import GenerationProcessor
from manyrail.server.metrics import PrometheusMetrics
from manyrail.server.openai.api import OpenAIApi
from manyrail.server.origin_check import OriginCheckMiddleware
from manyrail.server.pooling.serving import PoolingServing
from manyrail.server.served_models import ServedModels
from manyrail.server.settings import ServerSettings


def create_app(
    client: EngineClient, settings: ServerSettings, metrics: PrometheusMetrics, bound_address: str
) -> ASGIApp:
    """Builds the application. `bound_address` is the IP address that the server listens on."""
    state = ServerState(client, settings)
    models = ServedModels(client, settings)
    processor = GenerationProcessor(client, settings, models)
    apis: list[ApiProtocol] = [
        OpenAIApi(client, processor),
        AnthropicApi(processor),
    ]

    app = FastAPI(openapi_url=None)
    for api in apis:
        _add_api(app, state, api)
    for path, parse in PoolingServing(client, settings, models).routes.items():
        _add_post_route(app, path, PoolingEndpoint(state, parse))
    app.include_router(admin_router(state, metrics))

    for error_type in (ApiError, ManyrailError, HTTPException, Exception):
        app.add_exception_handler(error_type, partial(_handle_error, metrics))
    _add_middleware(app, settings, bound_address)
    return _RequestContextMiddleware(app, apis)


class _RequestContextMiddleware:
    """Gives each request its context. It is outside all else, as even an error needs that."""

    def __init__(self, app: ASGIApp, apis: Sequence[ApiProtocol]) -> None:
        self._app = app
        self._apis = sorted(apis, key=lambda api: -len(api.path_prefix))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = scope[CONTEXT_KEY] = RequestContext()
        for api in self._apis:
            if scope["path"].startswith(api.path_prefix):
                context.error_response = api.error_response
                break
        await self._app(scope, receive, send)


def _add_api(app: FastAPI, state: ServerState, api: ApiProtocol) -> None:
    for path, parse_generation in api.generation_routes().items():
        _add_post_route(app, path, GenerationEndpoint(state, parse_generation))
    for path, parse_json in api.json_routes().items():
        _add_post_route(app, path, JsonEndpoint(state, parse_json))
    app.include_router(api.router())


def _add_post_route(app: FastAPI, path: str, endpoint: ASGIApp) -> None:
    app.router.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]


def _add_middleware(app: FastAPI, settings: ServerSettings, bound_address: str) -> None:
    # The middleware that is added last runs first. That must be CORS: a preflight has no API key.
    app.add_middleware(OriginCheckMiddleware, settings=settings, bound_address=bound_address)
    if settings.api_key:
        app.add_middleware(
            AuthenticationMiddleware,
            api_keys=settings.api_key,
            shares_cache=settings.share_prefix_cache_across_keys,
        )
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )


async def _handle_error(metrics: PrometheusMetrics, request: Request, error: Exception) -> Response:
    """Turns any exception into an error response of the API that was called, and counts it."""
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail, headers=error.headers)
    api_error = as_api_error(error)
    metrics.num_errors_by_status[api_error.status] += 1
    return request_context(request.scope).error_response(api_error)
