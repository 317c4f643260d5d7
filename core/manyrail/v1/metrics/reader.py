"""What scripts import from `vllm.v1.metrics.reader`."""

from manyrail.frontend.metric_records import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
