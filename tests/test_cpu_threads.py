"""The CPU kernels' thread pool, when one of its threads fails."""

import pytest
import torch

from manyrail_kernels_cpu import usable_isas
from manyrail_kernels_cpu.native import NativeRuntime

THREADS = 3


def record_route(library, logits, experts, ids, weights):
    """One row, so one thread has work, and the others go straight to the barrier."""
    library.start_recording()
    try:
        library.route(
            THREADS, logits.data_ptr(), 1, 0, experts, 1, True, ids.data_ptr(), weights.data_ptr()
        )
    except MemoryError:
        assert experts > len(logits)
    return library.stop_recording()


@pytest.mark.parametrize("isa", usable_isas())
def test_a_thread_out_of_memory_raises_and_frees_the_others(isa):
    library = NativeRuntime(isa, THREADS).library
    logits = torch.tensor([0.0, 1.0, 5.0, 2.0])
    ids = torch.zeros(1, dtype=torch.int32)
    weights = torch.zeros(1)
    failing_graph = record_route(
        library, logits, 2**56, ids, weights
    )  # it reads after it allocates
    valid_graph = record_route(library, logits, 4, ids, weights)

    with pytest.raises(MemoryError):
        library.replay(THREADS, failing_graph)

    ids.zero_()
    assert library.replay(THREADS, valid_graph)
    assert ids.item() == 2
