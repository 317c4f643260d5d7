"""KV cache offloading, as the scheduler plans it. Blocks hold 4 tokens."""

import pytest

from manyrail_conformance.cases.scheduling.fake_model import POISON
from tests.scheduling.test_scheduler import cached
from tests.support.scheduling import Harness

FIRST, SECOND, THIRD = (list(range(start, start + 13)) for start in (0, 20, 40))


def restored(harness):
    return harness.scheduler.stats().num_restored_tokens


def flush(harness):
    """Takes every block of the device, and leaves nothing of its own in the cache."""
    cached(harness, [7] * 16, salt=None)


@pytest.mark.parametrize(("host_blocks", "found"), [(0, 0), (1, 4), (2, 8), (3, 12), (64, 12)])
def test_an_evicted_prefix_comes_back_as_far_as_the_host_cache_holds_it(host_blocks, found):
    harness = Harness(num_blocks=4, host_blocks=host_blocks)
    cached(harness, FIRST)
    flush(harness)
    before = harness.num_computed
    assert cached(harness, FIRST) == restored(harness) == found
    assert harness.num_computed - before == 13 - found


def test_nothing_moves_while_the_device_has_room():
    harness = Harness(host_blocks=64)
    assert [cached(harness, prompt) for prompt in (FIRST, SECOND, FIRST)] == [0, 0, 12]
    assert (harness.swaps, restored(harness)) == ([], 0)


def test_the_host_cache_drops_the_least_recently_used():
    harness = Harness(num_blocks=4, host_blocks=6)
    for prompt in (FIRST, SECOND, FIRST, THIRD):
        cached(harness, prompt)
        flush(harness)
    assert [cached(harness, prompt) for prompt in (FIRST, THIRD, SECOND)] == [12, 12, 0]


def test_a_block_is_saved_reused_and_restored_within_one_plan():
    harness = Harness(num_blocks=8, host_blocks=64)
    cached(harness, FIRST)
    cached(harness, SECOND)
    harness.add(THIRD)
    again = harness.add(FIRST)
    swaps = harness.step().swaps
    saved = {swap.slot for swap in swaps if swap.to_host}
    assert {swap.slot for swap in swaps if not swap.to_host} & saved
    assert harness.first_updates[again].num_cached_tokens == 12


def test_few_steps_save_blocks():
    harness = Harness(num_blocks=32, host_blocks=64)
    cached(harness, [7] * 128)
    harness.add([1], max_tokens=128)
    plans = [harness.step() for _ in range(128)]
    assert [len(plan.swaps) for plan in plans if plan.swaps] == [16, 16]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("salt", ["", None])
@pytest.mark.parametrize("groups", [{None: 12}, {None: 12, 9: 7}, {9: 7}], ids=str)
def test_a_preempted_request_computes_no_token_twice(groups, salt, depth):
    harness = Harness(groups=groups, host_blocks=256)
    for length in (2, 3, 4, 5):
        harness.add([length] * length, max_tokens=30, salt=salt)
    harness.drain(depth)
    assert harness.scheduler.stats().num_preemptions > 0
    assert restored(harness) > 0
    assert harness.num_computed == 14 + 4 * 29


@pytest.mark.parametrize("salt", ["", None])
def test_a_preempted_request_resumes_on_what_a_small_host_cache_has_left(salt):
    harness = Harness(num_blocks=6, host_blocks=2)
    harness.add([1] * 2, max_tokens=23, salt=None)
    harness.add([2] * 3, max_tokens=16, salt=salt)
    harness.drain()
    assert restored(harness) == 8
    assert harness.num_computed == 24 + 18 + 4  # it had 12 when it was preempted


def test_a_hit_restores_only_the_blocks_inside_the_window():
    harness = Harness(groups={None: 64, 9: 5}, budget=8, host_blocks=64)
    cached(harness, range(41))
    assert cached(harness, range(21)) == 20
    assert [swap.group for swap in harness.swaps if not swap.to_host] == [1, 1]


def test_salts_adapters_and_reset_keep_requests_apart_in_the_host_cache_too():
    harness = Harness(num_blocks=4, host_blocks=64, max_loras=1)
    found = []
    for options in [{}, {"salt": "a"}, {"adapter": "a"}, {"salt": None}] * 2:
        found.append(cached(harness, FIRST, **options))
        flush(harness)
    assert found == [0, 0, 0, 0, 12, 12, 12, 0]
    harness.scheduler.reset_prefix_cache()
    assert cached(harness, FIRST) == 0


def test_a_failure_withdraws_its_blocks_from_the_host_cache():
    harness = Harness(groups={9: 4}, budget=4, host_blocks=64)
    harness.add([*range(40), POISON])
    harness.drain()
    assert harness.swaps
    assert cached(harness, range(13)) == 0
