"""The results of a run, and the JSON file that stores them. Field names are the file's keys."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.versus.engines import MANYRAIL
from benchmarks.versus.peaks import Peaks, best_of
from benchmarks.versus.roofline import ModelShape, roofline_speed
from benchmarks.workloads import Workload

Speeds = dict[str, list[float]]
"""The speed in each round, by the name of what was measured."""


@dataclass(frozen=True)
class Conditions:
    """What must match for results to share a file."""

    model: str
    shape: ModelShape
    processor: str
    threads: int
    shrink: int


@dataclass(frozen=True)
class Row:
    """Every engine's speeds on one workload at one precision."""

    precision: str
    workload: Workload
    speeds: Speeds
    settings: dict[str, str]
    """The label of each peer's fastest configuration."""
    bits: float
    """Of a weight, on average."""
    peaks: list[Peaks]
    """The machine's, just before each of Manyrail's turns."""
    samples: dict[str, int] = field(default_factory=dict)
    """Manyrail's profile, by part."""

    def speed(self, engine: str = MANYRAIL) -> float:
        return median(self.speeds[engine])


@dataclass(frozen=True)
class MemoryUse:
    """A server's peak resident bytes, and the bytes that its weights and KV cache account for."""

    resident: int
    weights: float
    cache: int


@dataclass
class Results:
    """Everything measured under one set of conditions."""

    conditions: Conditions
    rows: dict[str, Row] = field(default_factory=dict)
    python_shares: list[float] = field(default_factory=list)
    sampling: Speeds = field(default_factory=dict)
    memory: dict[str, MemoryUse] = field(default_factory=dict)
    """By precision."""

    def add(self, row: Row) -> None:
        self.rows[f"{row.precision} {row.workload.name}"] = row

    def row(self, precision: str, workload: str) -> Row | None:
        return self.rows.get(f"{precision} {workload}")

    def peaks(self) -> list[Peaks]:
        return [peaks for row in self.rows.values() for peaks in row.peaks]

    def roofline_share(self, row: Row) -> float:
        """The median over the rounds, each at its own peaks."""
        turns = zip(row.speeds[MANYRAIL], row.peaks, strict=True)
        return median(speed / self._roofline(row, peaks) for speed, peaks in turns)

    def best_roofline_share(self, row: Row) -> float:
        """At the best peaks of any round, which no slow moment can flatter."""
        return row.speed() / self._roofline(row, best_of(self.peaks()))

    def _roofline(self, row: Row, peaks: Peaks) -> float:
        return roofline_speed(row.workload, self.conditions.shape, row.bits, peaks)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_name(f"{path.name}.part")
        partial_path.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        partial_path.replace(path)


def open_results(path: Path, conditions: Conditions) -> Results:
    """Reads the results file, or starts empty results if there is none."""
    if not path.exists():
        return Results(conditions)
    try:
        results = msgspec.json.decode(path.read_bytes(), type=Results)
    except msgspec.DecodeError as error:
        raise SystemExit(f"{path} does not hold results: {error}") from None
    stored = vars(results.conditions)
    changed = [name for name, value in vars(conditions).items() if stored[name] != value]
    if changed:
        raise SystemExit(f"{path} is of another {', '.join(changed)}; remove it, or give --results")
    return results
