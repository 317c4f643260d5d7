"""A benchmark's results, as tables and as JSON."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

import manyrail
from manyrail.bench.metrics import Metrics
from manyrail.sdk.errors import SettingsError
from manyrail.utils.files import replace_atomically, reporting_write_errors

FORMAT_VERSION = 1

LATENCY_TITLES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End to end",
    "send_delay": "Wait to be sent",
    "batch": "One batch",
}
_TOTAL_TITLES = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration": "Duration, s",
    "max_concurrent_requests": "Most requests in flight",
    "total_input_tokens": "Input tokens",
    "total_cached_tokens": "  of which cached",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "request_goodput": "Goodput, requests/s",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "Total tokens/s",
}
_MAX_ERRORS_SHOWN = 5


@dataclass
class Report:
    """A benchmark's settings, and the metrics of each of its runs."""

    benchmark: str
    settings: dict[str, Any]
    runs: list[Metrics] = field(default_factory=list)
    date: datetime = field(default_factory=lambda: datetime.now(UTC))

    def to_json(self) -> str:
        content = {
            "format_version": FORMAT_VERSION,
            "manyrail_version": manyrail.__version__,
            "benchmark": self.benchmark,
            "date": self.date.isoformat(timespec="seconds"),
            "settings": self.settings,
            "runs": self.runs,
        }
        return json.dumps(content, indent=2, allow_nan=False) + "\n"

    def save(self, path: Path) -> None:
        """Saves the report as JSON. A failed write leaves the runs that were saved before."""
        content = self.to_json().encode()
        with reporting_write_errors(path):
            if _can_replace(path):
                with replace_atomically(path) as file:
                    file.write(content)
            else:
                path.write_bytes(content)


def _can_replace(path: Path) -> bool:
    """Whether `path` is a file that a rename can replace.

    A new file, a device, a bind-mounted file and a file in a read-only folder are not.
    """
    folder = path.resolve().parent
    is_on_same_device = path.is_file() and path.stat().st_dev == folder.stat().st_dev
    return is_on_same_device and os.access(folder, os.W_OK)


def ensure_writable(path: Path) -> None:
    """Makes the folder, and checks before a run that its results can be saved there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"cannot make the folder {path.parent}: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        cause = "it is a folder" if path.is_dir() else "permission denied"
        raise SettingsError(f"cannot write {path}: {cause}")


def format_rate(run: Metrics) -> str:
    return "inf" if run["request_rate"] is None else f"{run['request_rate']:g}"


def print_run(run: Metrics, console: Console, latency_names: Collection[str] = ()) -> None:
    """Prints a run's totals, its latencies (those named, or else all) and its commonest errors."""
    heading = f"Rate {format_rate(run)}" if "request_rate" in run else "Totals"
    rows = [(title, run[key]) for key, title in _TOTAL_TITLES.items() if run.get(key) is not None]
    console.print(_make_table([heading, ""], rows))
    _print_latencies(run, console, latency_names or LATENCY_TITLES)
    _print_errors(run, console)


def _print_latencies(run: Metrics, console: Console, names: Collection[str]) -> None:
    latencies = run.get("latency_ms", {})
    summaries = {name: summary for name, summary in latencies.items() if summary and name in names}
    if not summaries:
        return
    statistic_names = list(next(iter(summaries.values())))
    rows = [(LATENCY_TITLES[name], *summary.values()) for name, summary in summaries.items()]
    console.print(_make_table(["Latency, ms", *statistic_names], rows))


def _print_errors(run: Metrics, console: Console) -> None:
    errors = list(run["errors"].items())
    for message, count in errors[:_MAX_ERRORS_SHOWN]:
        console.print(f"{count} failed: {message}", soft_wrap=True)
    num_others = sum(count for _, count in errors[_MAX_ERRORS_SHOWN:])
    if num_others:
        console.print(f"{num_others} failed for other reasons, which the JSON lists")


def print_sweep(runs: list[Metrics], console: Console) -> None:
    """Prints one row for each request rate."""
    titles = ["Rate", "Failed", "Req/s", "Goodput", "Tokens/s", "TTFT", "TPOT", "E2E"]
    rows = [
        (
            format_rate(run),
            run["failed"],
            run["request_throughput"],
            run["request_goodput"],
            run["output_throughput"],
            _median_ms(run, "ttft"),
            _median_ms(run, "tpot"),
            _median_ms(run, "e2el"),
        )
        for run in runs
    ]
    table = _make_table(titles, rows)
    table.caption = "Latencies are medians, in ms."
    console.print(table)


def _median_ms(run: Metrics, latency_name: str) -> float | None:
    summary = run["latency_ms"][latency_name]
    return summary["median"] if summary else None


def _make_table(titles: list[str], rows: list[Any]) -> Table:
    table = Table(titles[0], box=box.SIMPLE_HEAD)
    for title in titles[1:]:
        table.add_column(title, justify="right", overflow="fold")
    for name, *values in rows:
        table.add_row(name, *map(_format_cell, values))
    return table


def _format_cell(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.2f}"
