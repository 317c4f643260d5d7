"""The CPU kernels' thread pool: on more threads than cores, and when one of them fails."""

import pytest
import torch

from manyrail import LLM, SamplingParams
from manyrail_kernels_cpu import usable_isas
from manyrail_kernels_cpu.native import NativeRuntime
from tests.support.checkpoints import random_model, write_checkpoint
from tests.support.compare import random_prompt

THREADS = 3


def record_routes(library, logits, experts, ids, weights):
    """One row, so one thread has work, and the others go straight to the barrier between two."""
    args = (THREADS, logits.data_ptr(), 1, 0, experts, 1, True, ids.data_ptr(), weights.data_ptr())
    library.start_recording()
    for _ in range(2):
        try:
            library.route(*args)
        except MemoryError:
            assert experts > len(logits)
    return library.stop_recording()


@pytest.mark.parametrize("isa", usable_isas())
def test_a_thread_out_of_memory_raises_and_frees_the_others(isa):
    library = NativeRuntime(isa, THREADS).library
    logits = torch.tensor([0.0, 1.0, 5.0, 2.0])
    ids = torch.zeros(1, dtype=torch.int32)
    weights = torch.zeros(1)
    failing_graph = record_routes(library, logits, 2**56, ids, weights)  # it allocates, then reads
    valid_graph = record_routes(library, logits, 4, ids, weights)

    with pytest.raises(MemoryError):
        library.replay(THREADS, failing_graph)

    ids.zero_()
    assert library.replay(THREADS, valid_graph)
    assert ids.item() == 2


# Barriers take one round up to 8 threads, two up to 64, and then three.
@pytest.mark.parametrize("num_threads", [2, 8, 9, 64, 67])
def test_a_barrier_waits_for_every_thread(num_threads):
    """Each thread writes one row in a kernel, and all read one of those rows in the next."""
    library = NativeRuntime(usable_isas()[0], num_threads).library
    buffers = torch.zeros(2, num_threads, 1)
    one = torch.ones(1)
    library.start_recording()
    for turn in range(24):
        source = buffers[turn % 2, turn * 11 % num_threads].data_ptr()
        target = buffers[1 - turn % 2].data_ptr()
        library.add_rows(num_threads, source, 0, 0, one.data_ptr(), 0, 0, num_threads, 1, target)
    graph = library.stop_recording()

    buffers.zero_()
    assert library.replay(num_threads, graph)
    assert buffers[0].eq(24).all()


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
def test_64_threads_give_the_bits_of_one(family, tmp_path):
    folder = write_checkpoint(tmp_path, model=random_model(family))
    prompts = [random_prompt(length, 0) for length in (300, 5)]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)

    def logprobs(num_threads):
        with LLM(folder, platform_options={"cpu.threads": num_threads}) as llm:
            results = llm.generate(prompts, params, use_tqdm=False)
        return [result.outputs[0].logprobs for result in results]

    torch_threads = torch.get_num_threads()
    try:
        assert logprobs(64) == logprobs(1)
    finally:
        torch.set_num_threads(torch_threads)
