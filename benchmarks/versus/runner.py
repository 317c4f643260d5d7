"""Runs the selected measurements one at a time, and records their results."""

import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from benchmarks.versus import overheads
from benchmarks.versus.comparison import compare_servers, fastest_config
from benchmarks.versus.engines import LLAMA_CPP, MANYRAIL, ServerConfigBuilder, peers_at
from benchmarks.versus.observer import Observer
from benchmarks.versus.peaks import Peaks
from benchmarks.versus.precisions import PRECISIONS, WORKLOADS
from benchmarks.versus.results import MemoryUse, Results, Row
from benchmarks.workloads import CROWD, DECODE, Workload

MEASUREMENTS = (*(workload.name for workload in WORKLOADS), "python", "top-p", "memory")
# A single request takes only a second or two, so its timings are noisier.
_SINGLE_REQUEST_ROUNDS_FACTOR = 2


class _Job(NamedTuple):
    title: str
    run: Callable[[], None]


@dataclass(frozen=True)
class BenchmarkRunner:
    """Fills `results` with the selected measurements at the selected precisions."""

    config_builder: ServerConfigBuilder
    results: Results
    measurements: Collection[str]
    precisions: Collection[str]
    peers: Collection[str]
    num_rounds: int
    resume: bool
    measure_peaks: Callable[[], Peaks]
    should_profile: bool = False

    def run(self, save: Callable[[], None]) -> None:
        """Runs every pending measurement, and calls `save` after each."""
        speed_jobs = list(self._speed_jobs())
        if speed_jobs and LLAMA_CPP in self.peers:
            self.config_builder.check_llama_cpp_build()
        jobs = [*speed_jobs, *self._overhead_jobs()]
        for number, job in enumerate(jobs, 1):
            print(f"{number} of {len(jobs)}: {job.title}", file=sys.stderr)
            job.run()
            save()

    def _speed_jobs(self) -> Iterator[_Job]:
        for name in self.precisions:
            precision = PRECISIONS[name]
            peers = [peer for peer in peers_at(precision) if peer in self.peers]
            for workload in precision.workloads:
                row = self.results.row(name, workload.name)
                is_saved = row is not None and set(peers) <= row.speeds.keys()
                if self._is_pending(workload.name, is_saved):
                    measure = partial(self._measure_speeds, name, workload, peers)
                    yield _Job(f"{name} {workload.name}", measure)

    def _overhead_jobs(self) -> Iterator[_Job]:
        if "16-bit" in self.precisions:
            if self._is_pending("python", bool(self.results.python_shares)):
                yield _Job("Python's share", self._measure_python_share)
            if self._is_pending("top-p", bool(self.results.sampling)):
                yield _Job("top-p vs. greedy", self._measure_sampling)
        for name in self.precisions:
            is_saved = name in self.results.memory
            if CROWD in PRECISIONS[name].workloads and self._is_pending("memory", is_saved):
                yield _Job(f"{name} memory", partial(self._measure_memory, name))

    def _is_pending(self, measurement: str, is_saved: bool) -> bool:
        return measurement in self.measurements and not (self.resume and is_saved)

    def _measure_speeds(self, precision_name: str, workload: Workload, peers: list[str]) -> None:
        builder = self.config_builder
        precision = PRECISIONS[precision_name]
        workload = self._shrunk(workload)
        configs = {MANYRAIL: builder.manyrail(precision)}
        for peer in peers:
            configs[peer] = fastest_config(builder.candidates(peer, precision, workload), workload)
        observer = Observer(self.measure_peaks, self.should_profile)
        speeds = compare_servers(configs, workload, self._num_rounds_for(workload), observer.watch)
        labels = {peer: configs[peer].label for peer in peers}
        bits = builder.bits_read(precision, workload)
        self.results.add(
            Row(precision_name, workload, speeds, labels, bits, observer.peaks, observer.samples)
        )

    def _measure_python_share(self) -> None:
        self.results.python_shares = overheads.python_shares(
            self.config_builder.model, self._shrunk(DECODE), self.num_rounds
        )

    def _measure_sampling(self) -> None:
        command = self.config_builder.manyrail(PRECISIONS["16-bit"]).command
        workload = self._shrunk(DECODE)
        num_rounds = self._num_rounds_for(workload)
        self.results.sampling = overheads.sampling_speeds(command, workload, num_rounds)

    def _measure_memory(self, precision_name: str) -> None:
        shape = self.config_builder.shape
        precision = PRECISIONS[precision_name]
        workload = self._shrunk(CROWD)
        command = self.config_builder.manyrail(precision).command
        self.results.memory[precision_name] = MemoryUse(
            resident=overheads.peak_resident_bytes(command, workload),
            weights=shape.weight_bytes(precision.bits),
            cache=shape.cache_bytes(workload.num_distinct_tokens)
            + workload.requests * shape.state_bytes,
        )

    def _shrunk(self, workload: Workload) -> Workload:
        return workload.shrunk(self.results.conditions.shrink)

    def _num_rounds_for(self, workload: Workload) -> int:
        if workload.requests == 1:
            return self.num_rounds * _SINGLE_REQUEST_ROUNDS_FACTOR
        return self.num_rounds
