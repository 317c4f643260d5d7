"""A machine's costs, and the time that it would take for a traced kernel."""

import heapq
import timeit
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from benchmarks.cores.steps import Kernel
from benchmarks.cores.trace import Phase, run_empty_kernel
from benchmarks.versus.peaks import peak_meter

_BARRIER_RADIX = 8  # as in csrc/thread_pool.h
_NUM_EMPTY_KERNELS = 1000


class Cost(NamedTuple):
    """Where a kernel's seconds go."""

    busy: float
    """The threads' mean time at work, or the time for the memory to deliver, if that is longer."""
    idle: float
    """Waiting for the thread with the most to do."""
    barriers: float


@dataclass(frozen=True)
class Machine:
    """Cores like the one that was traced, and what they share."""

    num_cores: int
    bytes_per_second: float
    barrier_seconds: float
    region_seconds: float
    """To start and to join the threads, for each call from Python."""
    ticket_seconds: float
    """Threads draw a dynamic loop's tickets one at a time."""

    @classmethod
    def assume(cls, num_cores: int, bytes_per_second: float, round_seconds: float) -> Self:
        """`round_seconds` is one round of the barrier: a few transfers of a cache line."""
        num_rounds = 0
        while _BARRIER_RADIX**num_rounds < num_cores:
            num_rounds += 1
        barrier_seconds = num_rounds * round_seconds
        return cls(
            num_cores, bytes_per_second, barrier_seconds, 10 * round_seconds, round_seconds / 5
        )

    @classmethod
    def measure(cls, num_cores: int, library: Any) -> Self:
        """This machine. A barrier is timed as an empty kernel in a graph."""
        empty_kernel = partial(run_empty_kernel, library, num_cores)
        library.start_recording()
        for _ in range(_NUM_EMPTY_KERNELS):
            empty_kernel()
        replay = partial(library.replay, num_cores, library.stop_recording())
        barrier_seconds = min(timeit.repeat(replay, number=1, repeat=20)) / _NUM_EMPTY_KERNELS
        region_seconds = min(timeit.repeat(empty_kernel, number=100, repeat=20)) / 100
        with peak_meter(num_cores, 0) as measure_peaks:
            bytes_per_second = measure_peaks().read_bytes
        return cls(num_cores, bytes_per_second, barrier_seconds, region_seconds, barrier_seconds)

    def cost(self, kernel: Kernel) -> Cost:
        memory_seconds = kernel.read_bytes / self.bytes_per_second
        mean_work = sum(phase.work_seconds for phase in kernel.phases) / self.num_cores
        busy = max(mean_work, memory_seconds)
        longest = sum(map(self.makespan, kernel.phases))
        return Cost(busy, max(0, longest - busy), len(kernel.phases) * self.barrier_seconds)

    def makespan(self, phase: Phase) -> float:
        """When the last thread ends, if each chunk goes to the first that is free."""
        ends = [phase.outside_loops.get(thread, 0.0) for thread in range(self.num_cores)]
        chunks = []
        for task, seconds in phase.tasks.items():
            if task.thread is None:
                chunks.append((task.first, seconds))
            else:
                ends[task.thread] += seconds
        heapq.heapify(ends)
        for _, seconds in sorted(chunks):
            heapq.heapreplace(ends, ends[0] + seconds)
        num_tickets = len(chunks) if len(chunks) > self.num_cores else 0
        return max(*ends, num_tickets * self.ticket_seconds)
