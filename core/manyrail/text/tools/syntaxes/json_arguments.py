"""The syntaxes in which special tokens surround a tool's name and its JSON arguments."""
# ruff: noqa: RUF001

import re
from typing import ClassVar

from manyrail.text.tools.channels import BODY_START, HARMONY_CALL_START
from manyrail.text.tools.grammar_builder import CallRules, GrammarBuilder
from manyrail.text.tools.scanner import Resumable
from manyrail.text.tools.streaming_parser import StreamingToolParser
from manyrail.text.tools.tool_choice import ToolChoice

_FUNCTIONS = "functions."
_CALL_INDEX = re.compile(r":\d+$")

# DeepSeek spells its tokens with fullwidth bars, and with SentencePiece's sign for a space.
_CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
_CALLS_END = "<｜tool▁calls▁end｜>"
_CALL_BEGIN = "<｜tool▁call▁begin｜>"
_CALL_END = "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"


class SectionToolParser(StreamingToolParser):
    """One section that holds all the calls. Whitespace may come before each of their delimiters."""

    section_start: ClassVar[str]
    section_end: ClassVar[str]
    before_name: ClassVar[tuple[str, ...]]
    before_arguments: ClassVar[tuple[str, ...]]
    after_arguments: ClassVar[tuple[str, ...]]

    def _tool_name(self, written: str) -> str:
        return written

    def _parse(self) -> Resumable[None]:
        while (yield from self._parse_content_until(self.section_start)):
            while (yield from self._parse_call()):
                yield from self._discard(self.section_end)

    def _parse_call(self) -> Resumable[bool]:
        """Parses one call, and returns whether it was one."""
        if not (yield from self._consume_all(self.before_name)):
            return False
        name = self._tool_name((yield from self._parse_name()))
        if not (name and (yield from self._consume_all(self.before_arguments))):
            return False
        yield from self._scanner.consume_while(str.isspace)
        if (yield from self._scanner.starts_with(self.after_arguments)):
            self._emit_name(name)
            self._emit_arguments("{}")
        elif (yield from self._scanner.peek()) == "{":
            self._emit_name(name)
            yield from self._scanner.consume_json(self.markers, self._emit_arguments)
        else:
            return False
        for delimiter in self.after_arguments:
            yield from self._discard(delimiter)
        return True

    def _consume_all(self, delimiters: tuple[str, ...]) -> Resumable[bool]:
        for delimiter in delimiters:
            if not (yield from self._scanner.consume_after_space(delimiter)):
                return False
        return True


class DeepSeekV31ToolParser(SectionToolParser):
    """DeepSeek V3.1's: the name, a separator token and the arguments."""

    section_start = _CALLS_BEGIN
    section_end = _CALLS_END
    before_name = (_CALL_BEGIN,)
    before_arguments = (_SEPARATOR,)
    after_arguments = (_CALL_END,)

    markers = (_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR)
    layout = (
        _CALLS_BEGIN + _CALL_BEGIN,
        _SEPARATOR,
        _CALL_END + _CALL_BEGIN,
        _CALL_END + _CALLS_END,
    )
    example = f'{layout[0]}tool_name{layout[1]}{{"key": "value"}}{layout[3]}'


class DeepSeekV3ToolParser(SectionToolParser):
    """DeepSeek V3's and R1's: the same tokens, with the arguments in a Markdown code block."""

    section_start = _CALLS_BEGIN
    section_end = _CALLS_END
    before_name = (_CALL_BEGIN, "function", _SEPARATOR)
    before_arguments = ("```json",)
    after_arguments = ("```", _CALL_END)

    markers = DeepSeekV31ToolParser.markers
    layout = (
        f"{_CALLS_BEGIN}{_CALL_BEGIN}function{_SEPARATOR}",
        "\n```json\n",
        f"\n```{_CALL_END}\n{_CALL_BEGIN}function{_SEPARATOR}",
        f"\n```{_CALL_END}{_CALLS_END}",
    )
    example = f'{layout[0]}tool_name{layout[1]}{{"key": "value"}}{layout[3]}'


class KimiK2ToolParser(SectionToolParser):
    """Kimi K2's, where the call's id stands for the name: `functions.NAME:INDEX`."""

    section_start = "<|tool_calls_section_begin|>"
    section_end = "<|tool_calls_section_end|>"
    before_name = ("<|tool_call_begin|>",)
    before_arguments = ("<|tool_call_argument_begin|>",)
    after_arguments = ("<|tool_call_end|>",)

    markers = (section_start, section_end, *before_name, *before_arguments, *after_arguments)
    example = (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.tool_name:0"
        '<|tool_call_argument_begin|>{"key": "value"}<|tool_call_end|><|tool_calls_section_end|>'
    )

    @classmethod
    def call_rules(cls, grammar: GrammarBuilder, tool_choice: ToolChoice) -> CallRules:
        after_name = f'":" /[0-9]{{1,4}}/ {grammar.literal(*cls.before_arguments)}'
        body = grammar.any_of(
            f"{grammar.literal(name)} {after_name} {grammar.json_arguments(name, constraint)}"
            for name, constraint in tool_choice.constraints.items()
        )
        start = grammar.literal(cls.before_name[0] + _FUNCTIONS)
        call = grammar.rule(f"{start} {body} {grammar.literal(*cls.after_arguments)}")
        calls = grammar.repeated(call, "", tool_choice.is_parallel)
        return CallRules({cls.section_start: f"{calls} {grammar.literal(cls.section_end)}"})

    def _tool_name(self, written: str) -> str:
        return _CALL_INDEX.sub("", written.removeprefix(_FUNCTIONS))


class HarmonyToolParser(StreamingToolParser):
    """gpt-oss's: a message to `functions.NAME`, as `HarmonyFormat` passes it on.

    The reply ends with that message, so it has at most one call.
    """

    reasoning_parser = "openai_gptoss"
    example = ' to=functions.tool_name<|channel|>commentary json<|message|>{"key": "value"}'

    @classmethod
    def call_rules(cls, grammar: GrammarBuilder, tool_choice: ToolChoice) -> CallRules:
        content_type = f'(" "? {grammar.literal("<|constrain|>")} "json" | " " "json")?'
        calls = []
        for name, constraint in tool_choice.constraints.items():
            # The model tends to write the first order, and its chat template the second.
            channel_first = grammar.literal(f"{HARMONY_CALL_START}{_FUNCTIONS}{name}")
            recipient_first = grammar.literal(f" to={_FUNCTIONS}{name}<|channel|>commentary")
            body = f"{grammar.literal(BODY_START)} {grammar.json_arguments(name, constraint)}"
            calls.append(f"({channel_first} | {recipient_first}) {content_type} {body}")
        return CallRules({"": grammar.any_of(calls)})

    def _parse(self) -> Resumable[None]:
        scanner = self._scanner
        while (yield from self._parse_content_until(HARMONY_CALL_START)):
            recipient = yield from scanner.consume_until([BODY_START])
            name = recipient.removeprefix(_FUNCTIONS)
            if not (name and (yield from scanner.consume(BODY_START))):
                continue
            self._emit_name(name)
            if (yield from scanner.starts_with(["<|call|>"])) and not self.is_cut_off:
                self._emit_arguments("{}")
            yield from scanner.stream_until(["<|call|>"], self._emit_arguments)
            yield from self._discard("<|call|>")
