"""A test case: one named check of a platform."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from manyrail_conformance.harness.context import CaseContext


@dataclass(frozen=True)
class Case:
    """One check, with the id by which it is selected, reported and waived."""

    id: str
    """`level/subject/variant`, in characters that are safe in a shell. It also seeds the inputs."""
    check: Callable[[CaseContext], None]
    """Passes by returning. The first line of its docstring describes the case in reports."""
    op: str | None = None
    """The name of the op under test. Without one, a case is never counted as a fallback."""
    quick: bool = True
    """Whether `--quick` runs it."""
    large: bool = False
    """Left out by `--no-large`, unless a `--case` selects only large cases."""
    mandatory: bool = False
    """No waiver can cover it."""

    @property
    def description(self) -> str:
        function = self.check.func if isinstance(self.check, partial) else self.check
        docstring = inspect.getdoc(function) or ""
        return docstring.partition("\n")[0]


def match_cases(cases: Iterable[Case], pattern: str) -> list[Case]:
    """The case whose id is `pattern`, or all those below it. `*` stands for any text."""
    literals = pattern.rstrip("/").split("*")
    regex = ".*".join(re.escape(literal) for literal in literals)
    return [case for case in cases if re.fullmatch(f"{regex}(/.*)?", case.id)]
