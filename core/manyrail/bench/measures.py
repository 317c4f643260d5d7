"""From what happened to each request, to a run's figures."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Figures = dict[str, Any]


@dataclass(slots=True)
class Outcome:
    """One request. Times are in seconds, on one clock."""

    due: float
    sent: float
    ended: float = math.nan
    token_times: list[float] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    error: str | None = None

    def latencies(self) -> dict[str, list[float]]:
        """In milliseconds. A reply of one token has no time between tokens."""
        times, later_tokens = self.token_times, self.output_tokens - 1
        seconds = {
            "ttft": [times[0] - self.sent],
            "tpot": [(self.ended - times[0]) / later_tokens] if later_tokens > 0 else [],
            "itl": [later - earlier for earlier, later in itertools.pairwise(times)],
            "e2el": [self.ended - self.sent],
            "send_delay": [max(0.0, self.sent - self.due)],
        }
        return {name: [1000 * value for value in values] for name, values in seconds.items()}


def summarize(
    outcomes: Sequence[Outcome], percentiles: Sequence[float], goals: Mapping[str, float]
) -> Figures:
    """A failed request adds to the duration and to `failed`, and to nothing else."""
    done = [outcome for outcome in outcomes if outcome.error is None]
    duration = max(o.ended for o in outcomes) - min(o.due for o in outcomes)
    latencies = [outcome.latencies() for outcome in done]
    num_good = sum(_meets(goals, request) for request in latencies)
    cached = [o.cached_tokens for o in done if o.cached_tokens is not None]
    return {
        **totals(
            duration,
            [(outcome.input_tokens, outcome.output_tokens) for outcome in done],
            [outcome.error for outcome in outcomes if outcome.error is not None],
        ),
        "total_cached_tokens": sum(cached) if cached else None,
        "request_goodput": num_good / duration if goals else None,
        "max_concurrent_requests": _peak_in_flight(outcomes),
        "latency_ms": {
            name: spread([value for request in latencies for value in request[name]], percentiles)
            for name in ("ttft", "tpot", "itl", "e2el", "send_delay")
        },
    }


def totals(duration: float, lengths: Sequence[tuple[int, int]], errors: Sequence[str]) -> Figures:
    """`lengths` holds the input and output tokens of each request that succeeded."""
    inputs, outputs = sum(pair[0] for pair in lengths), sum(pair[1] for pair in lengths)
    return {
        "completed": len(lengths),
        "failed": len(errors),
        "errors": dict(Counter(errors).most_common()),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(lengths) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }


def spread(values: Iterable[float], percentiles: Sequence[float]) -> dict[str, float] | None:
    if not (ordered := sorted(values)):
        return None
    return {
        "mean": statistics.fmean(ordered),
        "median": _percentile(ordered, 50),
        **{f"p{percent:g}": _percentile(ordered, percent) for percent in percentiles},
        "max": ordered[-1],
    }


def _percentile(ordered: Sequence[float], percent: float) -> float:
    """Interpolated, as numpy's. Importing that would start a thread pool beside the server."""
    position = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def _meets(goals: Mapping[str, float], latencies: Mapping[str, list[float]]) -> bool:
    return all(value <= limit for name, limit in goals.items() for value in latencies[name])


def _peak_in_flight(outcomes: Sequence[Outcome]) -> int:
    changes = sorted([(o.sent, 1) for o in outcomes] + [(o.ended, -1) for o in outcomes])
    return max(itertools.accumulate(change for _, change in changes))
