"""Prometheus metrics, under the names that vLLM's dashboards, autoscalers and gateways read."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.output_processor import ProcessedUpdate
from manyrail.replicas.pool import Replica

_LABEL_NAMES = ("model_name", "engine")

_LOG_SPACED_LATENCY_BUCKETS = [
    round(mantissa * 10.0**exponent, 4)
    for exponent, mantissa in product(range(-3, 4), (1, 1.5, 2.5, 4, 6))
]
# Alerts refer to bucket bounds by value, so every bound of vLLM's latency histograms is included.
_VLLM_LATENCY_BUCKETS = [
    *(0.005, 0.02, 0.05, 0.075, 0.08, 0.2, 0.3, 0.5, 0.75, 0.8),
    *(2, 5, 7.5, 20, 30, 50, 80, 120, 160, 240, 480, 640, 960, 1920, 2560, 7680),
]
_LATENCY_BUCKETS = sorted({*_LOG_SPACED_LATENCY_BUCKETS, *_VLLM_LATENCY_BUCKETS})
_TOKEN_BUCKETS = [mantissa * 10**exponent for exponent, mantissa in product(range(7), (1, 2, 5))]

_HISTOGRAM_HELP = {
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


class _EngineMetric(NamedTuple):
    """A gauge or counter whose value is read from a replica's latest report."""

    name: str
    help: str
    read: Callable[[Replica], float]


_ENGINE_GAUGES = [
    _EngineMetric(
        "num_requests_running", "Sequences running.", lambda replica: replica.stats.num_running
    ),
    _EngineMetric(
        "num_requests_waiting", "Sequences waiting.", lambda replica: replica.stats.num_waiting
    ),
    _EngineMetric(
        "kv_cache_usage_perc",
        "Blocks in use, from 0 to 1.",
        lambda replica: replica.stats.cache_usage,
    ),
    _EngineMetric(
        "replica_up", "1 while the replica lives, and then 0.", lambda replica: replica.is_alive
    ),
]
_ENGINE_COUNTERS = [
    _EngineMetric(
        "prefix_cache_queries",
        "Prompt tokens looked up.",
        lambda replica: replica.stats.num_queried_tokens,
    ),
    _EngineMetric(
        "prefix_cache_hits",
        "Prompt tokens found in the cache.",
        lambda replica: replica.stats.num_cached_tokens,
    ),
    _EngineMetric(
        "num_preemptions",
        "Sequences that gave their blocks up.",
        lambda replica: replica.stats.num_preemptions,
    ),
    _EngineMetric(
        "host_cache_restored_tokens",
        "Tokens back from the host.",
        lambda replica: replica.stats.num_restored_tokens,
    ),
    _EngineMetric(
        "spec_decode_num_drafts", "Drafts verified.", lambda replica: replica.stats.num_drafts
    ),
    _EngineMetric(
        "spec_decode_num_draft_tokens",
        "Draft tokens proposed.",
        lambda replica: replica.stats.num_draft_tokens,
    ),
    _EngineMetric(
        "spec_decode_num_accepted_tokens",
        "Draft tokens accepted.",
        lambda replica: replica.stats.num_accepted_tokens,
    ),
]


class PrometheusMetrics(Collector):
    """The server's metrics. The label `engine` is a replica's index.

    Histograms are updated as the client processes each engine update. Gauges and counters are read
    from running totals at scrape time.
    """

    def __init__(self, client: EngineClient, model_name: str, prefix: str) -> None:
        self._client = client
        self._model_name = model_name
        self._prefix = prefix
        self._label_values = [(model_name, str(replica.index)) for replica in client.replicas]
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.num_errors_by_status = Counter(dict.fromkeys([400, 429, 500, 503], 0))

        histograms = {name: self._create_histogram(name) for name in _HISTOGRAM_HELP}
        self.by_replica: list[ReplicaMetrics] = []
        for label_values in self._label_values:
            labelled = {name: parent.labels(*label_values) for name, parent in histograms.items()}
            self.by_replica.append(ReplicaMetrics(labelled))
        self._registry.register(self)
        client.on_update = self._record

    def render(self) -> bytes:
        """Returns the body of `/metrics`."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yields the gauges and counters. The registry calls this at each scrape."""
        for gauge in _ENGINE_GAUGES:
            values = map(gauge.read, self._client.replicas)
            yield self._per_replica(GaugeMetricFamily, gauge.name, gauge.help, values)
        for counter in _ENGINE_COUNTERS:
            values = map(counter.read, self._client.replicas)
            yield self._per_replica(CounterMetricFamily, counter.name, counter.help, values)
        yield self._per_replica(
            CounterMetricFamily,
            "prompt_tokens",
            "Prompt tokens taken in.",
            [replica.num_prompt_tokens for replica in self.by_replica],
        )
        yield self._per_replica(
            CounterMetricFamily,
            "generation_tokens",
            "Tokens generated.",
            [replica.num_generation_tokens for replica in self.by_replica],
        )
        yield self._request_success_counter()
        yield self._request_errors_counter()
        yield self._cache_config_gauge()

    def _record(self, processed: ProcessedUpdate, replica_index: int) -> None:
        self.by_replica[replica_index].record(processed)

    def _create_histogram(self, name: str) -> Histogram:
        return Histogram(
            self._prefix + name,
            _HISTOGRAM_HELP[name],
            _LABEL_NAMES,
            buckets=_LATENCY_BUCKETS if name.endswith("_seconds") else _TOKEN_BUCKETS,
            registry=self._registry,
        )

    def _per_replica(
        self,
        family_type: type[GaugeMetricFamily] | type[CounterMetricFamily],
        name: str,
        help_text: str,
        values: Iterable[float],
    ) -> Metric:
        family = family_type(self._prefix + name, help_text, labels=_LABEL_NAMES)
        for label_values, value in zip(self._label_values, values, strict=True):
            family.add_metric(label_values, value)
        return family

    def _request_success_counter(self) -> Metric:
        counter = CounterMetricFamily(
            self._prefix + "request_success",
            "Sequences ended.",
            labels=(*_LABEL_NAMES, "finished_reason"),
        )
        for label_values, replica in zip(self._label_values, self.by_replica, strict=True):
            for finish_reason, count in replica.num_finished_by_reason.items():
                counter.add_metric((*label_values, finish_reason), count)
        return counter

    def _request_errors_counter(self) -> Metric:
        counter = CounterMetricFamily(
            self._prefix + "request_errors",
            "Requests answered by an error.",
            labels=("model_name", "status"),  # no `engine`: most errors never reach a replica
        )
        for status, count in self.num_errors_by_status.items():
            counter.add_metric((self._model_name, str(status)), count)
        return counter

    def _cache_config_gauge(self) -> Metric:
        gauge = GaugeMetricFamily(self._prefix + "cache_config_info", "The cache.")
        for replica in self._client.replicas:
            labels = {
                "engine": str(replica.index),
                "block_size": str(replica.info.block_size),
                "num_gpu_blocks": str(replica.info.num_blocks),
                "cache_dtype": replica.info.cache_dtype,
                "enable_prefix_caching": str(self._client.settings.enable_prefix_caching),
            }
            if state_pool := replica.info.state_pool:
                labels["num_state_blocks"] = str(state_pool.num_blocks)
            gauge.add_sample(gauge.name, labels, 1)
        return gauge


