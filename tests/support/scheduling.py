"""A stand-in for the runner, which tracks what each cache slot holds instead of computing."""

import zlib
from dataclasses import dataclass

from manyrail.scheduling.block_pool import LruBlockPool
from manyrail.scheduling.cache import CacheManager
from manyrail.scheduling.groups import CacheGroup
from manyrail.scheduling.policies import POLICIES
from manyrail.scheduling.scheduler import TokenBudgetScheduler
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import ChunkResult, SamplingSpec, StepResult, TokenScore

POISON = 99
"""A token that makes its slot, and every later one of its sequence, NaN."""


def next_token(token_ids):
    return zlib.crc32(repr(list(token_ids)).encode()) % 4


def expected_output(request):
    """What a request should get whatever the traffic: its tokens and its finish reason."""
    if POISON in request.prompt_token_ids:
        return [], "error"
    output = []
    while len(output) < request.max_tokens:
        output.append(next_token(request.prompt_token_ids + output))
        if output[-1] in request.sampling.stop_token_ids:
            return output, "stop"
    return output, "length"


@dataclass
class _Row:
    request_id: int
    token_ids: list
    tables: list
    sampled: int | None = None


class Harness:
    """A scheduler, and a cache whose slots hold the whole prefix that they were computed from."""

    def __init__(self, num_blocks=64, block_size=4, groups=None, policy="fcfs", seqs=8, budget=64):
        """`groups` gives each cache group's number of blocks, by its window."""
        self.block_size, self.max_num_seqs, self.budget = block_size, seqs, budget
        groups = groups or {None: num_blocks}
        self.windows, self.pools = list(groups), list(map(LruBlockPool, groups.values()))
        cache = CacheManager(
            [CacheGroup(pool, block_size, w) for pool, w in zip(self.pools, groups, strict=True)]
        )
        self.scheduler = TokenBudgetScheduler(cache, POLICIES[policy], seqs, budget)
        self.requests, self.outputs, self.reasons, self.updates = {}, {}, {}, {}
        self.in_flight, self.admitted, self.num_computed = [], [], 0
        self._slots, self._rows = {}, {}

    def add(self, prompt, max_tokens=1, priority=0, salt="", **sampling):
        request_id = len(self.requests)
        request = Request(
            request_id=request_id,
            prompt_token_ids=list(prompt),
            max_tokens=max_tokens,
            sampling=SamplingSpec(seed=request_id, **sampling),  # plans carry no request id
            priority=priority,
            cache_salt=salt,
        )
        self.scheduler.add(request)
        self.requests[request_id], self.outputs[request_id] = request, []
        return request_id

    def abort(self, request_id):
        self.scheduler.abort(request_id)
        self.reasons.setdefault(request_id, "abort")

    def start(self):
        if plan := self.scheduler.schedule():
            assert 0 < sum(chunk.num_tokens for chunk in plan.chunks) <= self.budget
            assert len({chunk.row for chunk in plan.chunks}) == len(plan.chunks)
            busy = {chunk.row for earlier in self.in_flight for chunk in earlier.chunks}
            for admission in plan.admissions:
                assert admission.row in set(range(self.max_num_seqs)) - busy
                self.admitted.append(admission.sampling.seed)
            self.in_flight.append(plan)
        return plan

    def finish(self):
        """A step runs as late as it can, so a block that was reused or shared too early shows."""
        plan = self.in_flight.pop(0)
        for new in plan.admissions:
            self._rows[new.row] = _Row(new.sampling.seed, new.token_ids, [[] for _ in self.pools])
        results = [self._compute(chunk) for chunk in plan.chunks]
        for chunk in plan.chunks:  # after all of the writes, as they may land in any order
            self._check_cache(self._rows[chunk.row], chunk)
        for update in self.scheduler.update(StepResult(results)):
            self._take(update)

    def step(self, depth=1):
        plan = self.start()
        if not plan or len(self.in_flight) >= depth:
            assert self.in_flight, "requests are waiting, but nothing can run"
            self.finish()
        return plan

    def drain(self, depth=1, limit=20_000):
        for _ in range(limit):
            if not self.scheduler.has_work():
                return
            self.step(depth)
        raise AssertionError("some request never finishes")

    def _compute(self, chunk):
        row = self._rows[chunk.row]
        for table, blocks in zip(row.tables, chunk.new_blocks, strict=True):
            table += blocks
            assert len(table) == -(-chunk.end // self.block_size)
        assert chunk.token_ids or not self.requests[row.request_id].sampling.needs_history
        row.token_ids[chunk.start : chunk.end] = chunk.token_ids or [row.sampled]
        self.num_computed += chunk.num_tokens
        for position in range(chunk.start, chunk.end):
            for group in range(len(self.pools)):
                self._slots[self._slot(row, group, position)] = self._content(row, position)
        row.sampled = next_token(row.token_ids[: chunk.end])
        if POISON in row.token_ids[: chunk.end]:
            return ChunkResult(error="NaN")
        scores = [TokenScore(token, 0.0, 1, [], []) for token in chunk.scored_token_ids]
        return ChunkResult([row.sampled] * chunk.samples, prompt_scores=scores)

    def _check_cache(self, row, chunk):
        for group, window in enumerate(self.windows):
            assert all(0 <= block < self.pools[group].num_blocks for block in row.tables[group])
            for position in range(max(0, chunk.start + 1 - (window or chunk.end)), chunk.end):
                content = self._content(row, position)
                assert self._slots.get(self._slot(row, group, position)) == content

    def _slot(self, row, group, position):
        return group, row.tables[group][position // self.block_size], position % self.block_size

    def _content(self, row, position):
        prefix, salt = row.token_ids[: position + 1], self.requests[row.request_id].cache_salt
        is_private = salt is None or POISON in prefix
        return row.request_id if is_private else salt, prefix

    def _take(self, update):
        request = self.requests[update.request_id]
        assert update.request_id not in self.reasons, "an update after the end"
        if update.request_id not in self.updates and update.finish_reason != "error":
            is_scored = request.sampling.num_prompt_logprobs is not None
            scored = [score.token_id for score in update.prompt_scores]
            assert scored == request.prompt_token_ids[1:] * is_scored
        self.updates.setdefault(update.request_id, update)
        self.outputs[update.request_id] += update.token_ids
        if update.finish_reason:
            self.reasons[update.request_id] = update.finish_reason
            got = self.outputs[update.request_id], update.finish_reason
            assert got == expected_output(request)
