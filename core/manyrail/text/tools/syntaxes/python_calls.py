"""The syntaxes in which a call is written as in Python: `name(key="value")`."""

from typing import Any, ClassVar

from manyrail.text.grammar.json_schema.document import constraint_keywords
from manyrail.text.tools.arguments_grammar import ArgumentsGrammar
from manyrail.text.tools.custom import InputGrammar
from manyrail.text.tools.grammar_builder import CallRules, GrammarBuilder
from manyrail.text.tools.scanner import Resumable
from manyrail.text.tools.streaming_parser import is_plain_name
from manyrail.text.tools.syntaxes.literal_parser import LiteralToolParser
from manyrail.text.tools.tool_choice import ToolChoice
from manyrail.text.tools.value_type import ValueType

_SINGLE_QUOTED_STRING = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""
_ANY_STRING = r"""/"([^"\\]|\\(?s:.))*"|'([^'\\]|\\(?s:.))*'/"""


class PythonicToolParser(LiteralToolParser):
    """A list of calls, at the start of the reply or after `start_marker`."""

    start_marker: ClassVar[str] = "<|python_start|>"
    end_marker: ClassVar[str] = "<|python_end|>"
    is_announced: ClassVar[bool] = False
    """Whether the model always writes the markers."""
    brackets: ClassVar[tuple[str, str]] = ("[", "]")
    separator: ClassVar[str] = ", "

    example = '[tool_name(key="value")]'
    markers: ClassVar[tuple[str, ...]] = (start_marker, end_marker)

    @classmethod
    def call_rules(cls, grammar: GrammarBuilder, tool_choice: ToolChoice) -> CallRules:
        call = grammar.any_of(
            f'{grammar.literal(name)} "(" {_PythonGrammar(grammar, name, constraint).build()} ")"'
            for name, constraint in tool_choice.constraints.items()
        )
        opening, closing = cls.brackets
        calls = grammar.repeated(call, cls.separator, tool_choice.is_parallel)
        rest = grammar.rule(f"{calls} {grammar.literal(closing)}")
        marked = f"{grammar.literal(opening)} {rest} {grammar.literal(cls.end_marker)}"
        if cls.is_announced:
            return CallRules({cls.start_marker: marked})
        return CallRules({opening: rest, cls.start_marker: marked}, is_announced=False)

    def _parse(self) -> Resumable[None]:
        if not self.is_announced:
            yield from self._parse_calls(must_be_known=True)
        while (yield from self._parse_content_until(self.start_marker)):
            yield from self._parse_calls(must_be_known=False)

    def _parse_calls(self, must_be_known: bool) -> Resumable[None]:
        opening, closing = self.brackets
        if not (yield from self._scanner.consume_after_space(opening)):
            return
        while (yield from self._parse_call(must_be_known)):
            yield from self._discard(",")
            if closing and (yield from self._discard(closing)):
                yield from self._discard(self.end_marker)
                return
            if (yield from self._discard(self.end_marker)):
                return

    def _parse_call(self, must_be_known: bool) -> Resumable[bool]:
        """Parses one call. Returns whether it was one, and is complete."""
        scanner = self._scanner
        name = yield from self._parse_name()
        if not name or (must_be_known and name not in self.tools):
            return False
        if not (yield from scanner.consume("(")):
            return False
        # Positional arguments have no names to give the client, so such a call stays text.
        yield from scanner.consume_while(str.isspace)
        key_length = yield from scanner.peek_past(_is_in_key)
        if (yield from scanner.peek(key_length)) != ("=" if key_length else ")"):
            return False
        self._emit_name(name)
        arguments_type = ValueType.of_arguments(self.tools.get(name))
        return (yield from self._parse_members(arguments_type, "=", ")"))


class Lfm2ToolParser(PythonicToolParser):
    """LFM2's: the list is always between its two tokens."""

    start_marker = "<|tool_call_start|>"
    end_marker = "<|tool_call_end|>"
    is_announced = True

    example = f"{start_marker}[tool_name(key='value')]{end_marker}"
    markers = (start_marker, end_marker)


class Olmo3ToolParser(PythonicToolParser):
    """Olmo 3's: one call on each line, between two tags."""

    start_marker = "<function_calls>"
    end_marker = "</function_calls>"
    is_announced = True
    brackets = ("", "")
    separator = "\n"

    example = f'{start_marker}tool_name(key="value"){end_marker}'
    markers = (start_marker, end_marker)


class _PythonGrammar(ArgumentsGrammar):
    """A value is JSON. A plain string, `True`, `False` and `None` may be written as in Python."""

    separator = ", "
    reserved_chars = ""

    def _can_write_key(self, key: str) -> bool:
        return is_plain_name(key)

    def _member(self, key: str, schema: Any, depth: int) -> str:
        alternatives = []
        for branch in self._branches(schema):
            alternatives.append(self._json(branch))
            if constraint_keywords(branch) == {"type"} and branch["type"] == "string":
                alternatives.append(_SINGLE_QUOTED_STRING)
            elif branch.keys() == {"enum"}:
                constants = [value for value in branch["enum"] if isinstance(value, bool | None)]
                alternatives += [f'"{value}"' for value in constants]
        return f'{key} "=" {self._grammar.any_of(alternatives)}'

    def _any_member(self) -> str:
        return f'/[A-Za-z0-9_.:-]+/ "=" {self._any_literal(_ANY_STRING, _ANY_STRING)}'

    def _input_member(self, key: str, input_grammar: InputGrammar) -> str:
        strings = [self._grammar.quoted_input(self._name, input_grammar, quote) for quote in "\"'"]
        return f'{key} "=" {self._grammar.any_of(strings)}'


def _is_in_key(char: str) -> bool:
    return char == " " or is_plain_name(char)
