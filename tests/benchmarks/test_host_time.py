"""The host-time benchmark drives the GPU platform's real steps."""

import pytest

from benchmarks.host_time.__main__ import ask, start_engine

NUM_LAYERS = 32


@pytest.mark.slow
def test_a_replayed_step_launches_nothing_for_each_layer():
    with start_engine(None) as engine:
        assert 0 < ask(engine, "count", "single") < NUM_LAYERS