@dataclass(slots=True)
class _TokenTimes:
    """When a running sequence produced its first and its latest token."""

    first: float
    latest: float


class ReplicaMetrics:
    """One replica's token counts, finish reasons and latency histograms."""

    def __init__(self, histograms: Mapping[str, Histogram]) -> None:
        self.num_prompt_tokens = 0
        self.num_generation_tokens = 0
        self.num_finished_by_reason = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self._histograms = histograms
        self._token_times: dict[int, _TokenTimes] = {}  # by engine request id

    def record(self, processed: ProcessedUpdate) -> None:
        finish_reason = processed.completion.finish_reason
        if processed.update.pooled:
            self._record_pooled(processed)
            return
        self.num_generation_tokens += processed.num_new_tokens
        if finish_reason in ("abort", "error"):  # these would only skew the latencies
            self._token_times.pop(processed.update.request_id, None)
        else:
            self._record_tokens(processed)
        if finish_reason is not None:
            self.num_finished_by_reason[finish_reason] += 1
        if finish_reason in ("stop", "length"):
            self._record_finished(processed)

    def _record_pooled(self, processed: ProcessedUpdate) -> None:
        """Nothing was generated, so the histograms of generated tokens stay empty."""
        self.num_prompt_tokens += len(processed.request_output.prompt_token_ids)
        self.num_finished_by_reason["stop"] += 1
        self._observe_prompt(processed, prefill_end_time=processed.update.time)

    def _record_tokens(self, processed: ProcessedUpdate) -> None:
        now = processed.update.time
        times = self._token_times.get(processed.update.request_id)
        if times is None:
            self._record_first_token(processed)
            return
        # Tokens that arrive together, as in speculative decoding, share the interval equally.
        num_tokens = processed.num_new_tokens
        for _ in range(num_tokens):
            self._observe("inter_token_latency_seconds", (now - times.latest) / num_tokens)
        times.latest = now

    def _record_first_token(self, processed: ProcessedUpdate) -> None:
        now = processed.update.time
        output = processed.request_output
        self._token_times[processed.update.request_id] = _TokenTimes(first=now, latest=now)
        if processed.completion.index == 0:  # as in `usage`, n completions share one prompt
            self.num_prompt_tokens += len(output.prompt_token_ids)
        self._observe("time_to_first_token_seconds", now - output.metrics.arrival_time)

    def _record_finished(self, processed: ProcessedUpdate) -> None:
        first_token_time = self._token_times.pop(processed.update.request_id).first
        decode_seconds = processed.update.time - first_token_time
        num_tokens = len(processed.completion.token_ids)

        self._observe_prompt(processed, prefill_end_time=first_token_time)
        self._observe("request_decode_time_seconds", decode_seconds)
        self._observe("request_generation_tokens", num_tokens)
        if num_tokens > 1:
            seconds_per_token = decode_seconds / (num_tokens - 1)
            self._observe("request_time_per_output_token_seconds", seconds_per_token)

    def _observe_prompt(self, finished: ProcessedUpdate, prefill_end_time: float) -> None:
        arrival_time = finished.request_output.metrics.arrival_time
        scheduled_time = finished.update.scheduled_time
        self._observe("e2e_request_latency_seconds", finished.update.time - arrival_time)
        self._observe("request_queue_time_seconds", scheduled_time - arrival_time)
        self._observe("request_prefill_time_seconds", prefill_end_time - scheduled_time)
        self._observe("request_prompt_tokens", len(finished.request_output.prompt_token_ids))

    def _observe(self, name: str, value: float) -> None:
        self._histograms[name].observe(value)
