"""The results as Markdown: one section for each processor and model."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.versus import plan
from benchmarks.versus.overheads import GREEDY, TOP_P
from benchmarks.versus.results import Results, Row

END = "<!-- make bench: end -->"
NEW_SECTIONS = "<!-- make bench: new sections go here -->"
Cells = list[str]


def title(results: Results) -> str:
    return f"### {Path(results.conditions.model).name} on {results.conditions.processor}"


def render(results: Results) -> str:
    rows = _in_order(results)
    peers = [peer for peer in plan.PEERS if any(peer in row.speeds for row in rows)]
    headings = ["Weights", "Workload", "Tokens a second", "Share of the limit"]
    sections = [
        title(results),
        _conditions(results),
        _table(
            [*headings, *(f"Beside {peer}" for peer in peers)],
            (_speeds(results, row, peers) for row in rows),
        ),
        _table(["Overhead", "Result"], _overheads(results)),
    ]
    return "\n\n".join(filter(None, sections))


def splice(page: str, results: Results) -> str:
    """The page, with these results in place of those for the same processor and model."""
    section = f"{render(results)}\n\n{END}"
    before, found, rest = page.partition(f"{title(results)}\n")
    _, end, after = rest.partition(END)
    if found and end:
        return before + section + after
    if found or NEW_SECTIONS not in page:
        raise SystemExit(f"the page needs a line {END if found else NEW_SECTIONS}")
    return page.replace(NEW_SECTIONS, f"{section}\n\n{NEW_SECTIONS}")


def _in_order(results: Results) -> list[Row]:
    found = (results.row(p, workload.name) for p in plan.PRECISIONS for workload in plan.WORKLOADS)
    return [row for row in found if row]


def _conditions(results: Results) -> str:
    conditions = results.conditions
    lines = [f"Threads: {conditions.threads}."]
    if results.rows:
        peaks = results.peaks()
        lines.append(
            f"Peaks: {peaks.read_bytes / 1e9:.1f} GB/s of reads, "
            f"{peaks.sixteen_bit_ops / 1e9:,.0f} GFLOP/s on 16-bit weights and "
            f"{peaks.int8_ops / 1e9:,.0f} GOP/s of int8."
        )
    if conditions.shrink > 1:
        lines.append(f"**Only a rehearsal: the workloads were shrunk {conditions.shrink} times.**")
    return " ".join(lines)


def _speeds(results: Results, row: Row, peers: list[str]) -> Cells:
    share = row.speed() / results.limit(row)
    ratios = [_ratio(row, peer) if peer in row.speeds else "" for peer in peers]
    return [row.precision, f"`{row.workload.name}`", _speed(row.speed()), f"{share:.0%}", *ratios]


def _ratio(row: Row, peer: str) -> str:
    ratio = row.speed() / row.speed(peer)
    turns = [a / b for a, b in zip(row.speeds[plan.MANYRAIL], row.speeds[peer], strict=True)]
    return f"**{ratio:.2f}x** ({min(turns):.2f} to {max(turns):.2f}; {row.settings[peer]})"


def _overheads(results: Results) -> Iterator[Cells]:
    if results.python_shares:
        yield ["Python's share of a `decode` step", f"{median(results.python_shares):.1%}"]
    if speeds := results.sampling:
        ratio = median(speeds[TOP_P]) / median(speeds[GREEDY])
        yield ["`decode` with top-p, beside greedy", f"{ratio:.2f}x"]
    for precision, memory in results.memory.items():
        parts = (memory.resident, memory.weights, memory.cache)
        resident, weights, cache = (f"{part / 2**20:,.0f}" for part in parts)
        yield [
            f"{precision} `crowd`, resident memory",
            f"{resident} MiB, with {weights} of weights and {cache} of cache",
        ]


def _table(headings: Cells, rows: Iterable[Cells]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    rule = "|---" * len(headings) + "|"
    return "\n".join([lines[0], rule, *lines[1:]]) if lines[1:] else ""


def _speed(speed: float) -> str:
    return f"{speed:,.{0 if round(speed, 1) >= 100 else 1}f}"
