"""A run's results, and the JSON file that holds them. Imports no torch.

The field names of `Result` and `Report` are the keys of that file.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from manyrail.config.parsing import unwrap_optional
from manyrail.sdk.errors import SettingsError
from manyrail.sdk.limits import AXES
from manyrail_conformance.timings import Peaks, SpeedTable, Timing

FORMAT = 1
Outcome = Literal["passed", "failed", "fallback", "unsupported", "waived"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
NO_MEMORY = "not enough memory"
"""How the detail begins of a case that is unsupported for that reason."""
_JSON_TYPES: dict[Any, Any] = {Literal: str, float: int | float}


@dataclass(frozen=True, kw_only=True)
class Result:
    """The result of one case."""

    id: str
    outcome: Outcome
    about: str = ""
    """The case's description."""
    op: str | None = None
    supplier: str | None = None
    """Whose kernel ran: the platform's, a kernel plugin's, or the reference's."""
    detail: str = ""
    """Why the case did anything but pass."""
    error: float | None = None
    allowed: float | None = None
    """The tolerance for `error`."""
    margin: float | None = None
    """The share of the allowed error that was not used: 1 is exact, and below 0 fails."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The sizes that the case ran at, by the axes of `sdk.Limits`."""
    limits: dict[str, dict[str, int]] = field(default_factory=dict)
    """The limits that the kernels under test declare, by op and axis."""
    seconds: float = 0.0
    kernel_seconds: float | None = None
    reference_seconds: float | None = None
    repeat: str = ""
    """The command that runs this case alone."""
    traceback: str = ""

    @property
    def level(self) -> str:
        """The first part of the id: contract, ops, attention, sampler or engine."""
        return self.id.partition("/")[0]

    @property
    def group(self) -> str:
        """The op, or the level for a case that is about no one op."""
        return self.op or self.level

    @property
    def is_wrong(self) -> bool:
        return self.outcome in ("failed", "waived")

    @property
    def lacked_memory(self) -> bool:
        return self.outcome == "unsupported" and self.detail.startswith(NO_MEMORY)


class ProvedSize(NamedTuple):
    """How far the suppliers' own kernels were shown to be right along one axis."""

    axis: str
    largest: int
    """Of any op, but below every failure that states this axis. 0 if that leaves none."""
    by_op: dict[str, int]

    def describe_ops(self) -> str:
        """Each size with the ops that stop there, largest first."""
        ops_by_size: dict[int, list[str]] = {}
        for op, size in self.by_op.items():
            ops_by_size.setdefault(size, []).append(op)
        ordered = sorted(ops_by_size.items(), reverse=True)
        return "; ".join(f"{size:,}: {', '.join(ops)}" for size, ops in ordered)


class UnreachedLimit(NamedTuple):
    """A declared limit that is above what the run proved."""

    owner: str
    """An op, or "platform"."""
    axis: str
    limit: int
    proved: int

    def __str__(self) -> str:
        return (
            f"{self.owner} declares {self.axis} up to {self.limit:,}; "
            f"the run proved {format_size(self.proved)}"
        )


@dataclass(frozen=True, kw_only=True)
class Report:
    """The results of a run, with what was tested and where."""

    platform: str
    device: str
    emulated: bool
    scope: Literal["full", "quick", "partial"]
    suite_size: int = 0
    """The number of cases in a full run on this platform."""
    seed: int = 0
    created: str = ""
    options: dict[str, str] = field(default_factory=dict)
    kernel_plugins: list[str] = field(default_factory=list)
    scheduling: dict[str, str] = field(default_factory=dict)
    """`scheduler_cls` and `block_pool_cls`, if the run or the platform named them."""
    versions: dict[str, str] = field(default_factory=dict)
    capabilities: dict[str, Any] = field(default_factory=dict)
    perf: SpeedTable | None = None
    cases: list[Result]

    @property
    def title(self) -> str:
        return " + ".join([self.platform, *self.kernel_plugins, *self.scheduling.values()])

    @property
    def ran_on(self) -> str:
        return "emulated" if self.emulated else "real hardware"

    @property
    def summary(self) -> dict[str, int]:
        return count_outcomes(self.cases)

    def groups(self) -> list["ResultGroup"]:
        by_group: dict[str, list[Result]] = {}
        for result in self.cases:
            by_group.setdefault(result.group, []).append(result)
        return [ResultGroup(name, results) for name, results in by_group.items()]

    def proved(self) -> list["ProvedSize"]:
        """The largest sizes that were proved, for each axis that has one."""
        groups = self.groups()
        stated = {axis for result in self.cases for axis in result.sizes}
        proved = []
        for axis in [*AXES, *sorted(stated.difference(AXES))]:  # a later release may have more
            by_op = {group.name: size for group in groups if (size := group.proved(axis))}
            if by_op:
                proved.append(ProvedSize(axis, self._largest_of_any_op(axis, by_op), by_op))
        return proved

    def _largest_of_any_op(self, axis: str, by_op: dict[str, int]) -> int:
        """One op's size must not speak for the whole where another fails at or below it."""
        stating = [result for result in self.cases if axis in result.sizes]
        wrong = [result for result in stating if result.is_wrong]
        proving = [each for each in stating if each.sizes[axis] <= by_op.get(each.group, 0)]
        return _largest_proved([*wrong, *proving], axis)

    def unreached_limits(self) -> list["UnreachedLimit"]:
        """The limits that the platform and the kernels under test declare, but did not prove."""
        proved = {each.axis: each for each in self.proved()}
        reached = {
            ("platform", axis, limit): proved[axis].largest if axis in proved else 0
            for axis, limit in self.capabilities.get("limits", {}).items()
        }
        for result in self.cases:
            for op, limits in result.limits.items():
                for axis, limit in limits.items():
                    size = proved[axis].by_op.get(result.group, 0) if axis in proved else 0
                    reached[op, axis, limit] = max(size, reached.get((op, axis, limit), 0))
        compared = [UnreachedLimit(*declared, size) for declared, size in reached.items()]
        return [each for each in compared if each.proved < each.limit]

    def to_json(self) -> str:
        content = {
            "format": FORMAT,
            "summary": self.summary,
            "proved": {
                each.axis: {"largest": each.largest, "by_op": each.by_op} for each in self.proved()
            },
            "unreached_limits": [each._asdict() for each in self.unreached_limits()],
            **asdict(self),
        }
        return json.dumps(content, indent=1, allow_nan=False) + "\n"


