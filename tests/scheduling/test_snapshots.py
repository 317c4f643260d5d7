"""The prefix cache of a recurrent model. The harness checks every state that a step reads."""

import random

import pytest

from tests.support.scheduling import Harness

BLOCK = 16
GROUPS = pytest.mark.parametrize("groups", [{None: 1024}, {}], ids=["hybrid", "states_alone"])
THINK = [50, 51]
"""Ends a generation prompt, and is dropped from the history along with the reasoning."""


def recurrent(groups=None, state_blocks=64, **options):
    harness = Harness(
        1024, BLOCK, groups, seqs=32, budget=128, state_blocks=state_blocks, **options
    )
    harness.worker._check_slots = lambda row, chunk: None  # quadratic, and tested elsewhere
    return harness


def text(length, seed):
    return random.Random(seed).choices(range(4, 40), k=length)


def run(harness, prompt, max_tokens=1, depth=1, **options):
    """Returns the request's cached tokens and its output."""
    request_id = harness.add(prompt, max_tokens, **options)
    harness.drain(depth)
    return harness.first_updates[request_id].num_cached_tokens, harness.outputs[request_id]


@GROUPS
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_turn_recomputes_at_most_one_block_of_the_last(groups, depth, drops_reasoning):
    harness = recurrent(groups, state_blocks=8)
    history = text(40, seed=0)
    num_shared = 0
    for turn in range(1, 2 * BLOCK):  # so that the turns end everywhere in a block
        prompt = history + text(turn, seed=turn) + THINK
        num_cached, output = run(harness, prompt, max_tokens=20 + 3 * turn, depth=depth)
        assert num_shared - num_cached <= BLOCK
        if drops_reasoning:
            num_shared = len(prompt) - len(THINK)
            history = prompt[:num_shared] + output[-5:]
        else:
            history = prompt + output[:-2]  # as a template that trims the reply would
            num_shared = len(history)


@pytest.mark.parametrize("window", [2 * BLOCK, 2 * BLOCK + 1, 2 * BLOCK + 2])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_long_prompt_does_not_flush_a_conversations_last_window(window, depth):
    harness = recurrent({None: 1024, window: 64})
    history = text(20 * BLOCK + 10, seed=0)
    run(harness, history, max_tokens=5 * BLOCK, depth=depth)
    run(harness, text(200 * BLOCK, seed=1), depth=depth)
    assert run(harness, history + text(9, seed=2))[0] == 20 * BLOCK


def test_a_shared_prefix_gets_a_snapshot_after_its_window_was_evicted():
    harness = recurrent({None: 1024, 2 * BLOCK: 64})
    prompts = [text(20 * BLOCK, seed=0) + text(100 * BLOCK, seed) for seed in (1, 2, 3)]
    assert [run(harness, prompt)[0] for prompt in prompts] == [0, 0, 20 * BLOCK]


def test_a_turn_resumes_after_a_reply_that_was_speculated():
    harness = recurrent(draft_odds=0.7)
    prompt = text(40, seed=0)
    _, output = run(harness, prompt, max_tokens=100)
    assert harness.scheduler.stats().num_accepted_tokens
    assert run(harness, prompt + output + text(9, seed=1))[0] == 128


@GROUPS
@pytest.mark.parametrize("depth", [1, 2])
def test_requests_that_arrive_together_compute_their_common_prefix_once(groups, depth):
    harness = recurrent(groups)
    for index in range(32):
        harness.add(text(20 * BLOCK, seed=0) + text(5 * BLOCK, seed=1 + index))
    harness.drain(depth)
    assert harness.num_computed == (20 + 32 * 5) * BLOCK


@GROUPS
def test_a_request_that_arrives_during_a_prefill_waits_for_the_common_prefix(groups):
    harness = recurrent(groups)
    harness.add(text(20 * BLOCK, seed=0) + text(5 * BLOCK, seed=1))
    harness.step()
    harness.add(text(20 * BLOCK, seed=0) + text(5 * BLOCK, seed=2))
    harness.drain()
    assert harness.num_computed == (20 + 2 * 5) * BLOCK


@GROUPS
def test_requests_that_arrive_one_by_one_resume_at_a_breakpoint(groups):
    harness = recurrent(groups, state_blocks=6)
    system = text(20 * BLOCK + 3, seed=0)
    prompts = [system + text(5 * BLOCK, seed=1 + index) for index in range(32)]
    cached = [run(harness, prompt, breakpoints=(len(system),))[0] for prompt in prompts]
    assert cached == [0] + [20 * BLOCK] * 31


