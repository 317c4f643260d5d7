"""Cuts a long run into shards, and merges their reports. Imports no torch."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from manyrail.sdk.errors import SettingsError
from manyrail_conformance.report import Report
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
            values = getattr(report, name), getattr(last, name)
            if values[0] != values[1]:
                raise SettingsError(
                    f"the reports differ in {name}: {values[0]!r} and {values[1]!r}"
                )
    results = {result.id: result for report in reports for result in report.cases}
    num_cases = sum(result.level != PERF_LEVEL for result in results.values())
    is_full = {report.suite_size for report in reports} == {num_cases}
    return replace(
        last,
        scope="full" if is_full else "partial",
        perf=next((report.perf for report in reversed(reports) if report.perf), None),
        cases=list(results.values()),
    )
