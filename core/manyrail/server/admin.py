"""The routes for probes, scrapers and operators."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

import manyrail
from manyrail.server.endpoints import ServerState
from manyrail.server.errors import ApiError
from manyrail.server.metrics import PrometheusMetrics
from manyrail.server.request_record import RequestTracker
from manyrail.server.transport import json_response


def admin_router(
    state: ServerState, metrics: PrometheusMetrics, tracker: RequestTracker
) -> APIRouter:
    router = APIRouter()
    client = state.client

    @router.api_route("/health", methods=["GET", "HEAD"])
    @router.api_route("/ping", methods=["GET", "HEAD", "POST"])
    async def health() -> Response:
        client.check_health()
        if client.seconds_silent > state.settings.engine_timeout:
            raise ApiError(
                503, f"the engine has made no progress for {client.seconds_silent:.0f} s"
            )
        return Response()

    @router.get("/load")
    async def load() -> Response:
        return json_response({"server_load": tracker.load})

    @router.get("/version")
    async def version() -> Response:
        return json_response({"version": manyrail.__version__})

    @router.get("/metrics")
    async def scrape_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_LATEST)

    if state.settings.enable_reset_prefix_cache:

        @router.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            client.reset_prefix_cache()
            return Response()

    return router
