"""The server's entry point: binds its socket, starts the engine processes, and serves."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from manyrail.config.engine import EngineSettings
from manyrail.frontend.engine_client import EngineClient
from manyrail.replicas.pool import ReplicaPool
from manyrail.sdk.errors import ManyrailError, SettingsError
from manyrail.server.listener import Listener
from manyrail.server.request_log import log_request
from manyrail.server.request_record import RequestTracker
from manyrail.server.settings import ServerSettings
from manyrail.server.tls import load_tls_context
from manyrail.utils.logs import current_log_format

logger = logging.getLogger(__name__)


def serve(settings: ServerSettings, engine_settings: EngineSettings) -> None:
    """Serves until SIGTERM or SIGINT, then drains. Raises `EngineError` if every replica dies."""
    with (
        _log_failure_as_json(),
        closing(Listener(settings)) as listener,
        track_requests(settings) as tracker,
        closing(ReplicaPool(engine_settings)) as replicas,
    ):
        # Imported late, so that the web stack loads while the engine processes start.
        from manyrail.server.lifecycle import run_server

        with closing(EngineClient(engine_settings, replicas)) as client:
            run_server(client, settings, listener, tracker)


def check_settings(settings: ServerSettings) -> None:
    """Raises what `serve` would about TLS and tracing. It binds nothing."""
    with track_requests(settings):
        load_tls_context(settings)


@contextmanager
def track_requests(settings: ServerSettings) -> Iterator[RequestTracker]:
    """Yields a tracker that logs and traces requests, as far as the settings ask for that."""
    tracker = RequestTracker()
    if settings.request_log:
        tracker.observers.append(log_request)
    if not settings.otlp_traces_endpoint:
        yield tracker
        return
    try:
        from manyrail.server.tracing import RequestTracer

        tracer = RequestTracer(settings.otlp_traces_endpoint)
    except ImportError as error:
        raise SettingsError(
            f"otlp_traces_endpoint needs OpenTelemetry: install manyrail[otel] ({error})"
        ) from None
    with closing(tracer):
        tracker.observers.append(tracer.trace)
        yield tracker


@contextmanager
def _log_failure_as_json() -> Iterator[None]:
    """Keeps the last line of a JSON log from being the command line's plain message."""
    try:
        yield
    except ManyrailError as error:
        if current_log_format() != "json":
            raise
        logger.critical("%s", error)
        raise SystemExit(1) from None
