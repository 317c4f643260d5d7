"""Scheduler and pools under random traffic. The harness checks every slot that a step reads."""

import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from manyrail.scheduling.kv_cache.group import blocks_spanned
from manyrail.sdk.block_pool import LruBlockPool
from manyrail_conformance.cases.scheduling.traffic import SAMPLING, STEMS
from tests.support.scheduling import Harness


class Traffic(RuleBasedStateMachine):
    def __init__(self, depth, kinds, policy, seen, features=()):
        super().__init__()
        self.features = features
        self.depth, self.kinds, self.policy, self.seen = depth, kinds, policy, seen
        self.harness = None

    @initialize(
        block_size=st.sampled_from([2, 4, 1]),
        capacity=st.sampled_from([24, 28, 40]),
        seqs=st.sampled_from([5, 3, 1]),
        budget=st.sampled_from([16, 5, 1]),
        window=st.sampled_from([5, 8, 2, 1]),
        spare=st.sampled_from([3, 0, 1, 12]),
        host_blocks=st.sampled_from([64, 9, 3, 1]),
        max_loras=st.sampled_from([2, 1]),
        crowd=st.sampled_from([4, 0, 0]),
        state_blocks=st.sampled_from([12, 3, 4, 6, 40]),
        odds=st.sampled_from([0.7, 1, 0]),
    )
    def create(self, block_size, capacity, seqs, budget, window, spare, odds, crowd, **sizes):
        choices = {
            "full": (None, capacity // block_size),
            "windowed": (window, blocks_spanned(window, block_size) + spare),
        }
        groups = dict(choices[kind] for kind in self.kinds.split("+") if kind != "none")
        options = sizes | {
            "num_micro_batches": self.depth,
            "draft_odds": odds,
        }
        options = {name: options[name] for name in self.features}
        seqs = min(seqs, budget)
        self.harness = Harness(0, block_size, groups, self.policy, seqs, budget, **options)
        for index, stem in enumerate(STEMS[:crowd]):  # or preemption would be left to luck
            salt, adapter = (None, "b") if index == 2 else ("", "c")
            self.add(stem, [index], 9, 0, salt, {}, 2, ["a", adapter])

    @rule(
        stem=st.sampled_from(STEMS),
        tail=st.lists(st.integers(0, 3), min_size=1, max_size=4),
        max_tokens=st.sampled_from([9, 9, 8, 4, 1, 0]),
        priority=st.integers(-1, 1),
        salt=st.sampled_from(["", "", "other", None]),
        sampling=st.sampled_from(SAMPLING),
        copies=st.sampled_from([3, 2, 1]),
        adapters=st.permutations([None, "a", "a", "b", "c"]),
    )
    def add(self, stem, tail, max_tokens, priority, salt, sampling, copies, adapters):
        adapters = adapters[:copies] if "max_loras" in self.features else [None] * copies
        for index, adapter in enumerate(adapters):
            options = sampling | {"sample_index": index}
            self.harness.add(stem + tail, max_tokens, priority, salt, adapter, **options)

    @precondition(lambda self: self.harness.requests)
    @rule(back=st.integers(0, 5))
    def abort(self, back):
        self.harness.abort(max(0, len(self.harness.requests) - 1 - back))

    @precondition(lambda self: len(self.harness.in_flight) < self.depth)
    @rule()
    def start_a_step(self):
        self.harness.start()

    @precondition(lambda self: self.harness.in_flight)
    @rule()
    def finish_a_step(self):
        self.harness.finish()

    @precondition(lambda self: len(self.harness.in_flight) < self.depth)
    @rule(count=st.sampled_from([12, 5, 2]))
    def run(self, count):
        for _ in range(count):
            if self.harness.scheduler.has_work():
                self.harness.step(self.depth)
                self.blocks_are_accounted_for()

    @rule()
    def reset_prefix_cache(self):
        self.harness.scheduler.reset_prefix_cache()

    @invariant()
    def blocks_are_accounted_for(self):
        scheduler = self.harness.scheduler
        holders = [*scheduler._running, *scheduler._draining]
        for group, pool in enumerate(self.harness.pools):
            tables = [self.visible_blocks(holder, group) for holder in holders]
            held = Counter(block for table in tables for block in table.values())
            assert held == {block: count for block, count in enumerate(pool._ref_counts) if count}
            assert pool.num_free == pool.num_blocks - len(held)
            for holder, table in zip(holders, tables, strict=True):
                writable = [
                    table[index] for index in table if index >= holder.num_blocks_in_prefix_cache
                ]
                assert all(held[block] == 1 for block in writable)
                self.seen["outgrew the pool"] += len(holder.block_tables[group]) > pool.num_blocks
        if states := self.harness.states:
            self.states_are_accounted_for(states, holders)
        stats = scheduler.stats()
        unfinished = len(self.harness.requests) - len(self.harness.reasons)
        assert stats.num_running + stats.num_waiting == unfinished

    def states_are_accounted_for(self, states, holders):
        assert states._states_of.keys() == set(holders)
        held = Counter()
        for own in states._states_of.values():
            held.update({*own.working_blocks, *own.block_at.values()})
        pool = states.group.pool
        assert held == {block: count for block, count in enumerate(pool._ref_counts) if count}
        for own in states._states_of.values():
            assert not set(own.working_blocks) & pool._hash_of_block.keys()

    def visible_blocks(self, holder, group):
        """By index, the blocks that a step in flight or a later one can see: all it may hold."""
        harness, window = self.harness, self.harness.groups[group].window
        starts = [c.start for plan in harness.in_flight for c in plan.chunks if c.row == holder.row]
        query = min([*starts, holder.num_computed_tokens])
        if holder.finished:  # it only drains, and gives everything back at once
            query = holder.num_committed_tokens
        return {
            index: block
            for index, block in enumerate(holder.block_tables[group])
            if window is None or query - ((index + 1) * harness.config.block_size - 1) < window
        }

    def teardown(self):
        if (harness := self.harness) is None:
            return
        while harness.in_flight:
            harness.finish()
        harness.drain(self.depth, limit=5000)
        assert harness.reasons.keys() == harness.requests.keys()
        assert all(pool.num_free == pool.num_blocks for pool in harness.pools)
        stats = harness.scheduler.stats()
        assert len(harness.scheduler._free_rows) == harness.config.max_num_seqs
        assert not harness.scheduler._waiting._claims
        self.seen.update(harness.reasons.values())
        self.seen.update(preempted=stats.num_preemptions, cached=stats.num_cached_tokens)
        assert not any(harness.scheduler._lora_slots._ref_counts)
        assert not harness.scheduler._kv_cache.take_swaps()
        for host_cache in (group.host_cache for group in harness.groups if group.host_cache):
            assert host_cache._slots.num_free == harness.config.host_blocks
        if harness.states:
            assert harness.scheduler.stats().cache_usage == 0
            assert not harness.states.policy._num_waiting_for
        self.seen.update(
            late_masks=harness.worker.num_late_masks,
            forked=len(harness.copies),
            restored=stats.num_restored_tokens,
            accepted=stats.num_accepted_tokens,
            rejected=stats.num_draft_tokens - stats.num_accepted_tokens,
        )


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
@pytest.mark.parametrize("kinds", ["full", "full+windowed", "windowed"])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_no_block_leaks_or_is_wrongly_shared_and_every_request_ends(
    depth, kinds, policy, monkeypatch
):
    seen = Counter()
    take = LruBlockPool._allocate_one

    def counting_take(pool):
        seen["evicted"] += not pool._empty and len(pool._ref_counts) == pool.num_blocks
        return take(pool)

    monkeypatch.setattr(LruBlockPool, "_allocate_one", counting_take)
    run_state_machine_as_test(
        lambda: Traffic(depth, kinds, policy, seen),
        settings=settings(max_examples=40, stateful_step_count=40),
    )
    events = ("stop", "length", "abort", "error", "preempted", "cached", "evicted")
    assert [event for event in events if not seen[event]] == []
    assert seen["forked"] or kinds == "windowed"  # whose pool seldom holds two samples at once
    assert bool(seen["outgrew the pool"]) == ("windowed" in kinds)


FEATURES = {
    "host_blocks": ["restored"],
    "draft_odds": ["accepted", "rejected"],
    "max_loras": [],
    "num_micro_batches": [],
    "state_blocks": ["late_masks"],
}
"""The harness's options, and what must then be seen to happen."""


@pytest.mark.parametrize(
    ("features", "depth", "kinds", "policy"),
    [
        (["host_blocks"], 1, "full", "priority"),
        (["host_blocks"], 2, "full+windowed", "fcfs"),
        (["host_blocks"], 3, "windowed", "priority"),
        (["draft_odds"], 1, "full+windowed", "fcfs"),
        (["draft_odds"], 3, "full", "priority"),
        (["max_loras"], 2, "full", "priority"),
        (["num_micro_batches"], 3, "full+windowed", "fcfs"),
        (["host_blocks", "draft_odds", "max_loras"], 2, "full+windowed", "priority"),
        (["host_blocks", "draft_odds", "max_loras", "num_micro_batches"], 2, "full", "fcfs"),
        (["state_blocks"], 1, "full", "fcfs"),
        (["state_blocks", "draft_odds"], 3, "full+windowed", "priority"),
        (["state_blocks", "host_blocks"], 2, "full", "priority"),
        (list(FEATURES), 2, "full", "fcfs"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else None,
)
def test_the_same_holds_with_offloading_drafts_loras_micro_batches_and_states(
    features, depth, kinds, policy
):
    seen = Counter()
    run_state_machine_as_test(
        lambda: Traffic(depth, kinds, policy, seen, features),
        settings=settings(max_examples=30, stateful_step_count=40),
    )
    events = ["preempted", "cached", *(event for name in features for event in FEATURES[name])]
    assert [event for event in events if not seen[event]] == []


@pytest.mark.parametrize("depth", [1, 3])
def test_the_same_holds_with_states_alone(depth):
    seen = Counter()
    features = ["state_blocks", "host_blocks", "draft_odds"]
    run_state_machine_as_test(
        lambda: Traffic(depth, "none", "priority", seen, features),
        settings=settings(max_examples=30, stateful_step_count=40),
    )
    assert [event for event in ("cached", "restored", "rejected") if not seen[event]] == []


@pytest.mark.parametrize("depth", [1, 3])
def test_an_adapter_gets_a_slot_though_requests_for_another_keep_arriving(depth):
    harness = Harness(max_loras=1)
    for step in range(40):
        harness.add([2, step, 3], max_tokens=6, adapter="busy")
        if step == 5:
            other = harness.add([2, 0, 3], max_tokens=6, adapter="other")
        harness.step(depth)
    assert harness.reasons[other] == "length"


def test_batches_share_the_sequences_evenly_and_are_all_in_flight():
    harness = Harness(num_micro_batches=3)
    for first in range(6):
        harness.add([first], max_tokens=5)
    assert [len(harness.step(3).chunks) for _ in range(12)] == [2] * 12


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("groups", [{None: 12}, {None: 12, 9: 4}, {9: 3}], ids=str)
def test_an_early_request_ends_though_others_keep_arriving(depth, groups):
    harness = Harness(groups=groups, budget=8)
    for _ in range(4):
        harness.add([1] * 5, max_tokens=20)
    long = harness.add(range(40), max_tokens=9)  # needs the whole cache
    for step in range(300):
        harness.add([2, step % 50, 3], max_tokens=6)
        harness.step(depth)
    assert harness.reasons[long] == "length"


def test_under_4_percent_of_the_held_cache_is_empty(record_property):
    lengths, harness = random.Random(0), Harness(2048, 16, seqs=32, budget=512)
    harness.worker._check_slots = lambda row, chunk: (
        None
    )  # quadratic, and not what is measured here
    for _ in range(64):
        harness.add([0] * lengths.randint(100, 700), lengths.randint(20, 300), salt=None)
    held = used = 0
    while harness.scheduler.has_work():
        harness.start()
        held += (2048 - harness.pools[0].num_free) * 16
        used += sum(sequence.num_computed_tokens for sequence in harness.scheduler._running)
        harness.finish()
    record_property("waste", 1 - used / held)
    assert 0 < 1 - used / held < 0.04
