"""Shows a run in a terminal.

Everything goes through `Text`, so that a plugin's messages are never taken for rich's markup.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from manyrail.utils.terminal import printable
from manyrail_conformance.report import ProvedSize, Report, format_margin, format_size
from manyrail_conformance.timings import COLUMNS, LEGEND, SpeedTable

_STYLES = {"passed": "green", "failed": "bold red", "fallback": "yellow", "waived": "magenta"}
_MAX_FAILURES_SHOWN = 20


@contextmanager
def progress_bar(total: int, verbose: bool) -> Iterator[Callable[[str], None]]:
    """Shows progress on stderr. Yields a function to call with each case's id before it starts."""
    console = Console(stderr=True)
    if verbose:
        yield lambda case_id: console.print(Text(case_id), soft_wrap=True)
        return
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda case_id: bar.update(task, advance=1, description=case_id)


def print_report(report: Report) -> None:
    console = Console(highlight=False)
    console.print(Text(printable(f"{report.title}: {report.device} ({report.ran_on})"), "bold"))
    console.print(_table(report), "")
    if proved := report.proved():
        console.print(_sizes_table(proved), "")
    if report.perf:
        _print_speed(console, report.perf)
    for line in _details(report):
        line.plain = printable(line.plain)
        console.print(line, soft_wrap=True)  # a command must survive being copied
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report.summary.items())
    style = _STYLES["failed" if report.summary["failed"] else "passed"]
    console.print(Text(f"{counts} ({report.scope} run)", style), soft_wrap=True)


def _table(report: Report) -> Table:
    groups = report.groups()
    timed = any(group.speedup for group in groups)
    table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("", "supplier", "outcomes"):
        table.add_column(heading, overflow="fold")
    table.add_column("least margin", justify="right")
    if timed:
        table.add_column("vs reference", justify="right")
    for group in groups:
        counts = [
            Text(f"{count} {outcome}", _STYLES.get(outcome, ""))
            for outcome, count in group.counts.items()
            if count
        ]
        numbers = [format_margin(group.min_margin)]
        if timed:
            numbers.append(f"{group.speedup:.2f}x" if group.speedup else "")
        table.add_row(
            Text(group.name), Text(printable(group.suppliers)), Text(", ").join(counts), *numbers
        )
    return table


def _sizes_table(proved: list[ProvedSize]) -> Table:
    table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("", no_wrap=True)
    table.add_column("largest proved", justify="right", no_wrap=True)
    table.add_column("by op", overflow="fold")
    for each in proved:
        table.add_row(Text(each.axis), format_size(each.largest), Text(each.describe_ops()))
    return table


def _print_speed(console: Console, speed: SpeedTable) -> None:
    for heading, timings in speed.by_step().items():
        table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, column in enumerate(COLUMNS):
            table.add_column(column, justify="left" if index < 3 else "right", overflow="fold")
        for timing in timings:
            cells = [Text(printable(cell)) for cell in timing.cells()]
            table.add_row(*cells, style=_STYLES["fallback"] if timing.fallback else "")
        console.print(Text(heading, "bold"), table, "")
    console.print(Text(LEGEND, "dim"))
    lines = [f"Measured: {speed.peaks}", *(f"Fallback: {each}" for each in speed.fallbacks())]
    if ops := speed.write_next():
        lines.append(f"Write next: {ops}")
    console.print(*(Text(printable(line)) for line in lines), "", sep="\n", soft_wrap=True)


def _details(report: Report) -> Iterator[Text]:
    """The lines below the tables: what was not proved, fallbacks, waived cases and failures."""
    for limit in report.unreached_limits():
        yield Text.assemble(("UNPROVED ", _STYLES["fallback"]), str(limit))
    for result in report.cases:
        if result.lacked_memory:
            yield Text.assemble(("SKIPPED ", _STYLES["fallback"]), f"{result.id}: {result.detail}")
    reasons = Counter(result.detail for result in report.cases if result.outcome == "fallback")
    for reason, count in reasons.items():
        yield Text.assemble(("FALLBACK ", _STYLES["fallback"]), f"{reason} ({count} cases)")
    for result in report.cases:
        if result.outcome == "waived":
            yield Text.assemble(("WAIVED ", _STYLES["waived"]), f"{result.id}: {result.detail}")
    failures = [result for result in report.cases if result.outcome == "failed"]
    for result in failures[:_MAX_FAILURES_SHOWN]:
        yield Text.assemble(("FAILED ", _STYLES["failed"]), (result.id, "bold"))
        yield Text(f"  {result.about}", "dim")
        if result.traceback and len(report.cases) == 1:
            yield Text(result.traceback.rstrip())
        yield Text(f"  {result.detail}\n  {result.repeat}")
    for result in failures[_MAX_FAILURES_SHOWN:]:
        yield Text.assemble(("FAILED ", _STYLES["failed"]), result.repeat)
