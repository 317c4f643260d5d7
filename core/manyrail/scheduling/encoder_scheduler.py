"""The scheduler for an encoder, which has no cache and takes each prompt whole."""

import time
from collections import deque

from manyrail.scheduling.interface import EngineScheduler
from manyrail.scheduling.policies import RequestOrder
from manyrail.scheduling.request_queue import RequestQueue
from manyrail.scheduling.sequence import Sequence
from manyrail.sdk.scheduling import Request, RequestUpdate, SchedulerStats, SchedulingPolicy
from manyrail.sdk.step import Chunk, StepPlan, StepResult


class EncoderScheduler(EngineScheduler):
    """Packs prompts into steps, in order. One that exceeds the token budget gets its own step."""

    def __init__(
        self, policy: SchedulingPolicy, max_num_seqs: int, max_num_batched_tokens: int
    ) -> None:
        self._order = RequestOrder(policy)
        self._max_num_seqs = max_num_seqs
        self._max_num_batched_tokens = max_num_batched_tokens
        self._unfinished: dict[int, Sequence] = {}  # by request id
        self._waiting = RequestQueue()
        self._in_flight: deque[dict[Sequence, Chunk]] = deque()

    def add(self, request: Request) -> None:
        sequence = Sequence(request, self._order.sort_key(request), request.prompt_token_ids)
        self._unfinished[request.request_id] = sequence
        self._waiting.push(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self._unfinished.pop(request_id, None):
            sequence.finished = True
            self._waiting.remove(sequence)

    def schedule(self) -> StepPlan | None:
        batch: dict[Sequence, Chunk] = {}
        new_sequences = []
        token_budget = self._max_num_batched_tokens
        while len(batch) < self._max_num_seqs and (sequence := self._waiting.peek()):
            num_tokens = len(sequence.token_ids)
            if batch and num_tokens > token_budget:
                break
            self._waiting.take(sequence)
            self._order.record_start(sequence.sort_key)
            token_budget -= num_tokens
            sequence.row = len(batch)
            sequence.scheduled_time = time.monotonic()
            new_sequences.append(sequence.as_new())
            batch[sequence] = sequence.schedule_chunk(num_tokens, new_blocks=[])
        if not batch:
            return None
        self._in_flight.append(batch)
        return StepPlan(new_sequences, list(batch.values()))

    def update(self, result: StepResult) -> list[RequestUpdate]:
        updates = []
        batch = self._in_flight.popleft()
        for (sequence, chunk), chunk_result in zip(batch.items(), result.chunks, strict=True):
            if update := sequence.update(chunk, chunk_result, time.monotonic()):
                del self._unfinished[update.request_id]
                updates.append(update)
        return updates

    def has_work(self) -> bool:
        return bool(self._unfinished or self._in_flight)

    def reset_prefix_cache(self) -> None:
        pass

    def stats(self) -> SchedulerStats:
        num_running = sum(not each.finished for batch in self._in_flight for each in batch)
        return SchedulerStats(num_running, len(self._unfinished) - num_running)
