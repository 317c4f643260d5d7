"""Reads the thread pool's trace: each kernel's phases, and the CPU time of every task in them."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple


class _Kind(IntEnum):
    """As in csrc/trace.h."""

    KERNEL = 0
    OUTSIDE_LOOP = 1
    SHARE = 2
    CHUNK = 3
    WAIT = 4


class _Event(NamedTuple):
    kind: int
    loop_size: int
    first: int
    end: int
    cpu_nanoseconds: int


class Task(NamedTuple):
    """The items of a parallel loop that one thread takes at once."""

    first: int
    end: int
    loop_size: int
    thread: int | None
    """None in a dynamic loop, where any thread may take it."""


@dataclass
class Phase:
    """The seconds of work between two barriers."""

    tasks: dict[Task, float] = field(default_factory=lambda: defaultdict(float))
    outside_loops: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By thread."""

    @property
    def work_seconds(self) -> float:
        return sum(self.tasks.values()) + sum(self.outside_loops.values())


def seconds_per_event(library: Any) -> float:
    """What it costs to record an event: the usual time between two, in kernels that do nothing."""
    library.start_tracing()
    for _ in range(100):
        run_empty_kernel(library, 1)
    events = _events(library.stop_tracing()[0])
    return median(b.cpu_nanoseconds - a.cpu_nanoseconds for a, b in pairwise(events)) * 1e-9


def run_empty_kernel(library: Any, num_threads: int) -> None:
    library.add_rows(num_threads, *[0] * 9)  # of no rows


def read_trace(threads: Sequence[bytes], event_seconds: float) -> list[list[Phase]]:
    """The phases of each kernel, from the result of `stop_tracing`, less the cost of tracing."""
    kernels: dict[int, dict[int, Phase]] = defaultdict(lambda: defaultdict(Phase))
    for thread, data in enumerate(threads):
        kernel = -1
        num_barriers = 0
        for event, following in pairwise(_events(data)):
            if event.kind == _Kind.KERNEL:
                kernel += 1
                num_barriers = 0
            if event.kind == _Kind.WAIT:
                num_barriers += 1
            elif following.kind != _Kind.KERNEL:  # or it lies between two kernels
                seconds = (following.cpu_nanoseconds - event.cpu_nanoseconds) * 1e-9
                _add(kernels[kernel][num_barriers], thread, event, max(0, seconds - event_seconds))
    return [list(phases.values()) for phases in kernels.values()]


def fastest(runs: Sequence[list[Phase]]) -> list[Phase]:
    """One kernel's phases, with each task's least time over several runs of the same step."""
    num_phases = min(map(len, runs))  # a run that grows its scratch memory has more barriers
    steady = [run for run in runs if len(run) == num_phases]
    return [
        Phase(
            {task: min(run.tasks[task] for run in same) for task in same[0].tasks},
            {i: min(run.outside_loops[i] for run in same) for i in same[0].outside_loops},
        )
        for same in zip(*steady, strict=True)
    ]


def _events(data: bytes) -> Iterator[_Event]:
    return map(_Event._make, struct.iter_unpack("5q", data))


def _add(phase: Phase, thread: int, event: _Event, seconds: float) -> None:
    if event.first == event.end:
        phase.outside_loops[thread] += seconds
        return
    owner = thread if event.kind == _Kind.SHARE else None
    phase.tasks[Task(event.first, event.end, event.loop_size, owner)] += seconds
