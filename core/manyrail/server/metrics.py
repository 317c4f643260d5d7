"""Prometheus metrics, under the names that vLLM's dashboards, autoscalers and gateways read."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from manyrail.engine.client import EngineClient
from manyrail.engine.generation import Progress

_LABELS = ("model_name", "engine")
_SECONDS = [round(m * 10.0**e, 4) for e, m in product(range(-3, 4), (1, 1.5, 2.5, 4, 6))]
_TOKENS = [m * 10**e for e, m in product(range(6), (1, 2, 5))]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a sequence's arrival to its first token.",
    "inter_token_latency_seconds": "Between one token of a sequence and the next.",
    "request_time_per_output_token_seconds": "A sequence's mean time for each token but its first.",
    "e2e_request_latency_seconds": "From a sequence's arrival to its end.",
    "request_queue_time_seconds": "From a sequence's arrival until it first ran.",
    "request_prefill_time_seconds": "From when a sequence first ran to its first token.",
    "request_decode_time_seconds": "From a sequence's first token to its last.",
    "request_prompt_tokens": "Tokens in a sequence's prompt.",
    "request_generation_tokens": "Tokens that a sequence generated.",
}


class Metrics(Collector):
    """Listens to a client. Gauges and counters are read from the totals when they are scraped."""

    def __init__(self, client: EngineClient, model_name: str, prefix: str) -> None:
        self._client, self._prefix, self._labels = client, prefix, (model_name, "0")
        self.prompt_tokens = self.generation_tokens = 0
        self._finished = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self.errors = Counter(dict.fromkeys([400, 429, 500, 503], 0))
        """Requests that got an error instead of a reply, by status."""
        self._token_times: dict[int, tuple[float, float]] = {}  # each sequence's first and latest
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._histograms = {
            name: Histogram(
                prefix + name,
                text,
                _LABELS,
                buckets=_SECONDS if name.endswith("_seconds") else _TOKENS,
                registry=self._registry,
            ).labels(*self._labels)
            for name, text in _HISTOGRAMS.items()
        }
        client.on_progress = self._record

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._client.stats
        yield self._gauge("num_requests_running", "Sequences running.", stats.num_running)
        yield self._gauge("num_requests_waiting", "Sequences waiting.", stats.num_waiting)
        yield self._gauge("kv_cache_usage_perc", "Blocks in use, from 0 to 1.", stats.cache_usage)
        for name, text, value in (
            ("prompt_tokens", "Prompt tokens taken in.", self.prompt_tokens),
            ("generation_tokens", "Tokens generated.", self.generation_tokens),
            ("prefix_cache_queries", "Prompt tokens looked up.", stats.num_queried_tokens),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", stats.num_cached_tokens),
            ("num_preemptions", "Sequences that gave their blocks up.", stats.num_preemptions),
            ("host_cache_restored_tokens", "Tokens back from the host.", stats.num_restored_tokens),
            ("spec_decode_num_drafts", "Runs of guesses checked.", stats.num_drafts),
            ("spec_decode_num_draft_tokens", "Tokens guessed.", stats.num_draft_tokens),
            ("spec_decode_num_accepted_tokens", "Guesses kept.", stats.num_accepted_tokens),
        ):
            counter = CounterMetricFamily(self._prefix + name, text, labels=_LABELS)
            counter.add_metric(self._labels, value)
            yield counter
        yield self._counts("request_success", "Sequences ended.", "finished_reason", self._finished)
        yield self._counts(
            "request_errors", "Requests answered by an error.", "status", self.errors
        )
        yield self._cache_config()

    def _gauge(self, name: str, text: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(self._prefix + name, text, labels=_LABELS)
        gauge.add_metric(self._labels, value)
        return gauge

    def _counts(self, name: str, text: str, label: str, counts: Mapping[Any, int]) -> Metric:
        counter = CounterMetricFamily(self._prefix + name, text, labels=(*_LABELS, label))
        for value, count in counts.items():
            counter.add_metric((*self._labels, str(value)), count)
        return counter

    def _cache_config(self) -> Metric:
        info = self._client.info
        labels = {
            "engine": "0",
            "block_size": str(info.block_size),
            "num_gpu_blocks": str(info.num_blocks),
            "cache_dtype": info.cache_dtype,
            "enable_prefix_caching": str(self._client.settings.enable_prefix_caching),
        }
        gauge = GaugeMetricFamily(
            self._prefix + "cache_config_info", "The cache.", labels=[*labels]
        )
        gauge.add_metric([*labels.values()], 1)
        return gauge

    def _record(self, progress: Progress) -> None:
        now, reason = progress.update.time, progress.sample.finish_reason
        self.generation_tokens += progress.num_new_tokens
        if reason in ("abort", "error"):  # these would only skew the latencies
            self._token_times.pop(progress.update.request_id, None)
        else:
            self._record_token(progress, now)
        if reason is not None:
            self._finished[reason] += 1
        if reason in ("stop", "length"):
            self._record_end(progress, now)

    def _record_token(self, progress: Progress, now: float) -> None:
        key, arrival = progress.update.request_id, progress.request.metrics.arrival_time
        if key in self._token_times:
            first, latest = self._token_times[key]
            for _ in range(progress.num_new_tokens):  # tokens that come together share the wait
                self._observe(inter_token_latency_seconds=(now - latest) / progress.num_new_tokens)
        else:
            first = now
            if progress.sample.index == 0:  # as in `usage`, n samples share one prompt
                self.prompt_tokens += len(progress.request.prompt_token_ids)
            self._observe(time_to_first_token_seconds=now - arrival)
        self._token_times[key] = (first, now)

    def _record_end(self, progress: Progress, now: float) -> None:
        first, _ = self._token_times.pop(progress.update.request_id)
        arrival, scheduled = progress.request.metrics.arrival_time, progress.update.scheduled_time
        num_tokens = len(progress.sample.token_ids)
        self._observe(
            e2e_request_latency_seconds=now - arrival,
            request_queue_time_seconds=scheduled - arrival,
            request_prefill_time_seconds=first - scheduled,
            request_decode_time_seconds=now - first,
            request_prompt_tokens=len(progress.request.prompt_token_ids),
            request_generation_tokens=num_tokens,
        )
        if num_tokens > 1:
            self._observe(request_time_per_output_token_seconds=(now - first) / (num_tokens - 1))

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)
