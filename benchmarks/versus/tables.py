"""The results as Markdown, each beside its target."""

from collections.abc import Iterable, Iterator
from statistics import median

from benchmarks.versus import plan
from benchmarks.versus.overheads import GREEDY, TOP_P
from benchmarks.versus.results import Results, Row

START, END = "<!-- make bench: start -->", "<!-- make bench: end -->"
Cells = list[str]


def render(results: Results) -> str:
    rows = _in_order(results)
    sections = [
        _conditions(results),
        _table(
            "Weights | Workload | Manyrail | llama.cpp | OpenVINO | Limit | Our share of it",
            "---|---|---:|---:|---:|---:|---:",
            (_speeds(results, row) for row in rows),
        ),
        _table(
            "Weights | Workload | Peer | Ratio | Range over turns | Target | Met",
            "---|---|---|---:|---|---:|---",
            (_ratio(row, peer) for peer in plan.PEERS for row in rows if peer in row.speeds),
        ),
        _table(
            "Measurement | Result | Target | Met",
            "---|---:|---|---",
            [*_shares(results), *_overheads(results)],
        ),
    ]
    return "\n\n".join(filter(None, sections))


def splice(page: str, text: str) -> str:
    """The page, with `text` in place of what lay between its markers."""
    before, _, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"the page needs a line {START} and, after it, a line {END}")
    return f"{before}{START}\n\n{text}\n\n{END}{after}"


def _in_order(results: Results) -> list[Row]:
    found = (results.row(p, workload.name) for p in plan.PRECISIONS for workload in plan.WORKLOADS)
    return [row for row in found if row]


def _conditions(results: Results) -> str:
    conditions = results.conditions
    lines = [f"{conditions.model} on {conditions.processor}. Threads: {conditions.threads}."]
    if results.rows:
        peaks = results.peaks()
        lines.append(
            f"Peaks: {peaks.read_bytes / 1e9:.1f} GB/s of reads, {peaks.float_ops / 1e9:.0f} "
            f"GFLOP/s of float32 and {peaks.int8_ops / 1e9:.0f} GOP/s of int8."
        )
    if conditions.shrink > 1:
        lines.append(f"**Only a rehearsal: the workloads were shrunk {conditions.shrink} times.**")
    return "\n".join(lines)


def _speeds(results: Results, row: Row) -> Cells:
    engines, limit = (plan.MANYRAIL, *plan.PEERS), results.limit(row)
    speeds = [_speed(row.speed(engine)) if engine in row.speeds else "" for engine in engines]
    return [*_names(row), *speeds, _speed(limit), f"{row.speed() / limit:.0%}"]


def _ratio(row: Row, peer: str) -> Cells:
    ratio = row.speed() / row.speed(peer)
    turns = [a / b for a, b in zip(row.speeds[plan.MANYRAIL], row.speeds[peer], strict=True)]
    target = plan.RATIO_TARGETS.get((row.precision, row.workload.name), {}).get(peer)
    return [
        *_names(row),
        f"{peer}, {row.settings[peer]}",
        f"**{ratio:.2f}x**",
        f"{min(turns):.2f} to {max(turns):.2f}",
        *([f"{target:.1f}x", _met(ratio >= target)] if target else ["", ""]),
    ]


def _shares(results: Results) -> Iterator[Cells]:
    for (precision, workload), (target, limit) in plan.SHARE_TARGETS.items():
        if row := results.row(precision, workload):
            share = row.speed() / results.limit(row)
            title = f"{precision} `{workload}`, as a share of {limit}"
            yield [title, f"{share:.1%}", f"at least {target:.0%}", _met(share >= target)]


def _overheads(results: Results) -> Iterator[Cells]:
    if results.python_shares:
        share, most = median(results.python_shares), plan.MOST_PYTHON_SHARE
        title = "Python's share of a `decode` step"
        yield [title, f"{share:.1%}", f"under {most:.0%}", _met(share < most)]
    if speeds := results.sampling:
        ratio, least = median(speeds[TOP_P]) / median(speeds[GREEDY]), plan.LEAST_TOP_P_RATIO
        title = "`decode` with top-p, beside greedy"
        yield [title, f"{ratio:.2f}x", f"at least {least:.2f}x", _met(ratio >= least)]
    for precision, memory in results.memory.items():
        parts = (memory.weights, memory.cache, plan.SPARE_MEMORY_BYTES)
        weights, cache, spare = (f"{part / 2**20:,.0f}" for part in parts)
        yield [
            f"{precision} `crowd`, resident memory",
            f"{memory.resident / 2**20:,.0f} MiB",
            f"at most {sum(parts) / 2**20:,.0f}: {weights} of weights + {cache} of cache + {spare}",
            _met(memory.resident <= sum(parts)),
        ]


def _table(heading: str, alignment: str, rows: Iterable[Cells]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    return "\n".join([f"| {heading} |", f"|{alignment}|", *lines]) if lines else ""


def _names(row: Row) -> Cells:
    return [row.precision, f"`{row.workload.name}`"]


def _speed(speed: float) -> str:
    return f"{speed:,.{0 if round(speed, 1) >= 100 else 1}f}"


def _met(met: bool) -> str:
    return "yes" if met else "**no**"
