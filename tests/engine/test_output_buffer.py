"""Which outputs the engine buffers, and for how long."""

import pytest

from manyrail.engine.output_buffer import FLUSH_INTERVAL_SECONDS, OutputBuffer
from manyrail.sdk.scheduling import RequestUpdate, SchedulerStats

BUFFERED = 1
STREAMED = 2
LOAD = SchedulerStats(num_running=2)


def token(request_id, token_id, finish_reason=None):
    return RequestUpdate(request_id, [token_id], finish_reason=finish_reason, time=0.0)


@pytest.mark.parametrize(
    ("updates", "stats", "seconds"),
    [
        ([token(BUFFERED, 8, "length")], LOAD, 0),
        ([token(BUFFERED, 8), token(STREAMED, 9)], LOAD, 0),
        ([token(BUFFERED, 8)], SchedulerStats(num_running=2, num_waiting=1), 0),
        ([], LOAD, FLUSH_INTERVAL_SECONDS),
    ],
    ids=["an end", "a streamed token", "a change of load", "time"],
)
def test_buffered_tokens_go_out_in_order_with_whatever_is_urgent(updates, stats, seconds):
    now = 0.0
    output_buffer = OutputBuffer(lambda: now)
    output_buffer.add_buffered_request(BUFFERED)
    assert output_buffer.update([], LOAD).updates == []
    assert output_buffer.update([token(BUFFERED, 6)], LOAD) is None
    assert output_buffer.update([token(BUFFERED, 7)], LOAD) is None
    now += seconds
    assert output_buffer.update(updates, stats).updates == [
        token(BUFFERED, 6),
        token(BUFFERED, 7),
        *updates,
    ]
    assert output_buffer.update([], stats) is None
