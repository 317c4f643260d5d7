"""The built-in scheduling policies."""

import math

from manyrail.scheduling.sequence import SortKey
from manyrail.sdk.scheduling import Request, SchedulingPolicy

POLICIES: dict[str, SchedulingPolicy] = {
    "fcfs": lambda request: 0,
    "priority": lambda request: request.priority,
}


def sort_key(policy: SchedulingPolicy, request: Request, arrival: int) -> SortKey:
    priority = float(policy(request))
    if math.isnan(priority):
        raise ValueError("the scheduling policy ranked the request as NaN")
    return SortKey(priority, arrival)
