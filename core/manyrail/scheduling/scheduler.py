"""The default scheduler: one token budget a step, spent in order of rank."""

import bisect
import itertools
import time
from collections import deque

from manyrail.scheduling.cache import CacheManager
from manyrail.scheduling.sequence import Sequence
from manyrail.scheduling.waiting import WaitingRoom
from manyrail.sdk.scheduling import (
    Request,
    RequestUpdate,
    Scheduler,
    SchedulerStats,
    SchedulingPolicy,
)
from manyrail.sdk.step import Admission, Chunk, StepPlan, StepResult

_Work = list[tuple[Sequence, Chunk]]


class TokenBudgetScheduler(Scheduler):
    """Running sequences go first; waiting ones are admitted with what is left of the budget.

    When blocks run out, the lowest-ranked sequence gives its own up, to be recomputed later. The
    highest-ranked can therefore always advance. A sequence that stops running *drains*: it keeps
    its row and its blocks until no step in flight uses them.
    """

    def __init__(
        self,
        cache: CacheManager,
        policy: SchedulingPolicy,
        max_num_seqs: int,
        max_num_batched_tokens: int,
    ) -> None:
        self._cache = cache
        self._policy = policy
        self._budget = max_num_batched_tokens
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._arrivals = itertools.count()
        self._unfinished: dict[int, Sequence] = {}
        self._waiting = WaitingRoom()
        self._running: list[Sequence] = []  # by rank
        self._draining: set[Sequence] = set()
        self._in_flight: deque[_Work] = deque()
        self._num_queried_tokens = self._num_cached_tokens = self._num_preemptions = 0

    def add(self, request: Request) -> None:
        # The last sampled token is never computed, so it needs no slot.
        if len(request.prompt_token_ids) + max(request.max_tokens - 1, 0) > self._cache.capacity:
            raise ValueError(f"request {request.request_id} could never fit the cache")
        rank = (self._policy(request), next(self._arrivals))
        sequence = Sequence(request, rank, list(request.prompt_token_ids))
        self._unfinished[request.request_id] = sequence
        self._waiting.push(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self._unfinished.pop(request_id, None):
            sequence.finished = True
            if sequence.row < 0:
                self._waiting.discard(sequence)
            else:
                self._stop_running(sequence)

    def schedule(self) -> StepPlan | None:
        work: _Work = []
        budget = self._continue_running(work)
        admissions = self._admit_waiting(work, budget)
        if not work:
            return None
        self._in_flight.append(work)
        return StepPlan(admissions, [chunk for _, chunk in work])

    def update(self, result: StepResult) -> list[RequestUpdate]:
        updates = []
        for (sequence, chunk), outcome in zip(
            self._in_flight.popleft(), result.chunks, strict=True
        ):
            if outcome.failed:
                self._cache.forget(sequence)
            elif not sequence.finished:
                self._waiting.unclaim(sequence, self._cache.settle(sequence, chunk.end))
            if update := sequence.settle(chunk, outcome):
                updates.append(update)
            if sequence.finished or sequence in self._draining:
                self._stop_running(sequence)
            if sequence.finished:
                self._unfinished.pop(sequence.request.request_id, None)
        return updates

    def has_work(self) -> bool:
        return bool(self._unfinished or self._in_flight)

    def reset_prefix_cache(self) -> None:
        self._cache.forget_all()

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            num_running=len(self._running),
            num_waiting=len(self._unfinished) - len(self._running),
            cache_usage=self._cache.usage,
            num_queried_tokens=self._num_queried_tokens,
            num_cached_tokens=self._num_cached_tokens,
            num_preemptions=self._num_preemptions,
        )

    def _continue_running(self, work: _Work) -> int:
        """Returns the budget that is left for newcomers: none, if blocks ran short."""
        budget, preemptions_before = self._budget, self._num_preemptions
        for sequence in self._running:  # preemption only ever shortens the part yet to be visited
            if wanted := min(sequence.num_ready_tokens, budget):
                if not (num_tokens := self._make_room(sequence, wanted)):
                    return 0
                new_blocks = self._cache.extend(sequence, num_tokens)
                work.append((sequence, sequence.advance(num_tokens, new_blocks)))
                budget -= num_tokens
        return budget if self._num_preemptions == preemptions_before else 0

    def _make_room(self, sequence: Sequence, wanted: int) -> int:
        """Returns how many of those tokens can run. Others are preempted only if none can."""
        while not (num_tokens := self._cache.room_for(sequence, wanted)):
            if self._draining or self._cache.expects_blocks(self._running):
                return 0  # blocks are on their way back already
            victim = self._running[-1]
            self._num_preemptions += 1
            self._stop_running(victim)
            if victim is sequence:
                return 0
        return num_tokens

    def _admit_waiting(self, work: _Work, budget: int) -> list[Admission]:
        admissions = []
        # Each parked sequence has a row kept for it, so that later arrivals cannot crowd it out.
        while budget and len(self._free_rows) > self._waiting.num_parked:
            if (sequence := self._waiting.first()) is None:
                break
            hashes = self._cache.reusable_hashes(sequence)
            num_cached = self._cache.count_cached(hashes)
            if self._waiting.park_first(hashes[num_cached:]):
                continue
            if not self._cache.attach(sequence, hashes[:num_cached], self._budget):
                break
            admissions.append(self._start_running(sequence))
            num_tokens = self._cache.room_for(sequence, min(sequence.num_ready_tokens, budget))
            self._cache.extend(sequence, num_tokens)
            tables = [list(table) for table in sequence.block_tables]
            work.append((sequence, sequence.advance(num_tokens, tables)))
            budget -= num_tokens
        return admissions

    def _start_running(self, sequence: Sequence) -> Admission:
        request = sequence.request
        self._waiting.pop()
        self._waiting.claim(sequence, self._cache.unpublished_hashes(sequence))
        bisect.insort(self._running, sequence)
        sequence.row = self._free_rows.pop()
        sequence.prompt_scores = []
        if sequence.scheduled_time is None:
            sequence.scheduled_time = time.monotonic()
            sequence.num_cached_tokens = sequence.num_computed_tokens
            if request.cache_salt is not None:
                self._num_queried_tokens += len(sequence.token_ids)
                self._num_cached_tokens += sequence.num_cached_tokens
        num_prompt_tokens = len(request.prompt_token_ids)
        return Admission(
            sequence.row, list(sequence.token_ids), num_prompt_tokens, request.sampling
        )

    def _stop_running(self, sequence: Sequence) -> None:
        """Drains a sequence. Once no step uses it, frees it, and requeues it if unfinished."""
        if sequence not in self._draining:
            del self._running[bisect.bisect_left(self._running, sequence)]
            self._draining.add(sequence)
        if sequence.num_steps_in_flight:
            return
        self._draining.remove(sequence)
        self._waiting.unclaim(sequence, sequence.block_hashes[sequence.num_published_blocks :])
        self._cache.release(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = -1
        if not sequence.finished:
            self._waiting.push(sequence)
