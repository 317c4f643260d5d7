"""Cache groups with a sliding window. Blocks hold 4 tokens, so a window of 9 can touch 3."""

import pytest

from manyrail_conformance.cases.scheduling.fake_model import POISON
from tests.scheduling.test_scheduler import cached, sizes
from tests.support.scheduling import Harness


def held(harness):
    return [pool.num_blocks - pool.num_free for pool in harness.pools]


def test_a_block_goes_back_when_the_last_step_that_sees_it_has_finished():
    harness = Harness(groups={None: 64, 9: 64}, budget=20)
    harness.add(range(41))
    harness.start()
    harness.start()
    assert held(harness) == [10, 10]
    harness.finish()
    assert held(harness) == [10, 7]  # the step in flight starts at 20, and sees from 12 on
    harness.finish()
    assert held(harness) == [10, 2]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_pool_of_one_window_serves_any_length_without_preemption(depth):
    harness = Harness(groups={9: 3})
    request_id = harness.add(range(90), max_tokens=50)
    harness.drain(depth)
    assert len(harness.outputs[request_id]) == 50
    assert (harness.num_computed, harness.scheduler.stats().num_preemptions) == (139, 0)


@pytest.mark.parametrize(("groups", "capacity"), [({9: 2}, 8), ({None: 5, 9: 3}, 20)])
def test_what_could_never_fit_is_refused(groups, capacity):
    harness = Harness(groups=groups)
    with pytest.raises(ValueError, match="never fit"):
        harness.add(range(capacity + 1))
    assert cached(harness, range(capacity)) == 0


def test_a_long_prompt_is_admitted_beside_another_when_a_window_and_a_chunk_fit():
    harness = Harness(groups={9: 8}, budget=8)
    harness.add([1] * 6, max_tokens=30)
    harness.add(range(80))
    assert [sizes(harness.step()) for _ in range(11)] == [[6, 2]] + [[1, 7]] * 10
    assert harness.scheduler.stats().num_preemptions == 0


def test_a_hit_needs_only_the_blocks_inside_the_window():
    harness = Harness(groups={None: 64, 9: 5}, budget=8)
    assert cached(harness, range(41)) == 0
    assert cached(harness, range(42)) == 40
    assert cached(harness, [*range(33), 0]) == 32  # given back, but not yet evicted
    assert cached(harness, range(13)) == 0  # only the full group still has these


def test_a_failure_withdraws_the_blocks_that_had_left_the_window_too():
    harness = Harness(groups={9: 64}, budget=4)
    harness.add([*range(40), POISON])
    harness.drain()
    assert cached(harness, range(13)) == 0
