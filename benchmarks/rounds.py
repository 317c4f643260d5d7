"""Interleaves the measurements that a benchmark compares."""

import sys
from collections.abc import Callable, Mapping, Sequence
from statistics import median

Measurements = Mapping[str, Callable[[], float]]


def run_interleaved(measurements: Measurements, num_rounds: int) -> dict[str, list[float]]:
    """Runs every measurement once per round, and returns each one's results by name.

    The order rotates between rounds, so that a drift in the machine's speed favours none.
    """
    names = list(measurements)
    results: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(num_rounds):
        first = round_index % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(measurements[name]())
        print(*(f"  {name} {results[name][-1]:.4g}" for name in names), file=sys.stderr)
    return results


def interleaved_medians(measurements: Measurements, num_rounds: int) -> dict[str, float]:
    """The median of each measurement in `run_interleaved`."""
    results = run_interleaved(measurements, num_rounds)
    return {name: median(values) for name, values in results.items()}


def describe_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
