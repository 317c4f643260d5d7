"""The lane's report as one page of Markdown."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

_MAX_FAILURES = 20
_MAX_KERNELS = 6
_MAX_CELL = 160
_MAX_KERNEL_NAME = 60


def render_summary(report: dict[str, Any]) -> str:
    """`report` is the content of the lane's JSON file."""
    sections: dict[str, tuple[str, Callable[[Any], str]]] = {
        "machine": ("Machine", _machine),
        "profiles": ("Time on the device", _profiles),
        "sweep": ("Launch table", _sweep),
        "start_up": ("Start-up", _start_up),
        "conformance": ("Conformance", _conformance),
        "checks": ("The whole model", _checks),
        "comparisons": ("Speed", _comparisons),
        "parts": ("Parts", _parts),
    }
    blocks = [f"# `{report['platform']}`, {report['created'][:10]}", _evidence(report)]
    for key, (title, render) in sections.items():
        content = report[key]
        if not content:
            continue
        is_rehearsed = isinstance(content, dict) and None in content.values()
        body = f"Rehearsed: {', '.join(content)}." if is_rehearsed else render(content)
        blocks += [f"## {title}", body]
    return "\n\n".join(blocks) + "\n"


def _evidence(report: dict[str, Any]) -> str:
    if not report["machine"]:
        return "No device was opened."
    if report["emulated"]:
        return "**EMULATED**, on a tiny model with random weights, so there are no speeds."
    return "Run on real hardware, with random weights. The model has Llama-3-8B's shape."


def _machine(machine: dict[str, str]) -> str:
    return _table(("Of", "Found"), machine.items())


def _parts(parts: dict[str, Any]) -> str:
    rows = [(name, part["seconds"], part["failure"] or "done") for name, part in parts.items()]
    return _table(("Part", "Seconds", "Ended"), rows)


def _conformance(suite: dict[str, Any]) -> str:
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in suite["outcomes"].items())
    text = (
        f"{counts}. Not run: {suite['not_run']:,}, of which {suite['required_not_run']:,} required."
    )
    failures = list(suite["failures"].items())
    if failures:
        text += "\n\n" + _table(("Case", "Failure"), failures[:_MAX_FAILURES])
    if len(failures) > _MAX_FAILURES:
        text += f"\n\nThe JSON file has {len(failures) - _MAX_FAILURES:,} more."
    return text


def _checks(checks: dict[str, Any]) -> str:
    words = {True: "passed", False: "**failed**", None: "not shown"}
    rows = [(name, words[check["passed"]], check["detail"]) for name, check in checks.items()]
    return _table(("Check", "Outcome", "Detail"), rows)


def _comparisons(comparisons: Sequence[dict[str, Any]]) -> str:
    def figure(value: float | None, unit: str) -> str:
        return f"{value:,.1f} {unit}" if value else ""

    def ratio(row: dict[str, Any]) -> str:
        if row["ratio"] is not None:
            return f"{row['ratio']:.2f}"
        return "rehearsed" if row["ran"] else "not measured"

    rows = [
        (
            row["name"],
            figure(row["value"], row["unit"]),
            row["peer"],
            figure(row["peer_value"], row["unit"]),
            ratio(row),
        )
        for row in comparisons
    ]
    return _table(("Workload", "Speed", "Beside", "Its speed", "Ratio"), rows)


def _start_up(starts: dict[str, Any]) -> str:
    rows = [
        (
            name,
            f"{start['kernels_on_disk']} ({'warm' if start['kernels_on_disk'] else 'cold'})",
            f"{start['seconds']:.1f}",
            start["kernels_compiled"],
            start.get("kernels_compiled_later", ""),
        )
        for name, start in starts.items()
    ]
    headings = ("Engine", "Kernels on disk", "Seconds", "Compiled at start", "Compiled later")
    return _table(headings, rows)


def _profiles(profiles: dict[str, Any]) -> str:
    blocks = []
    for name, profile in profiles.items():
        rows = [
            (
                f"`{kernel['name'].removeprefix('void ')[:_MAX_KERNEL_NAME]}`",
                f"{kernel['calls_per_step']:,.1f}",
                f"{kernel['microseconds_per_step']:,.1f}",
                f"{kernel['share']:.1%}",
            )
            for kernel in profile["kernels"][:_MAX_KERNELS]
        ]
        blocks += [
            f"`{name}`: {profile['steps']:,} x {profile['microseconds_per_step']:,.0f} µs, "
            f"idle for {profile['idle_share']:.1%}.",
            _table(("Kernel", "Calls a step", "µs a step", "Share"), rows),
        ]
    return "\n\n".join(blocks)


def _sweep(climbs: dict[str, Any]) -> str:
    lines = []
    for entry, climb in climbs.items():
        ending = "converged" if climb["converged"] else "cut short"
        counts = f"{len(climb['seconds'])} timed, {len(climb['rejected'])} rejected"
        lines.append(f"# {entry}: {counts}, {ending}")
        if climb["winner"] == climb["table"]:
            lines.append("# None clearly beat the table's own.")
        elif climb["speedups"]:
            gains = ", ".join(f"{shape}: {gain:.2f}x" for shape, gain in climb["speedups"].items())
            lines.append(f"# {gains}")
        if climb["winner"]:
            lines.append(climb["winner"])
    return "\n".join(["```python", *lines, "```"])


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _cell(value: object) -> str:
    return str(value).strip().partition("\n")[0][:_MAX_CELL].replace("|", "\\|")
