"""The suite, on every core: on a cold cache, most of its time is Triton compiling.

The quick cases run first, and must all pass. The others get the time that the lane leaves over.
"""

import gc
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from benchmarks.gpu.context import record_machine, synchronize
from benchmarks.gpu.job import Job
from benchmarks.gpu.workers import Crash, WorkerPool, num_workers_for
from manyrail import sdk
from manyrail.sdk.errors import ManyrailError
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.report import NO_MEMORY, Report, Result, count_outcomes, read_report
from manyrail_conformance.reporting.html import render_html
from manyrail_conformance.runner.suite import RunOptions, Suite

_CASES_PER_SHARD = 8
_CASE_SECONDS = 150  # an engine's case compiles a whole model's kernels
_EMULATED_ONE_IN = 40
_SECONDS_TO_SAVE = 4
_SECONDS_BETWEEN_SAVES = 20
_OPS_WITHOUT_FALLBACK = {
    op.name
    for op in (
        sdk.Attention,
        sdk.CausalConv,
        sdk.GatedDeltaRule,
        sdk.Mamba2Scan,
        sdk.GatedPool,
        sdk.Sampler,
        sdk.EditLogits,
        sdk.FilterLogits,
        sdk.DrawTokens,
    )
}
"""These fail if they are on the fallback."""


class ListedCase(NamedTuple):
    id: str
    op: str | None
    required: bool


class Listing(NamedTuple):
    cases: list[ListedCase]
    empty_report: Report
    num_workers: int


def run_quick_cases(job: Job) -> None:
    """Runs the required cases. `run_other_cases` takes over any for which there is no time."""
    with _new_pool(job) as pool:
        listing = pool.call(_SuiteRunner.list_cases, job)
        required = [case for case in listing.cases if case.required]
        # The last levels are the slowest, so they start first.
        run_shards(pool, _split_into_shards(required)[::-1], Tally(job, listing))


def run_other_cases(job: Job) -> None:
    with _new_pool(job) as pool:
        listing = pool.call(_SuiteRunner.list_cases, job)
        tally = Tally(job, listing)
        required = _split_into_shards(case for case in tally.not_run() if case.required)
        others = _split_into_shards(case for case in tally.not_run() if not case.required)
        random.Random(0).shuffle(others)  # so that a run that is cut short has some of every op
        run_shards(pool, required, tally)
        run_shards(pool, others, tally)
    if late := [case.id for case in tally.not_run() if case.required]:
        raise ManyrailError(
            f"there was no time for {len(late)} required cases, such as {late[0]}; raise --seconds"
        )


class _SuiteRunner:
    """A worker's platform and cases."""

    def __init__(self, job: Job) -> None:
        under_test = PlatformUnderTest(job.platform, emulate=job.emulated)
        is_sampled = job.emulated and not job.cases
        self._platform = under_test.platform
        options = RunOptions(patterns=job.cases, quick=is_sampled, no_large=is_sampled)
        self._suite = Suite(under_test, options)
        cases = self._suite.cases[:: _EMULATED_ONE_IN if is_sampled else 1]
        self._cases = {case.id: case for case in cases}

    def list_cases(self, job: Job) -> Listing:
        record_machine(job, self._platform)
        cases = [
            ListedCase(case.id, case.op, required=case.quick or bool(job.cases))
            for case in self._cases.values()
        ]
        self._suite.cases = []
        return Listing(cases, self._suite.run(), num_workers_for(self._platform))

    def run_case(self, case: ListedCase) -> Result:
        self._suite.cases = [self._cases[case.id]]
        [result] = self._suite.run().cases
        synchronize(self._platform.device)  # raises if the case has broken the device's context
        gc.collect()
        self._platform.memory()  # returns torch's cached blocks, for the other workers
        return result


def _new_pool(job: Job) -> WorkerPool[_SuiteRunner]:
    return WorkerPool(partial(_SuiteRunner, job), _CASE_SECONDS, job.deadline - _SECONDS_TO_SAVE)


def _split_into_shards(cases: Iterable[ListedCase]) -> list[list[ListedCase]]:
    """Groups of adjacent cases, which use the same kernels. A slow engine case is alone."""
    shards = []
    for level, group in groupby(cases, lambda case: case.id.partition("/")[0]):
        level_cases = list(group)
        size = 1 if level == "engine" else _CASES_PER_SHARD
        shards += [level_cases[start : start + size] for start in range(0, len(level_cases), size)]
    return shards


def run_shards(
    pool: WorkerPool[_SuiteRunner], shards: Sequence[Sequence[ListedCase]], tally: "Tally"
) -> None:
    """A case that finds too little memory beside the others runs again, alone."""
    crowded_out = []
    for case, result in pool.map(_SuiteRunner.run_case, shards, tally.listing.num_workers):
        detail = result.reason if isinstance(result, Crash) else result.detail
        if NO_MEMORY in detail or "out of memory" in detail:
            crowded_out.append(case)
        else:
            tally.add(case, result)
    if crowded_out:
        pool.stop_workers()
        for case, result in pool.map(_SuiteRunner.run_case, [crowded_out], num_workers=1):
            tally.add(case, result)
    tally.save()


class Tally:
    """The results so far, an earlier part's among them, and the reports that hold them."""

    def __init__(self, job: Job, listing: Listing) -> None:
        self.listing = listing
        self._job = job
        self._path = job.report_path(".json")
        earlier = read_report(self._path).cases if self._path.exists() else []
        self._results = {result.id: result for result in earlier}
        self._saved_at = time.monotonic()

    def not_run(self) -> list[ListedCase]:
        return [case for case in self.listing.cases if case.id not in self._results]

    def add(self, case: ListedCase, result: Result | Crash) -> None:
        if isinstance(result, Crash):
            result = Result(id=case.id, outcome="failed", op=case.op, detail=result.reason)
        self._results[case.id] = result
        if _is_failure(result):
            print(f"{result.id}: {result.outcome}: {result.detail}", flush=True)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        results = [
            self._results[case.id] for case in self.listing.cases if case.id in self._results
        ]
        not_run = self.not_run()
        num_required_left = sum(case.required for case in not_run)
        summary = {
            "outcomes": count_outcomes(results),
            "not_run": len(not_run),
            "required_not_run": num_required_left,
            "failures": {result.id: result.detail for result in results if _is_failure(result)},
        }
        self._job.record("conformance", summary)
        report = replace(self.listing.empty_report, cases=results, scope="partial")
        if not (self._job.cases or self._job.emulated or num_required_left):
            report = replace(report, scope="quick" if not_run else "full")
        if results:
            unfinished = self._job.report_path(".json.partial")  # a kill must not cut the report
            unfinished.write_text(report.to_json())
            unfinished.replace(self._path)
            html = render_html(report)
            self._job.report_path(".html").write_text(html, "utf-8", "backslashreplace")
        self._saved_at = time.monotonic()


def _is_failure(result: Result) -> bool:
    is_slow = result.outcome == "fallback" and result.op in _OPS_WITHOUT_FALLBACK
    return result.outcome == "failed" or is_slow
