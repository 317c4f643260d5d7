"""Builds the terminals that hold custom tools' inputs to their grammars."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from manyrail.sdk.errors import RequestError
from manyrail.text.grammar.flatten import flatten
from manyrail.text.grammar.lark_parser import START, Pattern, parse_lark
from manyrail.text.grammar.spelling import RawSpelling
from manyrail.text.tools.custom import InputGrammar

FREE_DEFINITION = "FREE: /(?s:.*)/"


class InputLimits(NamedTuple):
    """What the grammars of one request's custom tools are held to."""

    max_length: int = sys.maxsize
    """Their characters in all, both as given and as translated."""
    check: Callable[[str, str], None] | None = None
    """Takes a tool's name and the Lark of its input alone. Raises if that does not compile."""


class InputTerminals:
    """Translates the grammars of one request's custom tools."""

    def __init__(self, limits: InputLimits) -> None:
        self._limits = limits
        self._num_given_chars = 0
        self._num_translated_chars = 0
        self.definitions: list[str] = []

    def add(self, name: str, grammar: InputGrammar, spelling: RawSpelling, within: str) -> str:
        """Returns a terminal for the inputs of the tool `name` that match `within` too, if set."""
        num_earlier = len(self.definitions)
        try:
            terminal = self._translate(grammar, spelling)
            if within:
                terminal = self._define(f"{terminal} & {within}")
        except (RecursionError, ValueError, OverflowError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise RequestError(f"tools.{name} has an unusable grammar: {reason}", "tools") from None
        if self._limits.check:
            lines = [f"start: {terminal}", FREE_DEFINITION, *self.definitions[num_earlier:]]
            self._limits.check(name, "\n".join(lines))
        return terminal

    def _translate(self, grammar: InputGrammar, spelling: RawSpelling) -> str:
        self._num_given_chars += len(grammar.definition)
        self._check_length(self._num_given_chars)
        grammar.definition.encode()  # raises on a lone surrogate
        if grammar.syntax == "regex":
            return flatten({START: Pattern(grammar.definition)}, spelling, self._define)
        return flatten(parse_lark(grammar.definition), spelling, self._define)

    def _define(self, body: str) -> str:
        name = f"INPUT_{len(self.definitions)}"
        self.definitions.append(f"{name}: {body}")
        self._num_translated_chars += len(self.definitions[-1])
        self._check_length(self._num_translated_chars)
        return name

    def _check_length(self, num_chars: int) -> None:
        limit = self._limits.max_length
        if num_chars > limit:
            raise ValueError(f"the tools' grammars exceed max_grammar_length, {limit:,} characters")
