"""The CPU kernels' thread pool: how it shares work, on more threads than cores, and in failure."""

import numpy as np
import pytest
import torch

from benchmarks.cores.trace import read_trace
from manyrail import LLM, SamplingParams, sdk
from manyrail_kernels_cpu import usable_isas
from manyrail_kernels_cpu.attention import Attention
from manyrail_kernels_cpu.matrix import PackedMatrix
from manyrail_kernels_cpu.native import NativeRuntime
from tests.support.checkpoints import random_model, write_checkpoint
from tests.support.compare import random_prompt
from tests.support.cpu_kernels import cpu_context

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


def last_tasks(context, run):
    """How the threads split the last parallel loop of `run`."""
    library = context.shared.library
    library.start_tracing()
    run()
    return list(read_trace(library.stop_tracing(), event_seconds=0)[-1][-1].tasks)


def test_threads_share_the_heads_of_one_long_sequence_among_short_ones():
    num_heads, num_sequences, block_size, num_blocks = 4, 32, 256, 40
    spec = sdk.AttentionSpec(
        num_layers=1,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=16,
        scale=1.0,
        block_size=block_size,
        cache_dtype=torch.float32,
    )
    context = cpu_context(num_threads=4)
    attention = Attention(context, spec)
    attention.allocate(num_blocks)
    batch = sdk.AttentionBatch(
        query_starts=np.arange(num_sequences + 1, dtype=np.int32),
        sequence_lengths=np.array([num_blocks * block_size] + [1] * (num_sequences - 1), np.int32),
        block_tables=np.tile(np.arange(num_blocks, dtype=np.int32), (num_sequences, 1)),
        slots=np.full(num_sequences, -1, np.int32),
    )
    attention.plan(batch, sdk.AttentionBatch(*map(torch.from_numpy, batch)))
    queries = torch.ones(num_sequences, num_heads, spec.head_size)
    tasks = last_tasks(context, lambda: attention.attend(0, queries))
    assert len({task.first for task in tasks if task.first < num_heads}) == num_heads


def test_threads_share_the_rows_of_a_layer_with_one_panel():
    context = cpu_context(num_threads=4)
    matrix = PackedMatrix(context, sdk.LinearWeights(torch.ones(8, 16)))
    assert len(last_tasks(context, lambda: matrix.multiply(torch.ones(96, 16)))) == 4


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
