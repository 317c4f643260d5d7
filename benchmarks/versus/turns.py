"""Servers take turns at a workload, while the others stand idle."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from benchmarks.processes import Server, serving
from benchmarks.versus.entrants import Entrant
from benchmarks.workloads import WARM_UP, Workload, speed_over_http

_TRIAL_TOKENS = 1024
_TRIAL_TURNS = 2
_SETTLE_SECONDS = 0.1  # for the last server's threads to stop spinning
_IDLE_CPU_SHARE = 0.02
_IDLE_CPU_SECONDS = 0.05  # the clock is coarse


def take_turns(sides: Mapping[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    """Who goes first rotates, so that a drift in the machine's speed favours nobody."""
    names = list(sides)
    figures: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(turns):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            figures[name].append(sides[name]())
        print(*(f"  {name} {figures[name][-1]:.1f}" for name in names), file=sys.stderr)
    return figures


def race(entrants: Mapping[str, Entrant], workload: Workload, turns: int) -> dict[str, list[float]]:
    """Each entrant's speed at each turn."""

    def run(name: str) -> float:
        with _idle({other: server for other, server in servers.items() if other != name}):
            return speed_over_http(servers[name].url, workload, prime=entrants[name].prime)

    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(serving(e.command)) for name, e in entrants.items()}
        for server in servers.values():
            speed_over_http(server.url, WARM_UP)
        return take_turns({name: partial(run, name) for name in servers}, turns)


def fastest(candidates: list[Entrant], workload: Workload) -> Entrant:
    """By a race on a smaller copy of the workload."""
    if len(candidates) == 1:
        return candidates[0]
    smaller = map(workload.shrunk, itertools.count(1))
    trial = next(copy for copy in smaller if copy.distinct_tokens <= _TRIAL_TOKENS)
    speeds = race({entrant.settings: entrant for entrant in candidates}, trial, _TRIAL_TURNS)
    return max(candidates, key=lambda entrant: max(speeds[entrant.settings]))


@contextlib.contextmanager
def _idle(servers: Mapping[str, Server]) -> Iterator[None]:
    time.sleep(_SETTLE_SECONDS)
    start, before = time.monotonic(), {name: s.cpu_seconds() for name, s in servers.items()}
    yield
    allowed = _IDLE_CPU_SECONDS + _IDLE_CPU_SHARE * (time.monotonic() - start)
    for name, server in servers.items():
        if (used := server.cpu_seconds() - before[name]) > allowed:
            raise RuntimeError(f"{name} used {used:.2f} s of CPU during another's turn")
