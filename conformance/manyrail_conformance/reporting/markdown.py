"""Renders several reports side by side, as a Markdown table."""

import re
from collections.abc import Sequence

from manyrail.utils.terminal import printable
from manyrail_conformance.report import OUTCOMES, Report, ResultGroup, format_size

# An underscore inside a word is no markup, and stays readable.
_MARKUP = re.compile(r"([\\`*\[\]<>|&~]|\b_|_\b)")


def render_comparison(reports: Sequence[Report]) -> str:
    """A table with a column for each report, and a row for each op and each proved size."""
    rows: dict[str, list[str]] = {
        "": [_heading(report) for report in reports],
        "Device": [report.device for report in reports],
        "Ran on": [report.ran_on for report in reports],
        "Run": [report.scope for report in reports],
        "Manyrail": [report.versions.get("manyrail", "") for report in reports],
        "torch": [report.versions.get("torch", "") for report in reports],
    }
    for outcome in OUTCOMES:
        rows[outcome.capitalize()] = [str(report.summary[outcome]) for report in reports]
    for column, report in enumerate(reports):
        for group in report.groups():
            cells = rows.setdefault(group.name, ["not run" for _ in reports])
            cells[column] = _summarize(group)
    for column, report in enumerate(reports):
        for proved in report.proved():
            cells = rows.setdefault(f"Largest {proved.axis}", ["none" for _ in reports])
            cells[column] = f"{format_size(proved.largest)} ({proved.describe_ops()})"
    unreached = ["; ".join(map(str, report.unreached_limits())) for report in reports]
    if any(unreached):
        rows["Unproved limits"] = unreached
    speeds = [report.perf for report in reports]
    if any(speeds):
        rows["Measured"] = [str(speed.peaks) if speed else "not run" for speed in speeds]
        rows["Write next"] = [speed.write_next() if speed else "not run" for speed in speeds]

    lines = [_table_row([name, *cells]) for name, cells in rows.items()]
    lines.insert(1, "|---" * (len(reports) + 1) + "|")
    return "\n".join(lines) + "\n"


def _heading(report: Report) -> str:
    options = ", ".join(f"{key}={value}" for key, value in report.options.items())
    return f"{report.title} ({options})" if options else report.title


def _summarize(group: ResultGroup) -> str:
    """The outcome that all of a group's supported cases share, or else the count of each."""
    counts = {
        outcome: count
        for outcome, count in group.counts.items()
        if count and outcome != "unsupported"
    }
    if len(counts) > 1:
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    return next(iter(counts), "unsupported")


def _table_row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(_escape(cell) for cell in cells) + " |"


def _escape(cell: object) -> str:
    one_line = " ".join(str(cell).split())
    return _MARKUP.sub(r"\\\1", printable(one_line))
