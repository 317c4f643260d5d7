"""The threads of the CPU kernels, when one of them cannot go on."""

import pytest
import torch

from manyrail_kernels_cpu.native import Native, usable_isas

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
    library = Native(isa, THREADS).library
    logits = torch.tensor([0.0, 1.0, 5.0, 2.0])
    ids, weights = torch.zeros(1, dtype=torch.int32), torch.zeros(1)
    hopeless = record_route(library, logits, 2**56, ids, weights)  # it reads after it allocates
    sound = record_route(library, logits, 4, ids, weights)

    with pytest.raises(MemoryError):
        library.replay(THREADS, hopeless)

    ids.zero_()
    assert library.replay(THREADS, sound)
    assert ids.item() == 2
