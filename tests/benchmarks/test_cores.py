"""The many-core model's arithmetic, and what it counts in a real step."""

import pytest

from benchmarks.cores.machine import Machine
from benchmarks.cores.report import Scale
from benchmarks.cores.steps import Kernel, Step, StepRunner, fastest_kernels
from benchmarks.cores.trace import Phase, Task
from manyrail import LLM

MACHINE = Machine(2, bytes_per_second=10, barrier_seconds=0.5, region_seconds=0, ticket_seconds=0)


def dynamic(*seconds):
    return Phase({Task(i, i + 1, len(seconds), None): each for i, each in enumerate(seconds)})


def test_a_chunk_goes_to_the_first_free_thread():
    assert MACHINE.makespan(dynamic(3, 1, 1, 1)) == 3
    assert MACHINE.makespan(dynamic(1, 1, 1, 3)) == 4
    assert MACHINE.makespan(Phase({Task(0, 1, 1, thread=1): 2}, {0: 1, 1: 1})) == 3


def test_memory_hides_imbalance():
    assert MACHINE.cost(Kernel("linear", 10, [dynamic(4)])) == (2, 2, 0.5)
    assert MACHINE.cost(Kernel("linear", 30, [dynamic(4)])) == (3, 1, 0.5)
    assert MACHINE.cost(Kernel("linear", 50, [dynamic(4)])) == (5, 0, 0.5)


def test_layers_and_the_vocabulary_scale_apart():
    names = ["embed", "attend", "attend", "norm", "linear", "sample"]
    kernels = [Kernel(name, 0, [dynamic(1, 1)]) for name in names]
    scale = Scale(num_layers=2, real_layers=10, vocab_size=100, real_vocab_size=300)
    assert scale.cost(MACHINE, kernels) == (1 + 10 + 1 + 2 * 3, 0, 14 * 0.5)
    with pytest.raises(SystemExit, match="equal layers"):
        scale.cost(MACHINE, kernels[1:])


def test_a_trace_has_every_item_of_every_loop_once(tiny):
    with LLM(tiny, num_kv_blocks=64) as llm:
        runner = StepRunner(llm)
        runner.prepare(Step(num_sequences=5, new_tokens=1, context=20))
        kernels = fastest_kernels([runner.trace(3) for _ in range(2)])
    layer = ["norm", "linear", "rope", "write_cache", "attend", "linear", "norm"]
    assert [kernel.name for kernel in kernels[:9]] == ["embed", "add_rows", *layer]
    num_layers = [kernel.name for kernel in kernels].count("attend")
    repeats = Scale(num_layers, 2 * num_layers, 1, 1).repeats(kernels)
    assert repeats[:3] == [1, 1, 2]
    phases = [phase for kernel in kernels for phase in kernel.phases]
    assert any(task.thread is None for phase in phases for task in phase.tasks)
    for phase in phases:
        items = [item for task in sorted(phase.tasks) for item in range(task.first, task.end)]
        assert items == list(range(next(iter(phase.tasks)).loop_size))
        assert set(phase.outside_loops) == {0, 1, 2}
