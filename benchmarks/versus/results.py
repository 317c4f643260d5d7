"""The figures of a run, in a file that is saved after every row."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.versus.limits import Shape, speed_limit
from benchmarks.versus.peaks import Peaks, best_of
from benchmarks.versus.plan import MANYRAIL, PRECISIONS
from benchmarks.workloads import Workload

Turns = dict[str, list[float]]
"""Each side's speed at each turn."""


@dataclass(frozen=True)
class Conditions:
    model: str
    shape: Shape
    processor: str
    threads: int
    shrink: int


@dataclass(frozen=True)
class Row:
    precision: str
    workload: Workload
    speeds: Turns
    settings: dict[str, str]
    """Each peer's."""
    peaks: Peaks

    def speed(self, engine: str = MANYRAIL) -> float:
        return median(self.speeds[engine])


@dataclass(frozen=True)
class Memory:
    resident: int
    weights: float
    cache: int


@dataclass
class Results:
    conditions: Conditions
    rows: dict[str, Row] = field(default_factory=dict)
    python_shares: list[float] = field(default_factory=list)
    sampling: Turns = field(default_factory=dict)
    memory: dict[str, Memory] = field(default_factory=dict)
    """By precision."""

    def add(self, row: Row) -> None:
        self.rows[f"{row.precision} {row.workload.name}"] = row

    def row(self, precision: str, workload: str) -> Row | None:
        return self.rows.get(f"{precision} {workload}")

    def peaks(self) -> Peaks:
        """The best beside any row, since a slow moment would flatter us."""
        return best_of(row.peaks for row in self.rows.values())

    def limit(self, row: Row) -> float:
        bits = PRECISIONS[row.precision].bits
        return speed_limit(row.workload, self.conditions.shape, bits, self.peaks())

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        draft.replace(path)


def open_results(path: Path, conditions: Conditions) -> Results:
    if not path.exists():
        return Results(conditions)
    try:
        results = msgspec.json.decode(path.read_bytes(), type=Results)
    except msgspec.DecodeError as error:
        raise SystemExit(f"{path} does not hold results: {error}") from None
    if others := [k for k, v in vars(results.conditions).items() if v != vars(conditions)[k]]:
        raise SystemExit(f"{path} is of another {', '.join(others)}; remove it, or give --results")
    return results
