"""Arithmetic on the statistics of several schedulers."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from manyrail.sdk.scheduling import SchedulerStats


def sum_stats(all_stats: Sequence[SchedulerStats]) -> SchedulerStats:
    """Sums every field, and a tuple position by position."""
    totals: dict[str, Any] = {}
    for name in SchedulerStats.__struct_fields__:
        values = [getattr(stats, name) for stats in all_stats]
        if isinstance(values[0], tuple):
            totals[name] = tuple(map(sum, zip_longest(*values, fillvalue=0)))
        else:
            totals[name] = sum(values)
    return SchedulerStats(**totals)
