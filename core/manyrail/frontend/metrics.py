"""The engine's metrics, under the names that vLLM's dashboards, autoscalers and gateways read."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import NamedTuple

from manyrail.config.engine import EngineSettings
from manyrail.frontend.metric_records import Counter, Gauge, Histogram, Metric, Vector
from manyrail.frontend.output_processor import ProcessedUpdate
from manyrail.planning.info import EngineInfo
from manyrail.sdk.scheduling import SchedulerStats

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


class ReplicaStatus(NamedTuple):
    """A replica's latest report."""

    info: EngineInfo
    stats: SchedulerStats
    is_alive: bool = True


class _EngineMetric(NamedTuple):
    """A gauge or counter whose value is read from a replica's latest report."""

    name: str
    help: str
    read: Callable[[ReplicaStatus], float]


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


class EngineMetrics:
    """The metrics of every replica. The label `engine` is a replica's index.

    Histograms and token counts grow with each engine update. The rest is read from the replicas'
    latest reports.
    """

    def __init__(self, settings: EngineSettings, model_name: str, prefix: str = "vllm:") -> None:
        self._settings = settings
        self._model_name = model_name
        self._prefix = prefix
        self.by_replica = [ReplicaMetrics() for _ in range(settings.data_parallel_size)]

    def record(self, processed: ProcessedUpdate, replica_index: int = 0) -> None:
        self.by_replica[replica_index].record(processed)

    def snapshot(self, statuses: Sequence[ReplicaStatus]) -> list[Metric]:
        """Returns every metric's present value, given each replica's status."""
        metrics: list[Metric] = []
        for index, status in enumerate(statuses):
            labels = {"model_name": self._model_name, "engine": str(index)}
            metrics += self._scheduler_metrics(status, labels)
            metrics += self._request_metrics(self.by_replica[index], labels)
            metrics.append(self._cache_config(index, status.info))
        return [
            replace(metric, name=self._prefix + metric.name, labels=dict(metric.labels))
            for metric in metrics
        ]

    def _scheduler_metrics(self, status: ReplicaStatus, labels: dict[str, str]) -> Iterator[Metric]:
        for gauge in _ENGINE_GAUGES:
            yield Gauge(gauge.name, labels, float(gauge.read(status)), help=gauge.help)
        for counter in _ENGINE_COUNTERS:
            yield Counter(counter.name, labels, int(counter.read(status)), help=counter.help)
        if config := self._settings.speculative_config:
            counts = list(status.stats.num_accepted_tokens_per_pos)
            counts += [0] * (config.num_speculative_tokens - len(counts))
            name = "spec_decode_num_accepted_tokens_per_pos"
            yield Vector(name, labels, counts, help="Draft tokens accepted at each position.")

    def _request_metrics(
        self, replica: "ReplicaMetrics", labels: dict[str, str]
    ) -> Iterator[Metric]:
        yield Counter(
            "prompt_tokens", labels, replica.num_prompt_tokens, help="Prompt tokens taken in."
        )
        yield Counter(
            "generation_tokens", labels, replica.num_generation_tokens, help="Tokens generated."
        )
        for reason, count in replica.num_finished_by_reason.items():
            reason_labels = labels | {"finished_reason": reason}
            yield Counter("request_success", reason_labels, count, help="Sequences ended.")
        for name, observations in replica.histograms.items():
            buckets = observations.buckets()
            yield Histogram(
                name, labels, buckets["+Inf"], observations.sum, buckets, help=_HISTOGRAM_HELP[name]
            )

    def _cache_config(self, index: int, info: EngineInfo) -> Gauge:
        labels = {
            "engine": str(index),
            "block_size": str(info.block_size),
            "num_gpu_blocks": str(info.num_blocks),
            "cache_dtype": info.cache_dtype,
            "enable_prefix_caching": str(self._settings.enable_prefix_caching),
        }
        if info.state_pool:
            labels["num_state_blocks"] = str(info.state_pool.num_blocks)
        return Gauge("cache_config_info", labels, 1.0, help="The cache.")


class _Observations:
    """A histogram's running counts."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> dict[str, int]:
        """Returns the cumulative count at each bound, the bound included."""
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return dict(zip(names, accumulate(self._counts), strict=True))


@dataclass(slots=True)
class _TokenTimes:
    """When a running sequence produced its first and its latest token."""

    first: float
    latest: float


class ReplicaMetrics:
    """One replica's token counts, finish reasons and latency histograms."""

    def __init__(self) -> None:
        self.num_prompt_tokens = 0
        self.num_generation_tokens = 0
        self.num_finished_by_reason = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self.histograms = {
            name: _Observations(_LATENCY_BUCKETS if name.endswith("_seconds") else _TOKEN_BUCKETS)
            for name in _HISTOGRAM_HELP
        }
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

    def record_dropped(self, num_unfinished: int) -> None:
        """Counts as aborted all the sequences of an engine that has been reset."""
        self.num_finished_by_reason["abort"] += num_unfinished
        self._token_times.clear()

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
        self.histograms[name].observe(value)
