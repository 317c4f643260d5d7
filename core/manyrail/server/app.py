"""The ASGI application: the APIs' routes, the middleware and the error handlers."""

from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from manyrail.frontend.engine_client import EngineClient
from manyrail.sdk.errors import ManyrailError
from manyrail.server.admin import admin_router
from manyrail.server.anthropic.api import AnthropicApi
from manyrail.server.api import ApiProtocol
from manyrail.server.auth import AuthenticationMiddleware
from manyrail.server.context import request_context
from manyrail.server.context_middleware import (
    REQUEST_ID_HEADERS,
    RequestContextMiddleware,
    RootPath,
)
from manyrail.server.endpoints import (
    GenerationEndpoint,
    JsonEndpoint,
    PoolingEndpoint,
    ServerState,
    TextEndpoint,
)
from manyrail.server.errors import ApiError, as_api_error
from manyrail.server.generation import GenerationProcessor
from manyrail.server.lora_routes import RuntimeLoRAUpdater
from manyrail.server.metrics import PrometheusMetrics
from manyrail.server.openai.api import OpenAIApi
from manyrail.server.origin_check import OriginCheckMiddleware
from manyrail.server.pooling.serving import PoolingServing
from manyrail.server.request_record import RequestTracker
from manyrail.server.responses.api import ResponsesApi
from manyrail.server.served_models import ServedModels
from manyrail.server.settings import ServerSettings


def create_app(
    client: EngineClient,
    settings: ServerSettings,
    metrics: PrometheusMetrics,
    tracker: RequestTracker,
    bound_address: str | None,
) -> ASGIApp:
    """Builds the application. `bound_address` is the IP address that it listens on, if any."""
    state = ServerState(client, settings)
    models = ServedModels(client, settings)
    processor = GenerationProcessor(client, settings, models)
    apis: list[ApiProtocol] = [
        OpenAIApi(client, processor),
        ResponsesApi(client, processor, settings),
        AnthropicApi(processor),
    ]

    # A redirect's URL would lack the root path.
    app = FastAPI(openapi_url=None, redirect_slashes=not settings.path_prefix)
    for api in apis:
        _add_api(app, state, api)
    for path, parse in PoolingServing(client, settings, models).routes.items():
        _add_post_route(app, path, PoolingEndpoint(state, parse))
    if settings.allow_runtime_lora_updating:
        for path, parse_update in RuntimeLoRAUpdater(client, settings, models).routes.items():
            _add_post_route(app, path, TextEndpoint(state, parse_update))
    app.include_router(admin_router(state, metrics, tracker))

    for error_type in (ApiError, ManyrailError, HTTPException, Exception):
        app.add_exception_handler(error_type, partial(_handle_error, metrics))
    _add_guards(app, settings, bound_address)
    root_path = RootPath(settings.path_prefix, app.routes)
    return RequestContextMiddleware(_with_cors(app, settings), apis, root_path, tracker)


def _add_api(app: FastAPI, state: ServerState, api: ApiProtocol) -> None:
    for path, parse_generation in api.generation_routes().items():
        _add_post_route(app, path, GenerationEndpoint(state, parse_generation))
    for path, parse_json in api.json_routes().items():
        _add_post_route(app, path, JsonEndpoint(state, parse_json))
    app.include_router(api.router())


def _add_post_route(app: FastAPI, path: str, endpoint: ASGIApp) -> None:
    app.router.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]


def _add_guards(app: FastAPI, settings: ServerSettings, bound_address: str | None) -> None:
    # The middleware that is added last runs first.
    app.add_middleware(OriginCheckMiddleware, settings=settings, bound_address=bound_address)
    if settings.api_key:
        app.add_middleware(
            AuthenticationMiddleware,
            api_keys=settings.api_key,
            shares_cache=settings.share_prefix_cache_across_keys,
        )


def _with_cors(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Goes around the whole app: a preflight has no API key, and a 500 needs the headers too."""
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=[method.upper() for method in settings.allowed_methods],
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
        expose_headers=["Retry-After", *REQUEST_ID_HEADERS],
    )


async def _handle_error(metrics: PrometheusMetrics, request: Request, error: Exception) -> Response:
    """Turns any exception into an error response of the API that was called, and counts it."""
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail, headers=error.headers)
    api_error = as_api_error(error)
    metrics.num_errors_by_status[api_error.status] += 1
    return request_context(request.scope).error_response(api_error)
