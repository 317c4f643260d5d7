"""Measures the chosen parts, one row at a time."""

import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.versus import overheads
from benchmarks.versus.entrants import Lineup
from benchmarks.versus.peaks import measure_peaks
from benchmarks.versus.plan import LLAMA_CPP, MANYRAIL, PRECISIONS, WORKLOADS
from benchmarks.versus.results import Memory, Results, Row
from benchmarks.versus.turns import fastest, race
from benchmarks.workloads import CROWD, DECODE, Workload

PARTS = (*(workload.name for workload in WORKLOADS), "python", "top-p", "memory")
_SHORT_TURN_FACTOR = 2  # one request takes a second or two, in which the machine wanders more


@dataclass(frozen=True)
class Run:
    lineup: Lineup
    results: Results
    parts: Collection[str]
    precisions: Collection[str]
    peers: Collection[str]
    turns: int
    resume: bool

    def measure(self, save: Callable[[], None]) -> None:
        jobs = [*self._rows(), *self._overheads()]
        if LLAMA_CPP in self.peers and any(self._rows()):
            self.lineup.ensure_fair_llama_cpp()
        for number, (title, job) in enumerate(jobs, 1):
            print(f"{number} of {len(jobs)}: {title}", file=sys.stderr)
            job()
            save()

    def _rows(self) -> Iterator[tuple[str, Callable[[], None]]]:
        for name in self.precisions:
            peers = [peer for peer in PRECISIONS[name].peers if peer in self.peers]
            for workload in PRECISIONS[name].workloads:
                saved = self.results.row(name, workload.name)
                if self._is_due(workload.name, saved and set(peers) <= saved.speeds.keys()):
                    yield f"{name} {workload.name}", partial(self._row, name, workload, peers)

    def _overheads(self) -> Iterator[tuple[str, Callable[[], None]]]:
        if "16-bit" in self.precisions and self._is_due("python", self.results.python_shares):
            yield "Python's share", self._python
        if "16-bit" in self.precisions and self._is_due("top-p", self.results.sampling):
            yield "top-p beside greedy", self._sampling
        for name in self.precisions:
            saved = self.results.memory.get(name)
            if CROWD in PRECISIONS[name].workloads and self._is_due("memory", saved):
                yield f"{name} memory", partial(self._memory, name)

    def _is_due(self, part: str, saved: object) -> bool:
        return part in self.parts and not (self.resume and saved)

    def _row(self, name: str, workload: Workload, peers: list[str]) -> None:
        lineup, precision, workload = self.lineup, PRECISIONS[name], self._sized(workload)
        peaks = measure_peaks(lineup.threads, lineup.shape.weight_bytes(16))
        best = {p: fastest(lineup.candidates(p, precision, workload), workload) for p in peers}
        entrants = {MANYRAIL: lineup.manyrail(precision), **best}
        speeds = race(entrants, workload, self._turns_at(workload))
        settings = {peer: entrant.settings for peer, entrant in best.items()}
        self.results.add(Row(name, workload, speeds, settings, peaks))

    def _python(self) -> None:
        model, workload = self.lineup.model, self._sized(DECODE)
        self.results.python_shares = overheads.python_shares(model, workload, self.turns)

    def _sampling(self) -> None:
        command, workload = self.lineup.manyrail(PRECISIONS["16-bit"]).command, self._sized(DECODE)
        turns = self._turns_at(workload)
        self.results.sampling = overheads.sampling_speeds(command, workload, turns)

    def _memory(self, name: str) -> None:
        shape, precision, workload = self.lineup.shape, PRECISIONS[name], self._sized(CROWD)
        self.results.memory[name] = Memory(
            overheads.most_resident_bytes(self.lineup.manyrail(precision).command, workload),
            shape.weight_bytes(precision.bits),
            shape.cache_bytes(workload.distinct_tokens),
        )

    def _sized(self, workload: Workload) -> Workload:
        return workload.shrunk(self.results.conditions.shrink)

    def _turns_at(self, workload: Workload) -> int:
        return self.turns * (_SHORT_TURN_FACTOR if workload.requests == 1 else 1)
