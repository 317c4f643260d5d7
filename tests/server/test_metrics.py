"""`/metrics` over several replicas, as Prometheus' own parser reads it."""

from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from manyrail.config.engine import EngineSettings
from manyrail.replicas.pool import ReplicaPool
from manyrail.sdk.scheduling import SchedulerStats
from manyrail.server.metrics import PrometheusMetrics


def test_accepted_tokens_are_counted_by_replica_and_position(llm):
    ngram = {"method": "ngram", "num_speculative_tokens": 2}
    settings = {"model": "m", "data_parallel_size": 2, "speculative_config": ngram}
    replicas = [
        SimpleNamespace(
            info=llm._core.info,
            stats=SchedulerStats(num_accepted_tokens_per_pos=counts),
            is_alive=True,
        )
        for counts in [(5, 3), (4,)]
    ]
    client = SimpleNamespace(settings=EngineSettings.from_values(settings), replicas=replicas)
    text = PrometheusMetrics(client, "m", "vllm:").render().decode()

    families = {family.name: family for family in text_string_to_metric_families(text)}
    samples = families["vllm:spec_decode_num_accepted_tokens_per_pos"].samples
    counts = {(s.labels["engine"], s.labels["position"]): s.value for s in samples}
    assert counts == {("0", "0"): 5, ("0", "1"): 3, ("1", "0"): 4, ("1", "1"): 0}
    assert 'le="1e+06"' in text  # as Prometheus' clients spell it

    pool = SimpleNamespace(_replicas=replicas, alive=lambda: replicas)
    assert ReplicaPool.total_stats(pool).num_accepted_tokens_per_pos == (9, 3)