def test_a_common_prefix_that_nothing_announced_is_found_by_its_keys_and_values():
    harness = recurrent()
    prompts = [text(20 * BLOCK, seed=0) + text(5 * BLOCK, seed=1 + index) for index in range(4)]
    cached = [run(harness, prompt)[0] // BLOCK for prompt in prompts]
    assert cached == [0, 24 - 8, 20, 20]


@GROUPS
def test_a_long_reply_evicts_neither_its_own_prompt_nor_another(groups):
    harness = recurrent(groups, state_blocks=8)
    prompts = [text(2 * BLOCK + 1, seed) for seed in range(2)]
    run(harness, prompts[0])
    run(harness, prompts[1], max_tokens=40 * BLOCK)
    assert [run(harness, prompt)[0] for prompt in prompts] == [2 * BLOCK] * 2


@GROUPS
@pytest.mark.parametrize(("host_blocks", "num_cached"), [(0, 0), (64, 2 * BLOCK)])
def test_snapshots_are_evicted_or_offloaded(groups, host_blocks, num_cached):
    harness = recurrent(groups, state_blocks=4, host_blocks=host_blocks)
    for seed in range(5):
        run(harness, text(2 * BLOCK + 1, seed))
    assert run(harness, text(2 * BLOCK + 1, seed=0))[0] == num_cached


def test_as_many_sequences_run_as_there_are_states_and_none_is_preempted():
    harness = recurrent(state_blocks=4)
    for seed in range(9):
        harness.add(text(5, seed), max_tokens=4 * BLOCK)
    assert len(harness.step().chunks) == 4
    harness.drain()
    assert harness.scheduler.stats().num_preemptions == 0


@GROUPS
def test_a_common_prefix_gets_the_only_room_for_a_snapshot(groups):
    harness = recurrent(groups, state_blocks=3)
    harness.add(text(5, seed=99), max_tokens=BLOCK - 6)
    for index in range(8):
        harness.add(text(3 * BLOCK, seed=0) + text(3 * BLOCK, seed=1 + index))
    harness.drain()
    assert harness.scheduler.stats().num_cached_tokens == 7 * 3 * BLOCK


@GROUPS
def test_a_queue_that_could_fill_every_block_still_shares_its_prefixes(groups):
    harness = recurrent(groups, state_blocks=24)
    for index in range(24):
        harness.add(text(2, seed=100 + index), max_tokens=10 + 3 * index)
    for index in range(60):
        harness.add(text(4 * BLOCK, seed=index % 2) + text(BLOCK, seed=2 + index), 70 + index)
    harness.drain()
    assert harness.scheduler.stats().num_cached_tokens == 58 * 4 * BLOCK


@GROUPS
def test_a_waiting_turn_keeps_its_snapshot_while_those_ahead_run(groups):
    harness = recurrent(groups, state_blocks=6)
    prompt = text(2 * BLOCK + 12, seed=0)
    run(harness, prompt)
    for seed in range(1, 12):
        harness.add(text(2 * BLOCK + 12, seed), max_tokens=1)
        harness.step()
        if seed == 1:
            turn = harness.add(prompt + text(5, seed=99))
            harness.scheduler.pause(turn)
    harness.scheduler.resume(turn)
    harness.drain()
    assert harness.first_updates[turn].num_cached_tokens == 2 * BLOCK


@GROUPS
def test_the_query_before_a_long_tool_loop_keeps_its_snapshot(groups):
    harness = recurrent(groups, state_blocks=10)
    query = text(5 * BLOCK + 10, seed=0)
    prompt = query + THINK
    for step in range(12):
        _, output = run(harness, prompt, max_tokens=30, breakpoints=(len(query),))
        prompt = prompt + output + text(2 * BLOCK, seed=1 + step) + THINK
    assert run(harness, query + text(4 * BLOCK, seed=99))[0] == 5 * BLOCK


@GROUPS
def test_spares_are_evicted_before_the_ends_of_older_prompts(groups):
    harness = recurrent(groups, state_blocks=16)
    prompts = [text(10 * BLOCK + 12, seed) for seed in range(8)]
    for prompt in prompts:
        run(harness, prompt)
    assert [run(harness, prompt)[0] for prompt in prompts] == [10 * BLOCK] * 8


def test_a_snapshot_from_the_host_restores_its_whole_prefix():
    harness = recurrent({}, state_blocks=3, host_blocks=64)
    for seed in [0, 1, 2, 3, 0]:
        run(harness, text(4 * BLOCK + 1, seed))
    assert harness.scheduler.stats().num_restored_tokens == 4 * BLOCK


@GROUPS
def test_a_busy_conversation_gives_up_its_old_turns_before_an_idle_one_its_last(groups):
    harness = recurrent(groups, state_blocks=10)
    idle = text(BLOCK + 12, seed=0)
    run(harness, idle)
    for num_blocks in range(1, 30):
        run(harness, text(num_blocks * BLOCK + 12, seed=1))
    assert run(harness, idle)[0] == BLOCK
