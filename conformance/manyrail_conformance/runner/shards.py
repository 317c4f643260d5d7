"""Cuts a long run into shards, and merges their reports. Imports no torch."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from manyrail.sdk.errors import SettingsError
from manyrail_conformance.report import Report, Result
from manyrail_conformance.timings import LEVEL as PERF_LEVEL

T = TypeVar("T")

_SAME_IN_EVERY_PART = (
    "platform",
    "device",
    "emulated",
    "seed",
    "options",
    "kernel_plugins",
    "scheduling",
    "versions",
    "capabilities",
)


class Shard(NamedTuple):
    """Every `total`th case, from the one numbered `number`, so that shards take about as long."""

    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d+)/(\d+)", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise SettingsError(f"--shard is {text!r}; it must be I/N, with I from 1 to N")
        return cls(int(match[1]), int(match[2]))

    def take(self, cases: list[T]) -> list[T]:
        if self.number > len(cases):
            raise SettingsError(
                f"--shard {self.number}/{self.total} gets none of {len(cases)} cases"
            )
        return cases[self.number - 1 :: self.total]


WHOLE = Shard(1, 1)


def merge_reports(reports: Sequence[Report]) -> Report:
    """One report of all their cases, each with its last result. It is full if none is missing."""
    last = reports[-1]
    for report in reports:
        for name in _SAME_IN_EVERY_PART:
            _check_same(name, getattr(report, name), getattr(last, name))
    results: dict[str, Result] = {}
    for result in (result for report in reports for result in report.cases):
        if not (result.lacked_memory and result.id in results):  # or it would hide a failure
            results[result.id] = result
    num_cases = sum(result.level != PERF_LEVEL for result in results.values())
    is_full = {report.suite_size for report in reports} == {num_cases}
    return replace(
        last,
        scope="full" if is_full else "partial",
        perf=next((report.perf for report in reversed(reports) if report.perf), None),
        cases=list(results.values()),
    )


def _check_same(name: str, first: object, second: object) -> None:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            _check_same(f"{name}.{key}", first.get(key), second.get(key))
    elif first != second:
        raise SettingsError(f"the reports differ in {name}: {first!r} and {second!r}")
