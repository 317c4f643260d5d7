"""A stand-in for the runner, which tracks what each cache slot holds instead of computing."""

import random
import zlib
from dataclasses import dataclass

from manyrail.scheduling.kv_cache.group import empty_group, empty_state_group
from manyrail.scheduling.kv_cache.manager import KVCacheManager
from manyrail.scheduling.kv_cache.states import StateManager
from manyrail.scheduling.policies import POLICIES
from manyrail.scheduling.scheduler import TokenBudgetScheduler
from manyrail.scheduling.spec_decode.controller import Proposer
from manyrail.sdk import NO_STATE
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import Adapter, ChunkResult, SamplingSpec, StepResult, TokenLogprobs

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


class RandomProposer(Proposer):
    """Each of its drafts is right with these odds, and now and then it gives fewer than wanted."""

    min_acceptance_rate = 0.2

    def __init__(self, odds):
        self._odds, self._random = odds, random.Random(0)

    def propose(self, wanted):
        return {sequence: self._drafts(sequence, count) for sequence, count in wanted.items()}

    def free(self, sequence):
        pass

    def reset(self):
        pass

    def _drafts(self, sequence, count):
        drafts = []
        for _ in range(count - (self._random.random() < 0.2)):
            is_wrong = self._random.random() >= self._odds
            drafts.append((next_token(sequence.token_ids + drafts) + is_wrong) % 4)
        return drafts


@dataclass
class _Row:
    request_id: int
    token_ids: list
    tables: list
    adapter_slot: int
    sampled: int | None = None


def _check_state_targets(chunks):
    """What `StateBatch` promises to kernels."""
    sources = [chunk.states.source for chunk in chunks]
    targets = [block for chunk in chunks for block in chunk.states.targets.values()]
    assert len(set(targets)) == len(targets)
    for chunk in chunks:
        for position, block in chunk.states.targets.items():
            is_in_place = position == chunk.end and block == chunk.states.source
            assert sources.count(block) == is_in_place


