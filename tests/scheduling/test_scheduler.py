import pytest

from manyrail_conformance.cases.scheduling.fake_model import POISON
from tests.support.scheduling import Harness


def sizes(plan):
    return [chunk.num_tokens for chunk in plan.chunks]


def cached(harness, prompt, **options):
    request_id = harness.add(prompt, **options)
    harness.drain()
    return harness.first_updates[request_id].num_cached_tokens


def test_running_sequences_go_first_and_a_prompt_takes_what_is_left():
    harness = Harness(budget=8)
    harness.add([1, 2], max_tokens=10)
    harness.step()
    harness.add(range(10, 27))
    assert [sizes(harness.step()) for _ in range(4)] == [[1, 7], [1, 7], [1, 3], [1]]


def test_a_newcomer_takes_the_row_of_one_that_ends():
    harness = Harness(seqs=2)
    for max_tokens in (1, 5, 5):
        harness.add([1, 2, 3], max_tokens)
    assert [sizes(harness.step()) for _ in range(2)] == [[3, 3], [1, 3]]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [3, 1, 2, 0])])
def test_order_of_admission(policy, order):
    harness = Harness(policy=policy, seqs=1)
    for priority in (5, 0, 0, -2):
        harness.add([1], priority=priority)
    harness.drain()
    assert harness.admitted == order


@pytest.mark.parametrize(("policy", "victim"), [("fcfs", 1), ("priority", 0)])
def test_the_lowest_ranked_is_preempted(policy, victim):
    harness = Harness(num_blocks=4, policy=policy)
    harness.add([1] * 4, max_tokens=12, priority=1)
    harness.step()
    harness.add([2] * 4, max_tokens=12, priority=0)
    harness.drain()
    assert harness.admitted == [0, 1, victim]
    assert harness.scheduler.stats().num_preemptions == 1


def test_a_request_that_fills_the_cache_runs_and_a_longer_one_is_refused():
    harness = Harness(num_blocks=3)
    with pytest.raises(ValueError, match="never fit"):
        harness.add([1] * 8, max_tokens=6)
    request_id = harness.add([1] * 8, max_tokens=5)
    harness.drain(steps_in_flight=3)
    assert len(harness.outputs[request_id]) == 5


def test_abort_frees_a_request_wherever_it_is():
    harness = Harness(seqs=2, budget=8)
    running, waiting_for_prefix, queued = (harness.add([1] * 20, max_tokens=5) for _ in range(3))
    harness.start()
    for request_id in (queued, waiting_for_prefix, running, running):
        harness.abort(request_id)
    assert harness.scheduler.stats().cache_usage > 0  # the step in flight still writes there
    harness.finish()
    assert not harness.scheduler.has_work()
    assert harness.scheduler.stats().cache_usage == 0
    assert not harness.first_updates


def test_a_step_in_flight_feeds_the_next_unless_the_host_needs_the_token():
    harness = Harness()
    harness.add([1], max_tokens=3, presence_penalty=1.0)
    harness.add([2], max_tokens=3, bad_token_sequences=[[8, 9]])
    plans = [harness.start() for _ in range(4)]
    assert [[chunk.token_ids for chunk in plan.chunks] for plan in plans[:3]] == [
        [[1], [2]],
        [[]],
        [[]],
    ]
    assert plans[3] is None  # nothing is computed past max_tokens


def test_only_whole_blocks_before_the_last_token_are_reused():
    harness = Harness()
    assert cached(harness, range(13)) == 0
    assert cached(harness, range(13)) == 12
    assert cached(harness, range(12)) == 8
    assert cached(harness, [*range(6), 50, 51, 52]) == 4
    assert cached(harness, range(4, 13)) == 0  # the same tokens, at another place
    stats = harness.scheduler.stats()
    assert (stats.num_queried_tokens, stats.num_cached_tokens) == (56, 24)


def test_generated_tokens_are_cached_for_the_next_turn():
    harness = Harness()
    first = harness.add([5, 6], max_tokens=11)
    harness.drain(steps_in_flight=2)
    assert cached(harness, [5, 6, *harness.outputs[first], 7]) == 12


def test_salts_and_reset_keep_requests_apart():
    harness = Harness()
    found = [cached(harness, range(9), salt=salt) for salt in ("", "a", "a", "b", None, None)]
    assert found == [0, 0, 8, 0, 0, 0]
    harness.scheduler.reset_prefix_cache()
    assert cached(harness, range(9), salt="a") == 0


def test_eviction_takes_the_least_recently_used_prompt_and_its_tail_first():
    harness = Harness(num_blocks=6)
    old, new = list(range(9)), list(range(20, 29))
    for prompt in (new, old, new, range(40, 49)):
        cached(harness, prompt)
    assert (cached(harness, new), cached(harness, old)) == (8, 4)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("budget", [7, 512])
@pytest.mark.parametrize("groups", [{None: 64}, {None: 64, 6: 12}, {6: 12}], ids=str)
def test_a_new_prefix_that_arrives_many_times_is_computed_once(depth, budget, groups):
    harness = Harness(seqs=6, budget=budget, groups=groups)
    for index in range(6):
        harness.add([*range(40), index, index])
    harness.drain(depth)
    assert harness.num_computed == 40 + 6 * 2


def test_followers_carry_on_when_their_leader_is_aborted():
    harness = Harness(budget=8)
    leader, *followers = (harness.add(range(21)) for _ in range(3))
    harness.step()
    harness.abort(leader)
    harness.drain()
    assert [harness.reasons[follower] for follower in followers] == ["length"] * 2
    assert harness.num_computed == 21 + 1


def test_a_failure_ends_one_request_and_shares_none_of_its_blocks():
    harness = Harness(budget=4)
    failed, healthy = harness.add([1, 2, 3, 4, POISON, 6, 7, 8, 9]), harness.add([9, 9], 3)
    harness.drain()
    assert (harness.reasons[failed], harness.reasons[healthy]) == ("error", "length")
    assert cached(harness, [1, 2, 3, 4, 5]) == 0


@pytest.mark.parametrize("groups", [{None: 64}, {None: 64, 9: 32}], ids=str)
def test_the_samples_of_a_prompt_compute_only_its_last_token_again(groups):
    harness = Harness(groups=groups)
    samples = [harness.add(range(11), max_tokens=3, sample_index=index) for index in range(4)]
    harness.drain()
    assert harness.num_computed == 11 + 3 * 1 + 4 * 2
    assert len(harness.copies) == 3 * len(groups)
    assert [harness.first_updates[sample].num_cached_tokens for sample in samples] == [0, 8, 8, 8]


@pytest.mark.parametrize("other", [{"salt": "other"}, {"adapter": "a"}, {"salt": None}], ids=str)
def test_a_sample_copies_no_block_that_it_could_not_share(other):
    harness = Harness(max_loras=1)
    harness.add([1, 2, 3], max_tokens=9, **other)
    harness.step()
    harness.add([1, 2, 3], sample_index=1)
    harness.drain()
    assert not harness.copies
