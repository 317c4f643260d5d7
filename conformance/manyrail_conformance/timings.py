"""The speed table of `--perf`. Imports no torch. Field names are keys of the JSON report."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

LEVEL = "perf"
"""The first part of the id of each case that fills the table."""
COLUMNS = ("", "op", "supplier", "ms", "roofline", "of step", "to gain")
LEGEND = (
    "Times are for all of a step's calls, and * marks a fallback. Roofline is the share reached of "
    "the bandwidth (mem) or the peak (flop), whichever bounds the op. Both are the best seen in "
    "this run, not the hardware's rating, so a kernel may exceed 100%, as with int8 products. "
    "To gain is the share of the step that reaching the roofline would save."
)
_NUM_OPS_TO_WRITE_NEXT = 5


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One layer of a model, in one kind of step."""

    model: str
    step: str
    layer: str
    op: str
    supplier: str
    fallback: str = ""
    """Why the preferred supplier did not do all of the work, if it did not."""
    captured: bool = False
    """Whether it was replayed from a graph."""
    num_calls: int
    """In one step. `num_bytes`, `flops` and `seconds` are those of one call."""
    num_bytes: int
    flops: int
    seconds: float
    bound: Literal["memory", "compute"]
    roofline_share: float
    """The roofline's time over `seconds`. It may exceed 1."""
    step_share: float | None = None
    """None unless each of the model's layers was timed."""

    @property
    def step_seconds(self) -> float:
        return self.num_calls * self.seconds

    @property
    def seconds_to_gain(self) -> float:
        return self.step_seconds * (1 - self.roofline_share)

    @property
    def share_to_gain(self) -> float | None:
        return None if self.step_share is None else self.step_share * (1 - self.roofline_share)

    def cells(self) -> list[str]:
        """Its row, under `COLUMNS`."""
        return [
            self.layer,
            self.op,
            f"{self.supplier}*" if self.fallback else self.supplier,
            f"{self.step_seconds * 1000:.2f}",
            f"{self.roofline_share:.0%} {'mem' if self.bound == 'memory' else 'flop'}",
            _format_share(self.step_share),
            _format_share(self.share_to_gain),
        ]


@dataclass(frozen=True, kw_only=True)
class Peaks:
    """The best rates that a run saw on its device, each with the probe that gave it."""

    bytes_per_second: float
    bandwidth_probe: str
    flops_per_second: float
    flops_probe: str

    def __str__(self) -> str:
        return (
            f"bandwidth {self.bytes_per_second / 1e9:,.1f} GB/s ({self.bandwidth_probe}), "
            f"peak {self.flops_per_second / 1e9:,.0f} GFLOP/s ({self.flops_probe})"
        )


@dataclass(frozen=True, kw_only=True)
class SpeedTable:
    """Each op's speed at real shapes, beside what the device can do."""

    peaks: Peaks
    timings: list[Timing]

    def by_step(self) -> dict[str, list[Timing]]:
        """Under a heading for each model and step, its timings with the most to gain first."""
        steps: dict[tuple[str, str], list[Timing]] = {}
        for timing in self.timings:
            steps.setdefault((timing.model, timing.step), []).append(timing)
        sections = {}
        for (model, step), timings in steps.items():
            heading = f"{model}, {step}"
            if timings[0].step_share is not None:
                heading += f": {sum(each.step_seconds for each in timings) * 1000:,.1f} ms a step"
            sections[heading] = sorted(timings, key=lambda each: -each.seconds_to_gain)
        return sections

    def write_next(self) -> str:
        """The ops with the most to gain, as a mean over the steps that were timed whole."""
        gains: dict[str, float] = {}
        steps = set()
        for timing in self.timings:
            if timing.share_to_gain is not None:
                gains[timing.op] = gains.get(timing.op, 0) + timing.share_to_gain
                steps.add((timing.model, timing.step))
        fallbacks = {timing.op for timing in self.timings if timing.fallback}
        return ", ".join(
            f"{op} ({gain / len(steps):.1%}{', fallback' if op in fallbacks else ''})"
            for op, gain in Counter(gains).most_common(_NUM_OPS_TO_WRITE_NEXT)
            if gain > 0
        )

    def fallbacks(self) -> list[str]:
        reasons = (f"{each.op}: {each.fallback}" for each in self.timings if each.fallback)
        return list(dict.fromkeys(reasons))


def _format_share(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
