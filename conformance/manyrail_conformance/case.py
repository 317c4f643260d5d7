"""A case: one named check of a platform."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manyrail_conformance.trial import Trial


class Mismatch(Exception):  # noqa: N818 - a verdict
    """The platform did not do what the contract says."""


class NotDeclared(Exception):  # noqa: N818 - a verdict
    """The case is about something that the platform does not claim."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Mismatch(problem)


@dataclass(frozen=True)
class Case:
    id: str
    """`level/subject/variant`, in characters that are safe in a shell."""
    check: Callable[[Trial], None]
    op: str | None = None
    """The contract under test. Without one, a case is never counted as a fallback."""
    quick: bool = True
    mandatory: bool = False
    """No waiver can cover it."""

    @property
    def about(self) -> str:
        """The first line of the check's docstring."""
        function = self.check.func if isinstance(self.check, partial) else self.check
        return (inspect.getdoc(function) or "").partition("\n")[0]


def matching(cases: Iterable[Case], pattern: str) -> list[Case]:
    """The case of that id, or all below it. `*` stands for any text."""
    wildcard = ".*".join(map(re.escape, pattern.rstrip("/").split("*")))
    return [case for case in cases if re.fullmatch(f"{wildcard}(/.*)?", case.id)]
