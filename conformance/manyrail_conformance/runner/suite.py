"""A whole run: selects the cases, runs them in order, and makes the report."""

import gc
import logging
import platform
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch

import manyrail
from manyrail import sdk
from manyrail.config.parsing import unknown_name_error
from manyrail.sdk.errors import SettingsError
from manyrail_conformance.cases import all_cases
from manyrail_conformance.cases.contract.capabilities import capability_errors
from manyrail_conformance.harness.case import Case, match_cases
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.perf.benchmark import Benchmark
from manyrail_conformance.report import Report, Result
from manyrail_conformance.runner.crashes import call_in_named_frame, stack_dump_on_crash
from manyrail_conformance.runner.evaluate import evaluate
from manyrail_conformance.runner.shards import WHOLE, Shard
from manyrail_conformance.runner.waivers import apply_waiver, read_waivers
from manyrail_conformance.timings import LEVEL as PERF_LEVEL


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Which cases to run, and how."""

    patterns: Sequence[str] = ()
    """As `--case` takes them. With none, every case runs."""
    quick: bool = False
    no_large: bool = False
    """Leaves out large cases, except for a pattern that selects nothing else."""
    shard: Shard = WHOLE
    timed: bool = False
    seed: int = 0
    waivers: Path | None = None
    stop_at_failure: bool = False

    @property
    def scope(self) -> Literal["full", "quick", "partial"]:
        if self.patterns or self.shard != WHOLE:
            return "partial"
        if self.quick:
            return "quick"
        return "partial" if self.no_large else "full"


class Suite:
    """The cases selected for a platform.

    The constructor raises for bad capabilities, patterns or waivers, before any case has run.
    """

    def __init__(self, under_test: PlatformUnderTest, options: RunOptions) -> None:
        self._under_test = under_test
        self._options = options
        errors = capability_errors(under_test.capabilities)
        if errors:
            raise sdk.PlatformError(
                f"{under_test.name}'s capabilities are wrong: {'; '.join(errors)}"
            )
        self._benchmark = Benchmark(under_test)
        available = all_cases(under_test.capabilities)
        self._suite_size = len(available)
        self._waivers = read_waivers(options.waivers, available) if options.waivers else {}
        # These come after the waivers, whose wildcards must cover the same cases in every run.
        if options.timed:
            available = [*available, *self._benchmark.cases()]
        self.cases = options.shard.take(_select_cases(available, options))

    def run(self, on_case_start: Callable[[str], None] = lambda _: None) -> Report:
        """Runs the cases, and calls `on_case_start` with the id of each."""
        report = self._empty_report()
        results = []
        gc.freeze()  # each engine collects garbage as it closes, which would walk all of torch
        with stack_dump_on_crash(), _log_errors_only():
            for case in self.cases:
                on_case_start(case.id)
                result = call_in_named_frame(f"case {case.id}", partial(self._run_case, case))
                results.append(result)
                if self._options.stop_at_failure and result.outcome == "failed":
                    break
        return replace(report, cases=results, perf=self._benchmark.table())

    def _run_case(self, case: Case) -> Result:
        result = evaluate(self._under_test, case, self._options.seed, self._options.timed)
        if case.id in self._waivers:
            result = apply_waiver(result, self._waivers[case.id])
        return replace(result, repeat=self._repeat_command(case))

    def _repeat_command(self, case: Case) -> str:
        """The shell command that runs a case alone, with the same inputs."""
        under_test = self._under_test
        command = ["manyrail", "conformance", "--platform", under_test.name]
        if under_test.emulate:
            command.append("--emulate")
        for name in under_test.kernel_plugins:
            command += ["--kernels", name]
        for key, value in under_test.options.items():
            command += ["--platform-option", f"{key}={value}"]
        for setting, value in under_test.scheduling_settings.items():
            command += ["--" + setting.replace("_", "-"), value]
        if case.id in self._waivers:
            command += ["--waivers", str(self._options.waivers)]
        if _is_perf(case.id):
            command.append("--perf")
        if self._options.seed:
            command += ["--seed", str(self._options.seed)]
        return shlex.join([*command, "--case", case.id])

    def _empty_report(self) -> Report:
        under_test = self._under_test
        capabilities = under_test.capabilities
        plugin_versions = {
            entry_point.dist.name: entry_point.dist.version
            for entry_point in under_test.entry_points()
            if entry_point.dist
        }
        versions = {
            "manyrail": manyrail.__version__,
            "contract": str(sdk.CONTRACT_VERSION),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
        }
        return Report(
            platform=under_test.name,
            device=under_test.platform.describe(),
            emulated=bool(under_test.platform.emulated),
            scope=self._options.scope,
            suite_size=self._suite_size,
            seed=self._options.seed,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            options=under_test.options,
            kernel_plugins=under_test.kernel_plugins,
            scheduling=under_test.scheduling_settings,
            versions=plugin_versions | versions,
            capabilities=asdict(capabilities) | {"limits": capabilities.limits.declared()},
            cases=[],
        )


def _select_cases(cases: list[Case], options: RunOptions) -> list[Case]:
    selected_ids = set()
    for pattern in options.patterns or ["*"]:
        matches = match_cases(cases, pattern)
        if _is_perf(pattern) and not options.timed:
            raise SettingsError(f"--case {pattern} needs --perf")
        if not matches:
            raise unknown_name_error("case", pattern, _id_prefixes(cases))
        if options.quick:
            matches = [case for case in matches if case.quick]
        if not matches:
            raise SettingsError(f"--quick leaves out every case of {pattern}")
        if options.no_large:
            matches = [case for case in matches if not case.large] or matches
        selected_ids |= {case.id for case in matches}
    return [case for case in cases if case.id in selected_ids]


def _is_perf(case_id: str) -> bool:
    return case_id.partition("/")[0] == PERF_LEVEL


def _id_prefixes(cases: list[Case]) -> set[str]:
    """Everything that `--case` takes without a wildcard: `ops`, `ops/norm`, and so on."""
    prefixes = set()
    for case in cases:
        parts = case.id.split("/")
        prefixes |= {"/".join(parts[:end]) for end in range(1, len(parts) + 1)}
    return prefixes


@contextmanager
def _log_errors_only() -> Iterator[None]:
    """Quiets the engine. What it would log, such as who declined an op, is in the results."""
    logger = logging.getLogger("manyrail")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
