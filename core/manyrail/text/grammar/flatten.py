"""Writes a whole grammar as one terminal.

llguidance's lexer takes the longest match and never backtracks. Spelled between quotes, `/.+/`
would take the backslash of a `\\n` after it, and between tags it would take the end tag. Inside
one terminal nothing is greedy. Terminals cannot recurse, so recursion becomes a loop where it can,
and is unrolled where it cannot.
"""

import functools
from collections.abc import Callable, Iterator, Mapping

from manyrail.text.grammar.lark_parser import (
    START,
    Choice,
    Concat,
    Node,
    Pattern,
    Reference,
    Repeat,
    Rules,
    Text,
)
from manyrail.text.grammar.rewriting import left_factored, with_loops
from manyrail.text.grammar.spelling import RawSpelling

MAX_NESTING = 16
"""How often recursion that is not a loop may nest."""

Expression = str | None
"""An expression for a terminal, or None if nothing matches."""


def flatten(rules: Rules, spelling: RawSpelling, add_terminal: Callable[[str], str]) -> str:
    """Returns the name of a terminal that matches the grammar, or raises `ValueError`.

    `add_terminal` takes a body, and returns its name. No name in `rules` is written.
    """
    bodies: Rules = {}
    _add_in_postorder(START, rules, bodies, set())
    references = {name: list(dict.fromkeys(_references(body))) for name, body in bodies.items()}
    writer = _Writer(spelling, add_terminal)

    # A rule comes after those that it uses, so only a recursive reference is to the last pass.
    terminals: dict[str, Expression] = dict.fromkeys(bodies)
    last_used: dict[str, list[Expression]] = {}
    for _ in range(MAX_NESTING + 1):
        for name, body in bodies.items():
            used = [terminals[reference] for reference in references[name]]
            if used != last_used.get(name):
                last_used[name] = used
                terminals[name] = writer.terminal(body, terminals)
    start = terminals[START]
    if start is None:
        raise ValueError("no text matches it")
    return start


class _Writer:
    def __init__(self, spelling: RawSpelling, add_terminal: Callable[[str], str]) -> None:
        self._spelling = spelling
        self._spell_text = functools.cache(spelling.text)
        self._add_terminal = add_terminal
        self._terminals_by_regex: dict[str, str] = {}

    def terminal(self, body: Node, terminals: Mapping[str, Expression]) -> Expression:
        expression = self._write(body, terminals)
        return expression and self._add_terminal(expression)

    def _write(self, node: Node, terminals: Mapping[str, Expression]) -> Expression:
        match node:
            case Text(text):
                return self._spell_text(text)
            case Pattern(regex):
                if regex not in self._terminals_by_regex:
                    spelled = self._spelling.pattern(regex)
                    self._terminals_by_regex[regex] = self._add_terminal(spelled)
                return self._terminals_by_regex[regex]
            case Reference(name):
                return terminals[name]
            case Concat(items):
                parts = [self._write(item, terminals) for item in items]
                return None if None in parts else " ".join(filter(None, parts)) or '""'
            case Choice(items):
                alternatives = [self._write(item, terminals) for item in items]
                joined = " | ".join(filter(None, alternatives))
                return f"({joined})" if joined else None
            case Repeat(item, minimum, maximum):
                expression = None if maximum == 0 else self._write(item, terminals)
                if expression is None:
                    return None if minimum else '""'
                return f"({expression}){{{minimum},{maximum or ''}}}"


def _add_in_postorder(name: str, rules: Rules, bodies: Rules, seen: set[str]) -> None:
    if name not in rules:
        raise ValueError(f"it uses {name:.80} without defining it")
    seen.add(name)
    references = list(_references(rules[name]))
    for reference in references:
        if reference not in seen:
            _add_in_postorder(reference, rules, bodies, seen)
    body = rules[name]
    bodies[name] = with_loops(name, body) if name in references else left_factored(body)


def _references(node: Node) -> Iterator[str]:
    match node:
        case Reference(name):
            yield name
        case Concat(items) | Choice(items):
            for item in items:
                yield from _references(item)
        case Repeat(item):
            yield from _references(item)
