"""Batches the outputs that an engine sends to the frontend."""

import time
from collections.abc import Callable, Iterable

from manyrail.engine.core_messages import EngineCoreOutputs
from manyrail.sdk.scheduling import RequestUpdate, SchedulerStats

FLUSH_INTERVAL_SECONDS = 0.1


class OutputBuffer:
    """Buffers the tokens of non-streaming requests for up to `FLUSH_INTERVAL_SECONDS`.

    Each message wakes the frontend, which then takes a CPU core from the running step. The buffer
    is flushed early for a streamed token, a finished request, or a change in the number of running
    or waiting requests.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._next_flush_time = clock()
        self._pending_updates: list[RequestUpdate] = []
        self._buffered_request_ids: set[int] = set()
        self._sent_queue_sizes = (0, 0)

    def add_buffered_request(self, request_id: int) -> None:
        """Marks a request as not streaming, so that its updates may wait in the buffer."""
        self._buffered_request_ids.add(request_id)

    def remove_requests(self, request_ids: Iterable[int]) -> None:
        self._buffered_request_ids.difference_update(request_ids)

    def update(
        self, updates: list[RequestUpdate], stats: SchedulerStats
    ) -> EngineCoreOutputs | None:
        """Takes a step's updates. Returns the outputs to send, or None if they can all wait."""
        self._pending_updates += updates
        all_buffered = True
        for update in updates:
            if update.finish_reason:
                self._buffered_request_ids.discard(update.request_id)
            all_buffered &= update.request_id in self._buffered_request_ids

        now = self._clock()
        queue_sizes = (stats.num_running, stats.num_waiting)
        if all_buffered and queue_sizes == self._sent_queue_sizes and now < self._next_flush_time:
            return None

        outputs = EngineCoreOutputs(self._pending_updates, stats)
        self._pending_updates = []
        self._sent_queue_sizes = queue_sizes
        self._next_flush_time = now + FLUSH_INTERVAL_SECONDS
        return outputs
