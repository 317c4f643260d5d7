"""The rules in the tables of vLLM's flags and variables."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from manyrail.config.parsing import Arity

_ARITY_BY_MARK: dict[str, Arity] = {"": "none", "=": "one", "=...": "many"}
_OFF = ("false", "no", "off", "", "{}", "[]", "()")


@dataclass(frozen=True)
class Kept:
    """The value goes to our setting of the same name."""


@dataclass(frozen=True)
class Becomes:
    """Another setting does the job. A dot in `setting` names a key of a JSON setting."""

    setting: str
    value: Any = None
    """By default, the value that was given, through `convert`."""
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Ignored:
    """It only tunes something that we lack: it neither changes an answer nor guards anything."""

    reason: str


@dataclass(frozen=True)
class Refused:
    """It cannot be honoured, unless it is off, empty or one of `unless`."""

    advice: str
    unless: str = ""


Action = Kept | Becomes | Ignored | Refused

AS_ASKED = Ignored("this value asks for nothing that Manyrail lacks")


@dataclass(frozen=True)
class ByValue:
    """Chooses by the value. Each key holds lowercase values or globs, between spaces."""

    cases: Mapping[str, Action]
    otherwise: Action = Kept()


Rule = Action | ByValue


def choose_action(rule: Rule, value: Any) -> Action:
    """What `rule` does with this value."""
    text = canonical_text(value)
    if isinstance(rule, ByValue):
        matches = (action for values, action in rule.cases.items() if _matches(text, values))
        rule = next(matches, rule.otherwise)
    if isinstance(rule, Refused) and (text in _OFF or _matches(text, rule.unless)):
        return AS_ASKED
    return rule


def canonical_text(value: Any) -> str:
    """One spelling for a value, whether it came as a flag, from YAML or from Python."""
    if isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value
    text = str(value).strip().lower()
    with contextlib.suppress(ValueError):
        return str(float(text)).removesuffix(".0")
    return text


def _matches(text: str, patterns: str) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns.split())


@dataclass(frozen=True)
class Row:
    """Names that share a rule. `name` is a switch, `name=` has a value, `name=...` several."""

    usage: str
    rule: Rule

    def arities(self) -> Iterator[tuple[str, Arity]]:
        for word in self.usage.split():
            name, equals, dots = word.partition("=")
            yield name, _ARITY_BY_MARK[equals + dots]


class Table:
    """Rows, by the names in them."""

    def __init__(self, *rows: Row) -> None:
        self.rows = rows
        self.rules = {name: row.rule for row in rows for name, _ in row.arities()}
        self.arities = {name: arity for row in rows for name, arity in row.arities()}
