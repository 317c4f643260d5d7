"""Accumulates the Lark rules of a chat reply, whose markers may be text or single tokens."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from manyrail.text.chat.messages import CUSTOM_INPUT_KEY
from manyrail.text.grammar.lark import json_expression, literal_expression
from manyrail.text.grammar.spelling import QuotedSpelling, RawSpelling
from manyrail.text.tools.custom import InputGrammar
from manyrail.text.tools.input_grammar import FREE_DEFINITION, InputLimits, InputTerminals
from manyrail.text.tools.prompt_fallback import CallDelimiters
from manyrail.text.tools.tool_choice import Constraint, ToolChoice

# The lexer takes the longest match and never backtracks. So that a tool call and JSON content can
# begin alike, literal text is split into the lexemes that JSON would split it into.
_JSON_LEXEME = r'"[^"]*"|\w+|(?s:.)'
# With one of these, a schema may allow properties that it does not list itself.
_OPEN_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "additionalProperties"}
OPTIONAL_SPACE = r"/[ \t\n\r]{0,24}/"


class UnsupportedSyntaxError(Exception):
    """A syntax of calls has no way to write a tool's name, or its arguments."""


class CallRules(NamedTuple):
    """The grammar of a reply's tool calls."""

    by_opening: dict[str, str]
    """For each text that may begin the calls, an expression for the rest. The first is usual."""
    is_announced: bool = True
    """Whether calls may follow content. If not, the first opening counts only at the start."""


class GrammarBuilder:
    """Accumulates Lark rules. A method adds some, and returns an expression that refers to them.

    `marker_ids` has the ids of the markers, such as `<tool_call>`, that are single tokens. These
    are matched by id, since a special token does not match its own text. `message_markers` end a
    message even inside a string, so no custom tool's input may hold one.
    """

    def __init__(
        self,
        marker_ids: Mapping[str, int],
        input_limits: InputLimits | None = None,
        message_markers: Sequence[str] = (),
    ) -> None:
        self._inputs = InputTerminals(input_limits or InputLimits())
        self._message_markers = message_markers
        self._marker_ids = marker_ids
        self._lexeme = re.compile("|".join([*map(re.escape, marker_ids), _JSON_LEXEME]))
        self._rules = [FREE_DEFINITION]
        self._text_until_rules: dict[str, str] = {}

    def source(self, start: str) -> str:
        """Returns the whole grammar, with the expression `start` as its start rule."""
        return "\n".join([f"start: {start}", *self._rules, *self._inputs.definitions])

    def rule(self, body: str, options: str = "") -> str:
        """Adds a rule, and returns its name."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def recursive_rule(self, make_body: Callable[[str], str]) -> str:
        """Adds a rule whose body refers to itself. `make_body` takes its name."""
        index = len(self._rules)
        name = self.rule("")
        body = make_body(name)
        self._rules[index] += body
        return name

    def terminal(self, body: str) -> str:
        """Adds a terminal, which is one lexeme and may use `&` and `~`. Returns its name."""
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def any_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def literal(self, text: str) -> str:
        expressions = []
        for lexeme in self._lexeme.findall(text):
            if lexeme in self._marker_ids:
                expressions.append(f"<[{self._marker_ids[lexeme]}]>")
            else:
                expressions.append(literal_expression(lexeme))
        return " ".join(expressions)

    def text_until(self, end: str) -> str:
        """Matches any text and then `end`, written as text or with its markers' own tokens."""
        if end not in self._text_until_rules:
            alternatives = [self.rule(f"FREE {literal_expression(end)}", "[lazy]")]
            if any(marker in end for marker in self._marker_ids):
                alternatives.append(self.terminal_then("FREE", end))
            self._text_until_rules[end] = self.any_of(alternatives)
        return self._text_until_rules[end]

    def terminal_then(self, body: str, end: str) -> str:
        """Matches the terminal expression `body`, and then `end`.

        The text of `end` joins the lexeme. On its own, `body` might swallow the start of `end`.
        """
        marker_starts = [end.index(marker) for marker in self._marker_ids if marker in end]
        split = min(marker_starts, default=len(end))
        text = literal_expression(end[:split]) if split else ""
        return f"{self.terminal(f'({body}) {text}')} {self.literal(end[split:])}"

    def repeated(self, call: str, separator: str, is_parallel: bool) -> str:
        """Matches `call` once or, if parallel calls are allowed, more often."""
        return f"{call} ({self.literal(separator)} {call})*" if is_parallel else call

    def raw_input(self, name: str, grammar: InputGrammar, end: str, padding: str = "") -> str:
        """Matches the input of the custom tool `name` as it is, and then `padding` and `end`."""
        within = excluding([end, *self._message_markers])
        terminal = self._inputs.add(name, grammar, RawSpelling(), within)
        return self.terminal_then(terminal, padding + end)

    def quoted_input(self, name: str, grammar: InputGrammar, quote: str = '"') -> str:
        """Returns a terminal for the input of the custom tool `name`, as a string with escapes."""
        within = excluding(self._message_markers) if self._message_markers else ""
        terminal = self._inputs.add(name, grammar, QuotedSpelling(quote), within)
        return self.terminal(f"{literal_expression(quote)} {terminal} {literal_expression(quote)}")

    def json_arguments(self, name: str, constraint: Constraint) -> str:
        """Matches the arguments of the tool `name`, as JSON."""
        if isinstance(constraint, InputGrammar):
            key = literal_expression(f'"{CUSTOM_INPUT_KEY}"')
            parts = ['"{"', key, '":"', self.quoted_input(name, constraint), '"}"']
            return self.terminal(f" {OPTIONAL_SPACE} ".join(parts))
        schema = forbid_extra_arguments(constraint or {})
        return self.rule(json_expression(schema, f"tools.{name}"))

    def json_calls(
        self, tool_choice: ToolChoice, delimiters: CallDelimiters, markers: Sequence[str]
    ) -> CallRules:
        """Matches calls with JSON arguments, laid out as in `ToolParser.layout`."""
        prefix, before_arguments, between_calls, suffix = delimiters
        arguments_rules = {
            name: self.json_arguments(name, constraint)
            for name, constraint in tool_choice.constraints.items()
        }

        def any_call(before_name: str) -> str:
            return self.any_of(
                f"{self.literal(before_name + name + before_arguments)} {arguments_rule}"
                for name, arguments_rule in arguments_rules.items()
            )

        more_calls = f"{any_call(between_calls)}*" if tool_choice.is_parallel else ""

        def after(opening: str) -> str:
            first_call = any_call(prefix.removeprefix(opening))
            return self.rule(f"{first_call} {more_calls} {self.literal(suffix)}")

        for marker in markers:
            if prefix.startswith(marker):
                return CallRules({marker: after(marker)})
        by_opening = {opening: after(opening) for opening in [prefix[:1], *markers]}
        return CallRules(by_opening, is_announced=False)


def excluding(texts: Iterable[str]) -> str:
    """Returns a terminal expression for any text that contains none of `texts`."""
    return f"(FREE & ~(FREE ({' | '.join(map(literal_expression, texts))}) FREE))"


def forbid_extra_arguments(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Limits a function to the arguments that it lists. JSON Schema's default allows any other."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    lists_all_arguments = (
        _OPEN_KEYWORDS.isdisjoint(schema)
        and isinstance(properties, Mapping)
        and isinstance(required, list | tuple)
        and all(isinstance(key, str) and key in properties for key in required)
    )
    result = {**schema, "type": "object"}
    if lists_all_arguments:
        result["additionalProperties"] = False
    return result
