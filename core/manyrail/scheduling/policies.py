"""The built-in scheduling policies."""

from manyrail.sdk.scheduling import SchedulingPolicy

POLICIES: dict[str, SchedulingPolicy] = {
    "fcfs": lambda request: 0,
    "priority": lambda request: request.priority,
}
