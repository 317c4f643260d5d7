"""Runs the app in uvicorn until a signal stops it or the engine dies, then shuts down."""

import asyncio
import gc
import json
import logging
import shlex
import signal

import uvicorn

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.pooling.tasks import main_task
from manyrail.server.app import create_app
from manyrail.server.connections import (
    TlsServer,
    http_protocol_with_limits,
    raise_open_file_limit,
)
from manyrail.server.listener import BACKLOG, Listener
from manyrail.server.metrics import PrometheusMetrics
from manyrail.server.request_record import RequestTracker
from manyrail.server.settings import ServerSettings
from manyrail.server.stats_logger import log_stats_periodically
from manyrail.text.model_metadata import ModelMetadata

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_ERROR_FLUSH_SECONDS = 3  # for clients to receive their errors
_KEEP_ALIVE_SECONDS = 75  # longer than clients' and load balancers', so that they close first


def run_server(
    client: EngineClient, settings: ServerSettings, listener: Listener, tracker: RequestTracker
) -> None:
    """Serves on a bound socket until shutdown. Raises `EngineError` if the engine dies."""
    metrics = PrometheusMetrics(client, settings.served_model_name[0], settings.metrics_prefix)
    app = create_app(client, settings, metrics, tracker, listener.ip_address)
    config = uvicorn.Config(
        app,
        http=http_protocol_with_limits(settings.client_timeout),
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        log_config=None,  # its lines go to our handler
        access_log=settings.access_log,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    if settings.access_log:
        access_logger = logging.getLogger("uvicorn.access")
        access_logger.setLevel(logging.INFO)
        access_logger.addHandler(logging.StreamHandler())  # uvicorn writes only if there is one
    server = uvicorn.Server(config)
    if listener.tls_context:
        server = TlsServer(config, listener.tls_context, settings.client_timeout)

    def request_exit(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises the signal again once it has drained. This handler makes that a clean exit.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, request_exit)
    listener.listen()
    raise_open_file_limit()
    _log_example_request(client, settings, listener)
    gc.freeze()  # later collections skip the objects made at start-up
    asyncio.run(_serve(server, listener, client, settings, metrics))


async def _serve(
    server: uvicorn.Server,
    listener: Listener,
    client: EngineClient,
    settings: ServerSettings,
    metrics: PrometheusMetrics,
) -> None:
    server_task = asyncio.create_task(server.serve([listener.socket]))
    if settings.log_stats_interval:
        stats_task = asyncio.create_task(
            log_stats_periodically(client, metrics, settings.log_stats_interval)
        )
        server_task.add_done_callback(lambda _: stats_task.cancel())

    while not (server.should_exit or client.error or server_task.done()):
        await asyncio.sleep(_POLL_SECONDS)

    server.should_exit = True
    engine_error = client.error
    if engine_error is None:
        logger.info("Draining for up to %g s", settings.shutdown_timeout)
        await asyncio.wait([server_task], timeout=settings.shutdown_timeout)
        engine_error = client.error  # it may have died while draining
        client.fail("the server is shutting down")
    await asyncio.wait([server_task], timeout=_ERROR_FLUSH_SECONDS)
    if engine_error is not None:
        raise engine_error
    if server_task.done():
        server_task.result()  # raises its exception, if any


def _log_example_request(
    client: EngineClient, settings: ServerSettings, listener: Listener
) -> None:
    """Logs the server's URL, with a curl command that works for this model."""
    path, fields = example_request(client.model_metadata)
    auth_option = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    logger.info(
        "Serving on %s. Try:\n  curl%s %s%s -H 'Content-Type: application/json'%s -d %s",
        listener.location,
        listener.curl_options(),
        listener.url,
        path,
        auth_option,
        shlex.quote(json.dumps({"model": settings.served_model_name[0], **fields})),
    )


def example_request(model: ModelMetadata) -> tuple[str, dict[str, object]]:
    """Returns the route of the model's main task, and a body for it."""
    question = "Why is the sky blue?"
    text = "The sky is blue because" if model.tokenizer else [0]
    task = main_task(model.model_config)
    if task == "generate" and model.chat_template is not None:
        messages = [{"role": "user", "content": question}]
        return "/v1/chat/completions", {"max_tokens": 64, "messages": messages}
    if task == "generate":
        return "/v1/completions", {"max_tokens": 64, "prompt": text}
    if task == "score" and model.tokenizer:
        return "/v1/rerank", {"query": question, "documents": ["Cats purr.", "Air scatters light."]}
    return "/v1/embeddings" if task == "embed" else "/classify", {"input": text}
