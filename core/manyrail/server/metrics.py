"""`/metrics`: the engine's metrics and the server's own, in Prometheus' format."""

import collections
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric as MetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.metric_records import Counter, Gauge, Histogram, Metric, Vector
from manyrail.frontend.metrics import EngineMetrics, ReplicaStatus

_FAMILY_TYPES = {Gauge: "gauge", Counter: "counter", Vector: "counter", Histogram: "histogram"}


class PrometheusMetrics(Collector):
    """Records the client's updates, and renders the metrics at each scrape."""

    def __init__(self, client: EngineClient, model_name: str, prefix: str) -> None:
        self._client = client
        self._model_name = model_name
        self._prefix = prefix
        self._engine_metrics = EngineMetrics(client.settings, model_name, prefix)
        self.by_replica = self._engine_metrics.by_replica
        self.num_errors_by_status = collections.Counter(dict.fromkeys([400, 429, 500, 503], 0))
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        client.on_update = self._engine_metrics.record

    def render(self) -> bytes:
        """Returns the body of `/metrics`."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[MetricFamily]:
        """Yields a family for each name. The registry calls this at each scrape."""
        statuses = [
            ReplicaStatus(replica.info, replica.stats, replica.is_alive)
            for replica in self._client.replicas
        ]
        families: dict[str, MetricFamily] = {}
        for metric in (*self._engine_metrics.snapshot(statuses), *self._request_errors()):
            if metric.name not in families:
                family_type = _FAMILY_TYPES[type(metric)]
                families[metric.name] = MetricFamily(metric.name, metric.help, family_type)
            for suffix, labels, value in _samples(metric):
                families[metric.name].add_sample(
                    metric.name + suffix, metric.labels | labels, value
                )
        yield from families.values()

    def _request_errors(self) -> Iterator[Counter]:
        name = self._prefix + "request_errors"
        for status, count in self.num_errors_by_status.items():
            # No `engine`: most errors never reach a replica.
            labels = {"model_name": self._model_name, "status": str(status)}
            yield Counter(name, labels, count, help="Requests answered by an error.")


def _samples(metric: Metric) -> Iterator[tuple[str, dict[str, str], float]]:
    """Yields the suffix, the additional labels and the value of each of a metric's lines."""
    match metric:
        case Gauge():
            yield "", {}, metric.value
        case Counter():
            yield "_total", {}, metric.value
        case Vector():
            for position, count in enumerate(metric.values):
                yield "_total", {"position": str(position)}, count
        case Histogram():
            for bound, count in metric.buckets.items():
                yield "_bucket", {"le": floatToGoString(bound)}, count  # type: ignore[no-untyped-call]
            yield "_count", {}, metric.count
            yield "_sum", {}, metric.sum
