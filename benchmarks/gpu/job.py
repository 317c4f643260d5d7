"""What the lane tells a part, and how the part answers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Results = dict[str, dict[str, Any]]
"""By section of the report, and then by name."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """One part's settings."""

    platform: str
    emulated: bool
    cases: list[str]
    report_stem: Path
    """The path of the reports, without a suffix."""
    engine_kernel_cache: Path
    """Empty when the lane starts, so that its first engine starts cold."""
    results_file: Path
    deadline: float
    """By `time.monotonic()`. The part is killed then."""

    def report_path(self, suffix: str) -> Path:
        return self.report_stem.with_name(self.report_stem.name + suffix)

    def record(self, section: str, results: dict[str, Any]) -> None:
        """Appends results to the file at once, so that they outlast a crash."""
        with self.results_file.open("a") as file:
            file.write(json.dumps([section, results]) + "\n")

    def record_check(self, name: str, passed: bool | None, detail: str) -> None:
        """`passed` is None if the check could not be made, or promises nothing."""
        self.record("checks", {name: {"passed": passed, "detail": detail}})

    def read_results(self) -> Results:
        text = self.results_file.read_text() if self.results_file.exists() else ""
        results: Results = {}
        for line in text.split("\n")[:-1]:  # the last is empty, or was cut short by a kill
            section, values = json.loads(line)
            results.setdefault(section, {}).update(values)
        return results
