"""Tunes a launch table by hill climbing: each round tries the neighbours of the best so far.

A round compiles and checks its candidates on every core, and then times them one at a time. An
entry serves every batch size, or results would depend on the batch. So its score is the geometric
mean of its times over decodes and prefills.
"""

import time
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from itertools import chain, zip_longest
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from triton import TritonError

from benchmarks.gpu.context import BenchmarkContext, WrongResultError
from benchmarks.gpu.job import Job
from benchmarks.gpu.tunables import TIERS, Tunable, Workload, neighbours
from benchmarks.gpu.workers import Crash, WorkerPool, num_workers_for
from manyrail.sdk.errors import ManyrailError
from manyrail_kernels_triton.launch import LaunchConfig, Launcher, LaunchTable

_CANDIDATE_SECONDS = 45
_SECONDS_TO_SAVE = 3
_NUM_CALLS = 8
_REHEARSED_WIDTH = 2
_LEAST_GAIN = 1.02  # less could be noise


class Candidate(NamedTuple):
    entry: Tunable
    config: LaunchConfig


class Climb:
    """One entry's search."""

    def __init__(self, entry: Tunable, start: LaunchConfig) -> None:
        self.entry = entry
        self.timings: dict[LaunchConfig, dict[str, float]] = {}
        self.rejections: dict[LaunchConfig, str] = {}
        self.start = start

    @property
    def best(self) -> LaunchConfig:
        """The fastest that was not rejected, if it clearly beats the table's own."""
        fastest = min(self.timings, key=self._score, default=self.start)
        if self.start not in self.timings:
            return fastest
        is_clear = self._score(self.start) >= _LEAST_GAIN * self._score(fastest)
        return fastest if is_clear else self.start

    def untried(self) -> list[LaunchConfig]:
        tried = self.timings.keys() | self.rejections.keys()
        return [config for config in (self.best, *neighbours(self.best)) if config not in tried]

    def summary(self) -> dict[str, Any]:
        line = self.entry.source_line
        before = self.timings.get(self.start, {})
        after = self.timings.get(self.best, {})
        return {
            "table": line(self.start),
            "winner": line(self.best) if after else None,
            "speedups": {shape: seconds / after[shape] for shape, seconds in before.items()},
            "converged": not self.untried(),
            "seconds": {line(config): times for config, times in self.timings.items()},
            "rejected": {line(config): reason for config, reason in self.rejections.items()},
        }

    def _score(self, config: LaunchConfig) -> float:
        return geometric_mean(self.timings[config].values())


def run(job: Job) -> None:
    deadline = job.deadline - _SECONDS_TO_SAVE
    with WorkerPool(partial(Bench, job), _CANDIDATE_SECONDS, deadline) as pool:
        table, num_workers = pool.call(Bench.describe, None)
        tiers = [[Climb(entry, entry.config_in(table)) for entry in tier] for tier in TIERS]
        for climbs in tiers:
            while time.monotonic() < deadline and any(climb.untried() for climb in climbs):
                run_round(pool, num_workers, climbs, _REHEARSED_WIDTH if job.emulated else None)
                job.record("sweep", {str(climb.entry): climb.summary() for climb in climbs})
                if job.emulated:
                    break
    for climb in chain(*tiers):
        if reason := climb.rejections.get(climb.start):
            raise ManyrailError(f"the table's own {climb.entry} was rejected: {reason}")


def run_round(
    pool: "WorkerPool[Bench]", num_workers: int, climbs: Sequence[Climb], width: int | None
) -> None:
    """`width` limits each entry's candidates."""
    # The entries take turns, so that each gains from a round that is cut short.
    turns = zip_longest(*(climb.untried()[:width] for climb in climbs))
    climb_of = {
        Candidate(climb.entry, config): climb
        for configs in turns
        for climb, config in zip(climbs, configs, strict=True)
        if config is not None
    }
    vetted = dict(pool.map(Bench.vet, [[candidate] for candidate in climb_of], num_workers))
    for candidate, objection in vetted.items():
        if objection is not None:
            reason = objection.reason if isinstance(objection, Crash) else objection
            climb_of[candidate].rejections[candidate.config] = reason
    sound = [candidate for candidate in climb_of if vetted.get(candidate, "no time") is None]
    for candidate, timings in pool.map(Bench.time, [sound], num_workers=1):
        if isinstance(timings, Crash):
            climb_of[candidate].rejections[candidate.config] = timings.reason
        else:
            climb_of[candidate].timings[candidate.config] = timings


class SpillWatcher(Launcher):
    """Launches through another, and notes which kernels spill, as the driver told Triton."""

    def __init__(self, table: LaunchTable, launcher: Launcher) -> None:
        super().__init__(table)
        self._launcher = launcher
        self.spilling: set[str] = set()

    def run(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], keywords: dict[str, Any]
    ) -> Any:
        compiled = self._launcher.run(kernel, grid, args, keywords)
        if compiled is not None and compiled.n_spills:  # the emulator returns None
            self.spilling.add(compiled.name)
        return compiled


class Bench:
    """A worker's platform, on which it tries candidates."""

    def __init__(self, job: Job) -> None:
        self._ctx = BenchmarkContext(job)
        self._launcher: Launcher = self._ctx.platform.kernels().shared
        vendor = import_module(f"manyrail_platforms.{job.platform}").VENDOR
        self._package = import_module(vendor.kernels)

    def describe(self, _: None) -> tuple[LaunchTable, int]:
        self._ctx.describe()
        return self._launcher.table, num_workers_for(self._ctx.platform)

    @torch.inference_mode()
    def vet(self, candidate: Candidate) -> str | None:
        """Compiles and checks a candidate, and returns why it must be rejected, if it must."""
        launcher = self._launcher_for(candidate)
        try:
            for workload in self._workloads(candidate, launcher).values():
                workload.check()
                if launcher.spilling:
                    return f"{', '.join(sorted(launcher.spilling))} spills"
        except (TritonError, WrongResultError) as error:
            return str(error) or type(error).__name__
        return None

    @torch.inference_mode()
    def time(self, candidate: Candidate) -> dict[str, float]:
        launcher = self._launcher_for(candidate)
        return {
            shape: self._ctx.captured_seconds(workload.run, _NUM_CALLS)
            for shape, workload in self._workloads(candidate, launcher).items()
        }

    def _launcher_for(self, candidate: Candidate) -> SpillWatcher:
        table = candidate.entry.table_with(self._launcher.table, candidate.config)
        return SpillWatcher(table, self._launcher)

    def _workloads(self, candidate: Candidate, launcher: Launcher) -> dict[str, Workload]:
        self._ctx.platform.memory()  # returns the last candidate's cached blocks
        return candidate.entry.workloads(self._ctx, self._package.kernel_set(launcher))