@dataclass(frozen=True)
class ResultGroup:
    """The results of one op, or of one level."""

    name: str
    results: list[Result]

    @property
    def counts(self) -> dict[str, int]:
        return count_outcomes(self.results)

    @property
    def suppliers(self) -> str:
        ran = [result for result in self.results if result.outcome != "unsupported"]
        return ", ".join(dict.fromkeys(result.supplier for result in ran if result.supplier))

    @property
    def min_margin(self) -> float | None:
        margins = [result.margin for result in self.results if result.margin is not None]
        return min(margins, default=None)

    def proved(self, axis: str) -> int:
        return _largest_proved(self.results, axis)

    @property
    def speedup(self) -> float | None:
        """The reference's total time over the kernels', or None if no case was timed."""
        timed = [result for result in self.results if result.reference_seconds]
        kernel_seconds = sum(result.kernel_seconds or 0 for result in timed)
        reference_seconds = sum(result.reference_seconds or 0 for result in timed)
        return reference_seconds / kernel_seconds if kernel_seconds else None


def _largest_proved(results: list[Result], axis: str) -> int:
    """The largest size that passed and is below every failure's, or 0.

    A failure that does not state the axis may have been at any size, and so leaves none.
    """
    failed_sizes = [result.sizes.get(axis, 0) for result in results if result.is_wrong]
    first_failure = min(failed_sizes, default=math.inf)
    sizes = [result.sizes.get(axis, 0) for result in results if result.outcome == "passed"]
    return max((size for size in sizes if size < first_failure), default=0)


def count_outcomes(results: Iterable[Result]) -> dict[str, int]:
    outcomes = [result.outcome for result in results]
    return {outcome: outcomes.count(outcome) for outcome in OUTCOMES}


def format_size(size: int) -> str:
    return f"{size:,}" if size else "none"


def format_margin(margin: float | None) -> str:
    if margin is None:
        return ""
    return f"{margin:.0%}" if margin > -9.99 else "<-999%"


def read_report(path: Path) -> Report:
    """Reads a file that `--json` wrote, or raises `SettingsError`."""
    try:
        # From bytes, this detects UTF-16 and byte-order marks.
        content = json.loads(path.read_bytes(), parse_constant=_refuse_constant)
        if not isinstance(content, dict) or "format" not in content:
            raise ValueError("it was not written by `manyrail conformance --json`")
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}; this Manyrail reads {FORMAT}")
        cases = content.get("cases")
        if not cases or not isinstance(cases, list):
            raise ValueError("it lists no cases")
        results = [_from_json(Result, case) for case in cases]
        unknown = {result.outcome for result in results} - set(OUTCOMES)
        if unknown:
            raise ValueError(f"{min(unknown)!r} is not an outcome")
        perf = _read_speed_table(content.get("perf"))
        report: Report = _from_json(Report, content | {"cases": results, "perf": perf})
        _check_sizes(report.capabilities.get("limits", {}))
        for result in results:
            for sizes in (result.sizes, *result.limits.values()):
                _check_sizes(sizes)
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read the report {path}: {error}") from None
    return report


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number in JSON")


def _read_speed_table(content: object) -> SpeedTable | None:
    if content is None:
        return None
    if not isinstance(content, dict) or not isinstance(content.get("timings"), list):
        raise ValueError("its perf lists no timings")
    timings = [_from_json(Timing, timing) for timing in content["timings"]]
    return SpeedTable(peaks=_from_json(Peaks, content.get("peaks")), timings=timings)


def _check_sizes(sizes: object) -> None:
    if not isinstance(sizes, dict) or not all(isinstance(size, int) for size in sizes.values()):
        raise ValueError(f"{sizes!r} are not sizes by axis")


def _from_json(cls: type, values: object) -> Any:
    """Builds a dataclass from a JSON object. Keys that a later release adds are ignored."""
    if not isinstance(values, dict):
        raise ValueError(f"{values!r} is not a {cls.__name__.lower()}")
    known = {}
    for spec in fields(cls):
        value = values.get(spec.name)
        has_default = spec.default is not MISSING or spec.default_factory is not MISSING
        if value is None and has_default:
            continue
        hint = unwrap_optional(spec.type)
        kind = get_origin(hint) or hint
        if not isinstance(value, _JSON_TYPES.get(kind, kind)):
            raise ValueError(f"{spec.name} is {value!r}, which is of the wrong type")
        known[spec.name] = value
    return cls(**known)
