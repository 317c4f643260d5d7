"""Sends a span for each request to an OpenTelemetry collector. Needs the extra `otel`."""

import os
import threading
import time
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

import manyrail
from manyrail.sdk.errors import SettingsError
from manyrail.server.request_record import RequestRecord

_PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_FLUSH_SECONDS = 2


class RequestTracer:
    """Makes spans of finished requests. A thread exports them, from a queue of bounded length."""

    def __init__(self, endpoint: str) -> None:
        exporter = _create_exporter(endpoint)
        defaults = Resource.create({SERVICE_NAME: "manyrail"})
        resource = defaults.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("manyrail", manyrail.__version__)
        self._propagator = TraceContextTextMapPropagator()

    def trace(self, record: RequestRecord) -> None:
        if not record.runs_model:
            return
        end_time_ns = time.time_ns()
        span = self._tracer.start_span(
            "llm_request",
            self._propagator.extract(record.trace_headers),
            SpanKind.SERVER,
            _attributes(record),
            start_time=end_time_ns - int(record.total_seconds * 1e9),
        )
        if (record.error_status or record.status) >= 500:  # a 4xx is the client's failure
            span.set_status(StatusCode.ERROR)
        span.end(end_time_ns)

    def close(self) -> None:
        """Sends the queued spans, but does not sit out the retries to a collector that is down."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _create_exporter(endpoint: str) -> SpanExporter:
    protocol = os.environ.get(_PROTOCOL_VARIABLE) or "grpc"
    try:
        url = urlsplit(endpoint)
    except ValueError as error:
        raise SettingsError(f"otlp_traces_endpoint is not a URL: {error}") from None
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(endpoint, insecure=url.scheme != "https")
    if protocol != "http/protobuf":
        raise SettingsError(f"{_PROTOCOL_VARIABLE} must be grpc or http/protobuf, not {protocol!r}")
    if url.scheme not in ("http", "https"):
        raise SettingsError(f"otlp_traces_endpoint must be an http or https URL for {protocol}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    if not url.path.strip("/"):
        url = url._replace(path="/v1/traces")
    return http.OTLPSpanExporter(url.geturl())


def _attributes(record: RequestRecord) -> dict[str, AttributeValue]:
    """Uses vLLM's names where it has them, and otherwise OpenTelemetry's."""
    finish_reason = record.finish_reason()
    attributes: dict[str, AttributeValue | None] = {
        "http.route": record.route,
        "http.response.status_code": record.status,
        "gen_ai.request.id": record.request_id,
        "gen_ai.request.model": record.model,
        "gen_ai.response.finish_reasons": finish_reason.split(",") if finish_reason else None,
        "gen_ai.latency.e2e": record.total_seconds,
    }
    if tokens := record.token_counts():
        attributes["gen_ai.usage.prompt_tokens"] = tokens.prompt
        attributes["gen_ai.usage.cache_read.input_tokens"] = tokens.cached
        attributes["gen_ai.usage.completion_tokens"] = tokens.generated
        state = record.request_states[0]
        if max_tokens := state.requests[0].max_tokens:  # or it pools, and samples nothing
            attributes["gen_ai.request.max_tokens"] = max_tokens
            attributes["gen_ai.request.temperature"] = state.params.temperature
            attributes["gen_ai.request.top_p"] = state.params.top_p
            attributes["gen_ai.request.n"] = state.params.n
    if latencies := record.latencies():
        attributes["gen_ai.latency.time_in_queue"] = latencies.queue
        attributes["gen_ai.latency.time_to_first_token"] = latencies.first_token
        attributes["gen_ai.latency.time_in_model_prefill"] = latencies.prefill
        attributes["gen_ai.latency.time_in_model_decode"] = latencies.decode
        attributes["gen_ai.latency.time_in_model_inference"] = latencies.prefill + latencies.decode
    return {name: value for name, value in attributes.items() if value is not None}
