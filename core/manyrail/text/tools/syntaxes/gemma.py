"""Gemma 4's syntax: `call:name{key:value}`, with a special token as the quote of its strings."""

from typing import Any

from manyrail.text.grammar.json_schema.document import Schema, constraint_keywords
from manyrail.text.tools.arguments_grammar import ArgumentsGrammar
from manyrail.text.tools.custom import InputGrammar
from manyrail.text.tools.grammar_builder import CallRules, GrammarBuilder
from manyrail.text.tools.scanner import Resumable
from manyrail.text.tools.syntaxes.literal_parser import LiteralToolParser
from manyrail.text.tools.tool_choice import ToolChoice
from manyrail.text.tools.value_type import ValueType

_START = "<|tool_call>"
_END = "<tool_call|>"
_QUOTE = '<|"|>'


class Gemma4ToolParser(LiteralToolParser):
    """`<|tool_call>call:name{key:<|"|>text<|"|>,count:1}<tool_call|>`."""

    example = f"{_START}call:tool_name{{key:{_QUOTE}value{_QUOTE}}}{_END}"
    markers = (_START, _END, _QUOTE)
    raw_quotes = (_QUOTE,)

    @classmethod
    def call_rules(cls, grammar: GrammarBuilder, tool_choice: ToolChoice) -> CallRules:
        body = grammar.any_of(
            f'{grammar.literal(name)} "{{" {_GemmaGrammar(grammar, name, constraint).build()} "}}"'
            for name, constraint in tool_choice.constraints.items()
        )
        call = grammar.rule(f"{grammar.literal('call:')} {body} {grammar.literal(_END)}")
        return CallRules({_START: grammar.repeated(call, _START, tool_choice.is_parallel)})

    def _parse(self) -> Resumable[None]:
        scanner = self._scanner
        while (yield from self._parse_content_until(_START)):
            if not (yield from scanner.consume_after_space("call:")):
                continue
            name = yield from self._parse_name()
            if not (name and (yield from scanner.consume_after_space("{"))):
                continue
            self._emit_name(name)
            arguments_type = ValueType.of_arguments(self.tools.get(name))
            if (yield from self._parse_members(arguments_type, ":", "}")):
                yield from self._discard(_END)


class _GemmaGrammar(ArgumentsGrammar):
    separator = ","
    reserved_chars = ":,{}<\"'"

    def _ordered(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)  # as Jinja's `dictsort` does in its template

    def _member(self, key: str, schema: Any, depth: int) -> str:
        return f'{key} ":" {self._value(schema, depth)}'

    def _any_member(self) -> str:
        string = f"{self._grammar.literal(_QUOTE)} {self._grammar.text_until(_QUOTE)}"
        key = rf"/[^\n{self.reserved_chars}]+/"
        return f'{key} ":" {self._any_literal(string, f"{key} | {string}")}'

    def _input_member(self, key: str, input_grammar: InputGrammar) -> str:
        value = self._grammar.raw_input(self._name, input_grammar, _QUOTE)
        return f'{key} ":" {self._grammar.literal(_QUOTE)} {value}'

    def _value(self, schema: Any, depth: int) -> str:
        branches = self._branches(schema)
        return self._grammar.any_of(self._branch(branch, depth) for branch in branches)

    def _branch(self, schema: Schema, depth: int) -> str:
        quote = self._grammar.literal(_QUOTE)
        if not constraint_keywords(schema):
            return f"{quote} {self._string(schema, _QUOTE)} | {self._json(schema)}"
        if self._is_plain(schema, "string"):
            return f"{quote} {self._string(schema, _QUOTE)}"
        if constraint_keywords(schema) == {"type", "enum"} and schema["type"] == "string":
            return f"{quote} {self._one_of(schema['enum'], _QUOTE)}"
        if self._is_plain(schema, "object", depth):
            return f'"{{" {self._members(schema, depth)} "}}"'
        if self._is_plain(schema, "array", depth):
            item = self._value(schema.get("items", {}), depth + 1)
            return f'"[" {self._items(schema, item)} "]"'
        return self._json(schema)
