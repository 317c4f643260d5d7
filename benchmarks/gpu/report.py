"""The lane's report: how each part ended, and each figure beside its baseline."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.job import Results
from benchmarks.gpu.summary import render_summary

FORMAT = 2


class Comparison(NamedTuple):
    """A speed that the lane reports as a ratio."""

    name: str
    peer: str
    """The name of the baseline that it is divided by."""
    unit: str


COMPARISONS = (
    Comparison("decode_attention", "copy_bandwidth", "GB/s"),
    Comparison("prefill_attention", "flash_sdpa", "TFLOP/s"),
    Comparison("single_stream", "bandwidth_limit", "tokens/s"),
    Comparison("mixed_requests", "transformers", "tokens/s"),
    Comparison("mixed_requests", "mixed_requests_vendor_matmul", "tokens/s"),
    Comparison("single_stream", "single_stream_vendor_matmul", "tokens/s"),
    Comparison("single_stream", "single_stream_eager", "tokens/s"),
)
_TIMED_SECTIONS = ("speeds", "start_up", "profiles", "sweep")
_SECTIONS = ("machine", "shape", "conformance", "checks", *_TIMED_SECTIONS)


class LaneReport:
    """The JSON file and its summary, saved at the start and after each part.

    Of whatever an emulated run timed, only the name is kept.
    """

    def __init__(self, stem: Path, platform: str, emulated: bool) -> None:
        self._stem = stem
        self._header = {
            "format": FORMAT,
            "platform": platform,
            "emulated": emulated,
            "weights": "random",
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        self._parts: dict[str, dict[str, Any]] = {}
        self._results: Results = {section: {} for section in _SECTIONS}
        self._save()

    def add(self, part: str, results: Results, failure: str | None, seconds: float) -> None:
        failure = results.get("part", {}).get("failure", failure)
        self._parts[part] = {"failure": failure, "seconds": round(seconds)}
        for section, kept in self._results.items():
            values = results.get(section, {})
            is_meaningless = self._header["emulated"] and section in _TIMED_SECTIONS
            kept.update(dict.fromkeys(values) if is_meaningless else values)
        self._save()

    @property
    def failed(self) -> bool:
        return (
            any(part["failure"] for part in self._parts.values())
            or any(check["passed"] is False for check in self._results["checks"].values())
            or bool(self._results["conformance"].get("failures"))
        )

    def render(self) -> str:
        return render_summary(self._content())

    def _compare(self, row: Comparison) -> dict[str, Any]:
        speeds = self._results["speeds"]
        value = speeds.get(row.name)
        baseline = speeds.get(row.peer)
        return row._asdict() | {
            "ran": row.name in speeds and row.peer in speeds,
            "value": value,
            "peer_value": baseline,
            "ratio": value / baseline if value and baseline else None,
        }

    def _content(self) -> dict[str, Any]:
        comparisons = [self._compare(row) for row in COMPARISONS]
        return self._header | {"parts": self._parts, "comparisons": comparisons} | self._results

    def _save(self) -> None:
        Path(f"{self._stem}-lane.json").write_text(json.dumps(self._content(), indent=1) + "\n")
        Path(f"{self._stem}.md").write_text(self.render(), "utf-8", "backslashreplace")
