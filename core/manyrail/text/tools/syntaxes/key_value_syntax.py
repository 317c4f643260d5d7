"""Describes a syntax that writes each argument between tags, and builds the grammar for it."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from manyrail.text.grammar.json_schema.document import Schema, constraint_keywords
from manyrail.text.tools.arguments_grammar import ArgumentsGrammar
from manyrail.text.tools.custom import InputGrammar
from manyrail.text.tools.grammar_builder import GrammarBuilder
from manyrail.text.tools.tool_choice import Constraint

_FIELD = re.compile(r"\{(?:calls|name|parameters)\}")
_ANY_KEY = r'/[^<>"\/\n]+/'


class Tags(NamedTuple):
    """The text between a syntax's fields. A newline here stands for any whitespace, or none."""

    block_start: str
    block_end: str
    call_start: str
    name_end: str
    call_end: str
    key_start: str
    key_end: str
    """May contain `{is_string}`."""
    padding: str
    """The newline on either side of a value, if the syntax has one."""
    value_end: str
    """May contain `{key}`. It has no whitespace around it."""
    after_value: str


@dataclass(frozen=True, kw_only=True)
class KeyValueSyntax:
    """Three format strings, each written as the model's chat template writes it."""

    block: str
    """What surrounds `{calls}`."""
    call: str
    """A call, with its `{name}` and its `{parameters}`."""
    parameter: str
    """An argument, with its `{key}`, its `{value}` and perhaps `{is_string}`."""
    between_blocks: str | None = None
    """If each call has a block of its own: what separates the blocks."""
    is_nested: bool = False
    """Whether objects and arrays are written as parameters in a parameter, and not as JSON."""
    is_block_optional: bool = False
    """Whether the model is known to leave out the tag that begins a block."""

    @cached_property
    def tags(self) -> Tags:
        block_start, block_end = _FIELD.split(self.block)
        call_start, name_end, call_end = _FIELD.split(self.call)
        before_value, after_value = self.parameter.split("{value}")
        key_start, key_end = before_value.split("{key}")
        padding = "\n" if after_value.startswith("\n") else ""
        return Tags(
            block_start=block_start,
            block_end=block_end,
            call_start=call_start,
            name_end=name_end,
            call_end=call_end,
            key_start=key_start,
            key_end=key_end.removesuffix(padding),
            padding=padding,
            value_end=after_value.strip(),
            after_value=after_value.removeprefix(after_value.rstrip()),
        )

    @property
    def example(self) -> str:
        parameter = self.parameter.format(key="key", value="value", is_string="true")
        return self.block.format(calls=self.call.format(name="tool_name", parameters=parameter))

    def call_rule(self, grammar: GrammarBuilder, name: str, constraint: Constraint) -> str:
        """Matches one call, from its name on."""
        arguments = _KeyValueGrammar(self, grammar, name, constraint).build()
        tags = self.tags
        start = f"{grammar.literal(name)} {grammar.literal(tags.name_end)}"
        if "{is_string}" in tags.key_end:  # DSML may have an empty line in place of arguments
            arguments += r' "\n"?'
        return grammar.rule(f"{start} {arguments} {grammar.literal(tags.call_end)}")


class _KeyValueGrammar(ArgumentsGrammar):
    """A string is written as it is, without quotes or escapes."""

    reserved_chars = '<>"/'

    def __init__(
        self, syntax: KeyValueSyntax, grammar: GrammarBuilder, name: str, constraint: Constraint
    ) -> None:
        super().__init__(grammar, name, constraint)
        self._is_nested = syntax.is_nested
        self._tags = syntax.tags

    def _unlisted_member(self, key: str, schema: Any, depth: int) -> str | None:
        if "{key}" in self._tags.value_end:  # a grammar cannot make two unknown keys equal
            return None
        return self._member(key, schema, depth)

    def _member(self, key: str, schema: Any, depth: int) -> str:
        grammar = self._grammar
        tags = self._tags
        end = self._value_end(key)
        alternatives = []
        for branch in self._branches(schema):
            is_free = not constraint_keywords(branch)
            is_string = is_free or branch.get("type") == "string"
            key_end = tags.key_end.format(is_string=json.dumps(is_string)) + tags.padding
            value = grammar.text_until(end) if is_free else self._value(branch, end, depth)
            alternatives.append(f"{grammar.literal(key_end)} {value}")
            if is_free and "{is_string}" in tags.key_end:
                key_end = tags.key_end.format(is_string="false")
                alternatives.append(f"{grammar.literal(key_end)} {self._value({}, end, depth)}")
        return self._parameter(key, grammar.any_of(alternatives))

    def _any_member(self) -> str:
        if not self._is_nested:
            return self._member(_ANY_KEY, True, depth=0)
        # Every tag begins with one marker, so text runs up to that.
        grammar = self._grammar
        marker = self._tags.key_start.removesuffix("<")
        text = grammar.text_until(marker)
        element = grammar.recursive_rule(
            lambda child: f'"<" {_ANY_KEY} ">" {text} ({child} {text})* "<" "/" {_ANY_KEY} ">"'
        )
        return f"{grammar.literal(marker)} {element}"

    def _input_member(self, key: str, input_grammar: InputGrammar) -> str:
        grammar = self._grammar
        tags = self._tags
        key_end = grammar.literal(tags.key_end.format(is_string="true") + tags.padding)
        value = grammar.raw_input(self._name, input_grammar, self._value_end(key), tags.padding)
        return self._parameter(key, f"{key_end} {value}")

    def _parameter(self, key: str, rest: str) -> str:
        """`rest` matches from the end of the key to the value's end tag."""
        start = self._grammar.literal(self._tags.key_start)
        return f"{start} {key} {rest} {self._grammar.literal(self._tags.after_value)}"

    def _value_end(self, key: str) -> str:
        end = self._tags.value_end
        return end.format(key=json.loads(key)) if "{key}" in end else end

    def _value(self, schema: Schema, end: str, depth: int) -> str:
        """Matches a value of one type, and then `end`."""
        padding = self._tags.padding
        if self._is_plain(schema, "string"):
            return self._string(schema, end, padding)
        if constraint_keywords(schema) <= {"type", "enum"} and "enum" in schema:
            spellings = [text for value in schema["enum"] for text in _spellings(value)]
            return self._one_of(spellings, padding + end)
        if self._is_nested and self._is_plain(schema, "array", depth):
            value = self._items(schema, self._member('"item"', schema.get("items", {}), depth + 1))
        elif self._is_nested and self._is_plain(schema, "object", depth) and "properties" in schema:
            value = self._members(schema, depth)
        else:
            value = self._json(schema)
        return f"{value} {self._grammar.literal(padding + end)}"


def _spellings(value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    as_json = json.dumps(value, ensure_ascii=False)
    # Qwen's templates write these as Python does.
    return [as_json, str(value)] if isinstance(value, bool | None) else [as_json]
