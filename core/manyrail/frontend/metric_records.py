"""The value of a metric at one moment, as `LLM.get_metrics` returns it."""

from dataclasses import dataclass, field


@dataclass
class Metric:
    """One time series. Several may have the same name, and differ in their labels."""

    name: str
    labels: dict[str, str]
    help: str = field(default="", kw_only=True, repr=False)


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Vector(Metric):
    """A counter for each position."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """The number of observations up to each bound, of which the last is "+Inf"."""
