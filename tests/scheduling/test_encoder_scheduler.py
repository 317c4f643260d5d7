"""Packing whole prompts into an encoder's steps."""

from manyrail.scheduling.encoder_scheduler import EncoderScheduler
from manyrail.scheduling.policies import POLICIES
from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import ChunkResult, PoolingSpec, StepResult


def scheduler_with(lengths, priorities=None, max_num_seqs=3):
    scheduler = EncoderScheduler(POLICIES["priority"], max_num_seqs, max_num_batched_tokens=10)
    for request_id, length in enumerate(lengths):
        scheduler.add(
            Request(
                request_id=request_id,
                prompt_token_ids=[request_id] * length,
                max_tokens=0,
                priority=priorities[request_id] if priorities else 0,
                pooling=PoolingSpec(),
            )
        )
    return scheduler


def finish(scheduler, plan):
    results = [ChunkResult(pooled=bytes(chunk.token_ids)) for chunk in plan.chunks]
    return scheduler.update(StepResult(results))


def steps_of(scheduler):
    steps = []
    while scheduler.has_work():
        updates = finish(scheduler, scheduler.schedule())
        assert all(set(update.pooled) == {update.request_id} for update in updates)
        steps.append([len(update.pooled) for update in updates])
    return steps


def test_prompts_are_whole_and_in_order_and_a_long_one_runs_alone():
    scheduler = scheduler_with([4, 6, 3, 25, 1, 1, 1, 1])
    assert steps_of(scheduler) == [[4, 6], [3], [25], [1, 1, 1], [1]]


def test_priority_comes_first():
    assert steps_of(scheduler_with([7, 8, 9], priorities=[2, 0, 1])) == [[8], [9], [7]]


def test_an_aborted_request_gets_no_update_whether_waiting_or_in_flight():
    scheduler = scheduler_with([5, 5, 5, 5])
    plan = scheduler.schedule()
    scheduler.abort(0)
    scheduler.abort(2)
    stats = scheduler.stats()
    assert (stats.num_running, stats.num_waiting) == (1, 1)
    assert [update.request_id for update in finish(scheduler, plan)] == [1]
    assert steps_of(scheduler) == [[5]]
