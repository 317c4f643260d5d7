"""The built-in scheduling policies, and the order that a policy leaves open."""

import itertools
import math

from manyrail.scheduling.sequence import SortKey
from manyrail.sdk.scheduling import Request, SchedulingPolicy

POLICIES: dict[str, SchedulingPolicy] = {
    "fcfs": lambda request: 0,
    "priority": lambda request: request.priority,
}


class RequestOrder:
    """Orders requests by a policy, then by turn, then by arrival.

    A pooling call has one input in each turn from the next on, so that a query does not wait for
    the thousands of documents before it. Every other request gets the next turn.
    """

    def __init__(self, policy: SchedulingPolicy) -> None:
        self._policy = policy
        self._arrivals = itertools.count()
        self._next_turn = 0

    def sort_key(self, request: Request) -> SortKey:
        priority = float(self._policy(request))
        if math.isnan(priority):
            raise ValueError("the scheduling policy ranked the request as NaN")
        return SortKey(priority, self._next_turn + request.input_index, next(self._arrivals))

    def record_start(self, key: SortKey) -> None:
        self._next_turn = max(self._next_turn, key.turn + 1)
