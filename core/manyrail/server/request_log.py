"""Logs one line for each request: its tokens and latencies, and never its text."""

import logging

from manyrail.server.request_record import RequestRecord

logger = logging.getLogger(__name__)


def log_request(record: RequestRecord) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    fields: dict[str, object] = {
        "method": record.method,
        "route": record.route,
        "status": record.status,
        "error_status": record.error_status,
        "model": record.model,
    }
    if tokens := record.token_counts():
        fields["prompt_tokens"] = tokens.prompt
        fields["cached_tokens"] = tokens.cached
        fields["generated_tokens"] = tokens.generated
    if latencies := record.latencies():
        fields["queue_ms"] = _milliseconds(latencies.queue)
        fields["ttft_ms"] = _milliseconds(latencies.first_token)
    fields["total_ms"] = _milliseconds(record.total_seconds)
    fields["finish_reason"] = record.finish_reason()

    known = {name: value for name, value in fields.items() if value is not None}
    line = " ".join(f"{name}={value}" for name, value in known.items())
    logger.info("%s", line, extra={"fields": known})


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 1)