class Harness:
    """A scheduler, and a cache whose slots hold the whole prefix that they were computed from."""

    def __init__(
        self,
        num_blocks=64,
        block_size=4,
        groups=None,
        policy="fcfs",
        seqs=8,
        budget=64,
        host_blocks=0,
        state_blocks=0,
        **options,
    ):
        """`groups` gives each cache group's number of blocks, by its window.

        The `options` are the scheduler's.
        """
        self.block_size, self.max_num_seqs, self.budget = block_size, seqs, budget
        self.host_blocks, self.options = host_blocks, options
        if groups is None:
            groups = {None: num_blocks}
        self.groups = [
            empty_group(index, count, block_size, window, host_blocks)
            for index, (window, count) in enumerate(groups.items())
        ]
        self.windows = [group.window for group in self.groups]
        self.pools = [group.pool for group in self.groups]
        self.states = None
        if state_blocks:
            group = empty_state_group(len(groups), state_blocks, block_size, host_blocks)
            self.states = StateManager(group)
        cache = KVCacheManager(self.groups, self.states)
        self.scheduler = TokenBudgetScheduler(cache, POLICIES[policy], seqs, budget, **options)
        self.requests, self.outputs, self.reasons, self.updates = {}, {}, {}, {}
        self.in_flight, self.admitted, self.swaps, self.num_computed = [], [], [], 0
        self.copies = []
        self.num_late_masks = 0
        self._random = random.Random(0)
        self._slots, self._host, self._rows = {}, {}, {}
        self._adapter_in_slot, self._adapter_slot_of_row = {-1: None}, {}

    def add(
        self,
        prompt,
        max_tokens=1,
        priority=0,
        salt="",
        adapter=None,
        breakpoints=(),
        images=None,
        **sampling,
    ):
        """`images` are the request's fields for them."""
        request_id = len(self.requests)
        request = Request(
            request_id=request_id,
            prompt_token_ids=list(prompt),
            max_tokens=max_tokens,
            sampling=SamplingSpec(**sampling),
            priority=priority,
            cache_salt=salt,
            adapter=adapter and Adapter("they all have one name", "", adapter),
            cache_breakpoints=breakpoints,
            **images or {},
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
            for new in plan.new_sequences:
                assert new.row in set(range(self.max_num_seqs)) - busy
                self._load_adapter(new, busy)
                self.admitted.append(new.request_id)
            self.in_flight.append(plan)
        return plan

    def finish(self):
        """A step runs as late as it can, so a block that was reused or shared too early shows."""
        plan = self.in_flight.pop(0)
        for swap in plan.swaps:
            self._swap(swap)
        sources = {(copy.group, copy.source) for copy in plan.copies}
        for copy in plan.copies:
            assert (copy.group, copy.target) not in sources
            self._copy(copy)
        for new in plan.new_sequences:
            tables = [[] for _ in self.pools]
            self._rows[new.row] = _Row(new.request_id, new.token_ids, tables, new.adapter_slot)
        if self.states:
            _check_state_targets(plan.chunks)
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

    def _load_adapter(self, new, busy_rows):
        """As early as a runner could, so that a slot that was taken too soon shows."""
        slot = self._adapter_slot_of_row[new.row] = new.adapter_slot
        assert slot in (range(self.options["max_loras"]) if new.adapter else [-1])
        if self._adapter_in_slot.get(slot) != new.adapter:
            assert slot not in {self._adapter_slot_of_row[row] for row in busy_rows}
            assert new.adapter not in self._adapter_in_slot.values()
            self._adapter_in_slot[slot] = new.adapter

    def _swap(self, swap):
        assert 0 <= swap.slot < self.host_blocks
        self.swaps.append(swap)
        for offset in range(self.block_size):
            device, host = (swap.group, swap.block, offset), (swap.group, swap.slot, offset)
            if swap.to_host:
                self._host[host] = self._slots.get(device)
            else:
                self._slots[device] = self._host[host]

    def _copy(self, copy):
        self.copies.append(copy)
        for offset in range(self.block_size):
            content = self._slots.get((copy.group, copy.source, offset))
            self._slots[copy.group, copy.target, offset] = content

    def _compute(self, chunk):
        row = self._rows[chunk.row]
        request = self.requests[row.request_id]
        assert self._adapter_in_slot[row.adapter_slot] == request.adapter
        for table, blocks in zip(row.tables, chunk.new_blocks, strict=True):
            table += blocks
            spare = len(table) - -(-chunk.end // self.block_size)
            assert spare == 0 or (spare > 0 and self.options.get("spec_decode"))
        if not chunk.token_ids:
            assert row.sampled is not None
            assert not request.sampling.needs_history
            assert self.options.get("num_micro_batches", 1) == 1
        row.token_ids[chunk.start : chunk.end] = chunk.token_ids or [row.sampled]
        self.num_computed += chunk.num_tokens
        for position in range(chunk.start, chunk.end):
            for group in range(len(self.pools)):
                self._slots[self._slot(row, group, position)] = self._content(row, position)
        if self.states:
            self._advance_state(row, chunk)
        row.sampled = next_token(row.token_ids[: chunk.end])
        if POISON in row.token_ids[: chunk.end]:
            return ChunkResult(error="NaN")
        scores = [TokenLogprobs(token, 0.0, 1, [], []) for token in chunk.prompt_logprob_token_ids]
        if request.sampling.grammar and chunk.should_sample and self._random.random() < 0.3:
            self.num_late_masks += 1
            return ChunkResult(prompt_logprobs=scores)
        if chunk.num_drafts:
            return self._check_drafts(row, chunk)
        return ChunkResult([row.sampled] * chunk.should_sample, prompt_logprobs=scores)

    def _advance_state(self, row, chunk):
        """A state block holds, in its first slot, the whole prefix that it has seen."""
        group = len(self.pools)
        if chunk.start:
            source = self._slots.get((group, chunk.states.source, 0))
            assert source == self._content(row, chunk.start - 1)
        else:
            assert chunk.states.source == NO_STATE
        for position, block in chunk.states.targets.items():
            assert chunk.start < position <= chunk.end
            assert 0 <= block < self.states.group.pool.num_blocks
            self._slots[group, block, 0] = self._content(row, position - 1)

    def _check_drafts(self, row, chunk):
        assert chunk.should_sample
        row.sampled, drawn = None, []  # the device cannot tell which draw is the last that counts
        for end, draft in enumerate([*chunk.draft_token_ids, None], chunk.end - chunk.num_drafts):
            drawn.append(next_token(row.token_ids[:end]))
            if drawn[-1] != draft:
                break
        return ChunkResult(drawn)

    def _check_cache(self, row, chunk):
        for group, window in enumerate(self.windows):
            assert all(0 <= block < self.pools[group].num_blocks for block in row.tables[group])
            for position in range(max(0, chunk.start + 1 - (window or chunk.end)), chunk.end):
                content = self._content(row, position)
                assert self._slots.get(self._slot(row, group, position)) == content

    def _slot(self, row, group, position):
        return group, row.tables[group][position // self.block_size], position % self.block_size

    def _content(self, row, position):
        prefix, request = row.token_ids[: position + 1], self.requests[row.request_id]
        is_private = request.cache_salt is None or POISON in prefix
        return row.request_id if is_private else request.cache_salt, request.adapter, prefix

    def _take(self, update):
        request = self.requests[update.request_id]
        assert update.request_id not in self.reasons, "an update after the end"
        if update.request_id not in self.updates and update.finish_reason != "error":
            is_scored = request.sampling.num_prompt_logprobs is not None
            scored = [score.token_id for score in update.prompt_logprobs]
            assert scored == request.prompt_token_ids[1:] * is_scored
        self.updates.setdefault(update.request_id, update)
        self.outputs[update.request_id] += update.token_ids
        if update.finish_reason:
            self.reasons[update.request_id] = update.finish_reason
            got = self.outputs[update.request_id], update.finish_reason
            assert got == expected_output(request)
