"""Renders results as Markdown, with one section for each processor."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from benchmarks.versus.engines import MANYRAIL, PEERS
from benchmarks.versus.overheads import GREEDY, TOP_P
from benchmarks.versus.precisions import PRECISIONS, WORKLOADS
from benchmarks.versus.profile import PARTS
from benchmarks.versus.results import Results, Row

END_MARKER = "<!-- make bench: end -->"
NEW_SECTIONS_MARKER = "<!-- make bench: new sections go here -->"
_MIB = 2**20

Cells = list[str]

_SPEED_HEADINGS = [
    "Weights",
    "Workload",
    "Tokens/s",
    "Of roofline",
    *(f"vs. {peer}" for peer in PEERS),
    "Profile",
]
_CONDITION_HEADINGS = ["Threads", "GB/s of reads", "GFLOP/s on 16-bit weights", "GOP/s of int8"]
_OVERHEAD_HEADINGS = ["Overhead", "Result"]


def title(results: Results) -> str:
    return f"### {results.conditions.processor}"


def render(results: Results, old_section: str = "") -> str:
    """A processor's section: the speeds, the conditions and the overheads.

    Each is a table whose lines start with a model. Those of other models in `old_section` stay.
    """
    model = Path(results.conditions.model).name
    speeds = [_speed_cells(results, row) for row in _rows_in_order(results)]
    tables = (
        (_SPEED_HEADINGS, speeds),
        (_CONDITION_HEADINGS, [_condition_cells(results)] if speeds else []),
        (_OVERHEAD_HEADINGS, list(_overhead_cells(results))),
    )
    blocks = [title(results)]
    for headings, rows in tables:
        heading = _table_line(["Model", *headings])
        old_lines = _lines_under(heading, old_section)
        lines = [line for line in old_lines if not line.startswith(f"| {model} |")]
        lines += [_table_line([model, *cells]) for cells in rows]
        if lines:
            blocks.append("\n".join([heading, "|---" * (1 + len(headings)) + "|", *lines]))
    return "\n\n".join(blocks)


def update_page(page: str, results: Results) -> str:
    """Returns the page with these results, replacing any for the same processor and model."""
    before, found_title, rest = page.partition(f"{title(results)}\n")
    if found_title:
        old_section, found_end, after = rest.partition(END_MARKER)
        if not found_end:
            raise SystemExit(f"the page needs a line {END_MARKER}")
        return f"{before}{render(results, old_section)}\n\n{END_MARKER}{after}"
    if NEW_SECTIONS_MARKER not in page:
        raise SystemExit(f"the page needs a line {NEW_SECTIONS_MARKER}")
    section = f"{render(results)}\n\n{END_MARKER}"
    return page.replace(NEW_SECTIONS_MARKER, f"{section}\n\n{NEW_SECTIONS_MARKER}")


def _lines_under(heading: str, section: str) -> list[str]:
    _, _, rest = section.partition(f"{heading}\n")
    table, _, _ = rest.partition("\n\n")
    return table.splitlines()[1:]  # the first is the rule


def _rows_in_order(results: Results) -> Iterator[Row]:
    for precision in PRECISIONS:
        for workload in WORKLOADS:
            row = results.row(precision, workload.name)
            if row is not None:
                yield row


def _condition_cells(results: Results) -> Cells:
    conditions = results.conditions
    peaks = results.peaks()
    threads = str(conditions.threads)
    if conditions.shrink > 1:
        threads += f"; **only a dry run, shrunk {conditions.shrink} times**"
    return [
        threads,
        _format_peaks([each.read_bytes for each in peaks]),
        _format_peaks([each.sixteen_bit_ops for each in peaks]),
        _format_peaks([each.int8_ops for each in peaks]),
    ]


def _format_peaks(rates: Sequence[float]) -> str:
    return f"{median(rates) / 1e9:,.0f} ({min(rates) / 1e9:,.0f} to {max(rates) / 1e9:,.0f})"


def _speed_cells(results: Results, row: Row) -> Cells:
    return [
        row.precision,
        f"`{row.workload.name}`",
        _format_speed(row.speed()),
        f"{results.roofline_share(row):.0%} ({results.best_roofline_share(row):.0%})",
        *(_format_ratio(row, peer) if peer in row.speeds else "" for peer in PEERS),
        _format_profile(row.samples),
    ]


def _format_profile(samples: dict[str, int]) -> str:
    total = sum(samples.values())
    return "/".join(f"{100 * samples.get(part, 0) / total:.0f}" for part in PARTS if total)


def _format_ratio(row: Row, peer: str) -> str:
    """The ratio of the median speeds, its range over the rounds, and the peer's settings."""
    ratio = row.speed() / row.speed(peer)
    pairs = zip(row.speeds[MANYRAIL], row.speeds[peer], strict=True)
    ratios = [ours / theirs for ours, theirs in pairs]
    return f"**{ratio:.2f}x** ({min(ratios):.2f} to {max(ratios):.2f}; {row.settings[peer]})"


def _overhead_cells(results: Results) -> Iterator[Cells]:
    if results.python_shares:
        yield ["Python's share of a `decode` step", f"{median(results.python_shares):.1%}"]
    if results.sampling:
        ratio = median(results.sampling[TOP_P]) / median(results.sampling[GREEDY])
        yield ["`decode` with top-p, vs. greedy", f"{ratio:.2f}x"]
    for precision, memory in results.memory.items():
        yield [
            f"{precision} `crowd`, resident memory",
            f"{memory.resident / _MIB:,.0f} MiB, with {memory.weights / _MIB:,.0f} of weights "
            f"and {memory.cache / _MIB:,.0f} of cache",
        ]


def _table_line(cells: Cells) -> str:
    return f"| {' | '.join(cells)} |"


def _format_speed(speed: float) -> str:
    num_decimals = 0 if round(speed, 1) >= 100 else 1
    return f"{speed:,.{num_decimals}f}"
