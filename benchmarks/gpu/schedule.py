"""The lane's parts, and how they share its time. Imports only the standard library."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    seconds: int
    """An estimate, for an H100 with 16 cores and an empty kernel cache."""
    comes_with: str | None = None
    """The part whose `--part` selects this one."""


# The last two use whatever time they get.
PARTS = (
    Part("conformance", 150),
    Part("attention", 20),
    Part("engine", 100),
    Part("invariance", 70),
    Part("vendor_matmul", 50),
    Part("transformers", 45),
    Part("sweep", 60),
    Part("other_cases", 45, comes_with="conformance"),
)
PART_NAMES = [part.name for part in PARTS if part.comes_with is None]

_MOST_OF_SHARE = 1.8
_LEAST_OF_SHARE = 0.6


def select_parts(names: Collection[str]) -> list[Part]:
    return [part for part in PARTS if (part.comes_with or part.name) in names]


def time_limit(
    part: Part, parts: Sequence[Part], total_seconds: float, seconds_left: float
) -> float:
    """A part may overrun its share, but never so far that a hang starves the later ones."""
    scale = total_seconds / sum(each.seconds for each in parts)
    later = parts[parts.index(part) + 1 :]
    if not later:
        return max(0, seconds_left)
    reserved = _LEAST_OF_SHARE * scale * sum(each.seconds for each in later)
    return max(0, min(_MOST_OF_SHARE * scale * part.seconds, seconds_left - reserved))
