"""The parser of every syntax that writes each argument between tags."""

import io
import json
import re
from typing import ClassVar

from manyrail.text.tools.grammar_builder import CallRules, GrammarBuilder
from manyrail.text.tools.scanner import Resumable
from manyrail.text.tools.streaming_parser import StreamingToolParser
from manyrail.text.tools.syntaxes.key_value_syntax import KeyValueSyntax
from manyrail.text.tools.tool_choice import ToolChoice
from manyrail.text.tools.value_type import ValueType

_LINE = re.compile(r"[^\n]+")


class KeyValueToolParser(StreamingToolParser):
    """Converts the calls of a subclass's `syntax` to JSON. The tool's schema types each value.

    A string streams as it is written. A value that may be anything else waits until it is complete.
    """

    syntax: ClassVar[KeyValueSyntax]

    def __init_subclass__(cls) -> None:
        cls.example = cls.syntax.example

    @classmethod
    def call_rules(cls, grammar: GrammarBuilder, tool_choice: ToolChoice) -> CallRules:
        syntax = cls.syntax
        tags = syntax.tags
        call = grammar.any_of(
            syntax.call_rule(grammar, name, constraint)
            for name, constraint in tool_choice.constraints.items()
        )
        separator = tags.call_start
        if syntax.between_blocks is not None:
            separator = tags.block_end + syntax.between_blocks + tags.block_start + separator
        calls = grammar.repeated(call, separator, tool_choice.is_parallel)
        rest = grammar.rule(f"{calls} {grammar.literal(tags.block_end)}")

        opening = tags.block_start.strip()
        before_name = (tags.block_start + tags.call_start).removeprefix(opening)
        by_opening = {opening: f"{grammar.literal(before_name)} {rest}"}
        if syntax.is_block_optional:
            by_opening[tags.call_start] = rest
        return CallRules(by_opening)

    def _parse(self) -> Resumable[None]:
        scanner = self._scanner
        tags = self.syntax.tags
        block_start = tags.block_start.strip()
        openings = [block_start]
        if self.syntax.is_block_optional:
            openings.append(tags.call_start)
        while (yield from scanner.stream_until(openings, self._emit_content)):
            is_in_block = yield from scanner.consume(block_start)
            while (yield from self._parse_call(must_be_known=not is_in_block)):
                if (yield from self._discard(tags.block_end.strip())) or not tags.call_start:
                    break

    def _parse_call(self, must_be_known: bool) -> Resumable[bool]:
        """Parses one call. Returns whether it was one, and only whitespace is left buffered."""
        tags = self.syntax.tags
        if not (yield from self._consume_tags(tags.call_start)):
            return False
        name = yield from self._parse_name()
        if not name or (must_be_known and name not in self.tools):
            return False
        if tags.name_end.strip():
            is_call = yield from self._consume_tags(tags.name_end)
        else:  # only what follows tells a name from a word
            is_call = yield from self._is_next([tags.key_start, tags.block_end])
        if not is_call:
            return False
        self._emit_name(name)
        if not (yield from self._parse_object(ValueType.of_arguments(self.tools.get(name)))):
            return False
        if tags.call_end:
            yield from self._discard(tags.call_end.strip())
        return True

    def _parse_object(self, value_type: ValueType, parent_end: str = "") -> Resumable[bool]:
        """Emits the parameters that come next. Returns False if the last one is cut off."""
        self._emit_arguments("{")
        is_first = True
        while (yield from self._is_parameter_next()):
            key, is_string = yield from self._parse_key()
            if not key:
                return False
            self._emit_key(key, is_first)
            is_first = False
            property_type = value_type.of_property(key)
            if not (yield from self._parse_value(key, property_type, is_string, parent_end)):
                return False
        return (yield from self._close("}"))

    def _parse_array(self, value_type: ValueType, parent_end: str) -> Resumable[bool]:
        self._emit_arguments("[")
        index = 0
        while (yield from self._is_parameter_next()):
            key, is_string = yield from self._parse_key()
            if not key:
                return False
            self._scanner.flush()
            if index:
                self._emit_arguments(", ")
            item_type = value_type.of_item(index)
            if not (yield from self._parse_value(key, item_type, is_string, parent_end)):
                return False
            index += 1
        return (yield from self._close("]"))

    def _close(self, bracket: str) -> Resumable[bool]:
        """Ends an object or array, unless the reply was cut off and so may lack a part of it."""
        if self.is_cut_off:
            yield from self._scanner.consume_until([])  # at most the start of a tag
            self._scanner.flush()
            return False
        self._emit_arguments(bracket)
        return True

    def _parse_key(self) -> Resumable[tuple[str, bool | None]]:
        """Consumes the tags before a value. Returns its key or "", and its `{is_string}` if any."""
        scanner = self._scanner
        tags = self.syntax.tags
        yield from scanner.consume_after_space(tags.key_start)
        key = yield from scanner.consume_until([tags.key_end[0], "\n"])
        before_flag, has_flag, after_flag = tags.key_end.partition("{is_string}")
        is_string = None
        is_complete = yield from self._consume_tags(before_flag)
        if is_complete and has_flag:
            is_string = (yield from scanner.consume_while(str.isalpha)) == "true"
            is_complete = yield from scanner.consume(after_flag)
        if not is_complete:
            if not (yield from scanner.peek()):  # cut off in the middle of a tag
                scanner.flush()
            return "", None
        return key.strip(), is_string

    def _parse_value(
        self, key: str, value_type: ValueType, is_string: bool | None, parent_end: str
    ) -> Resumable[bool]:
        """Emits a value, and consumes its end tag. Returns False if there is none."""
        if value_type.is_too_deep:
            return False
        scanner = self._scanner
        tags = self.syntax.tags
        end = tags.value_end.replace("{key}", key)
        yield from scanner.consume(tags.padding)
        scanner.flush()
        if self.syntax.is_nested and (yield from self._is_container(value_type, end)):
            return (yield from self._parse_container(value_type, end))
        return (yield from self._parse_text(value_type, is_string, end, parent_end))

    def _parse_text(
        self, value_type: ValueType, is_string: bool | None, end: str, parent_end: str
    ) -> Resumable[bool]:
        """Does the same for a value that is a string as it is, or else JSON."""
        scanner = self._scanner
        tags = self.syntax.tags
        may_be_literal = yield from self._is_next(value_type.literal_starts(is_string))
        is_streamed = value_type.may_be_string and not may_be_literal
        is_json = not is_streamed and (is_string is False or not value_type.may_be_string)
        held = io.StringIO()
        emit = self._emit_inside_string if is_streamed else held.write
        if is_streamed:
            self._emit_arguments('"')
        is_complete = False
        while (yield from scanner.stream_until([tags.padding + end, end], emit)):
            is_padded = (yield from scanner.peek()) == tags.padding
            yield from scanner.consume(tags.padding)
            yield from scanner.consume(end)
            # Nothing is escaped, so the tag may be part of the value, as in a file about XML.
            if is_json and not is_padded and _ends_inside_json_string(held.getvalue()):
                continue
            is_complete = yield from self._can_follow_value(parent_end)
            if is_complete:
                scanner.flush()
                break
        text = held.getvalue()
        if is_complete:
            self._emit_arguments('"' if is_streamed else value_type.to_json(text, is_string))
        else:
            self._emit_unfinished(text)
        return is_complete

    def _is_container(self, value_type: ValueType, end: str) -> Resumable[bool]:
        """Whether the value that comes next consists of parameters, however few."""
        if value_type.types == {"string"}:
            return False
        if (yield from self._is_parameter_next()):
            return True
        may_be_container = bool(value_type.types & {"array", "object"})
        return (
            may_be_container and not value_type.may_be_string and (yield from self._is_next([end]))
        )

    def _parse_container(self, value_type: ValueType, end: str) -> Resumable[bool]:
        kinds = value_type.types & {"array", "object"}
        if len(kinds) == 1:
            is_array = "array" in kinds
        else:
            tags = self.syntax.tags
            is_array = yield from self._is_next([f"{tags.key_start}item{tags.key_end}"])
        parse = self._parse_array if is_array else self._parse_object
        return (yield from parse(value_type, end)) and (yield from self._discard(end))

    def _can_follow_value(self, parent_end: str) -> Resumable[bool]:
        tags = self.syntax.tags
        successors = [tags.key_start, tags.call_end, tags.block_end, tags.block_start, parent_end]
        offset = yield from self._scanner.peek_past(str.isspace)
        for successor in filter(None, map(str.strip, successors)):
            for index, expected in enumerate(successor, offset):
                char = yield from self._scanner.peek(index)
                if not char:  # the text ends with this tag, or with the start of it
                    return True
                if char != expected:
                    break
            else:
                return True
        return False

    def _is_parameter_next(self) -> Resumable[bool]:
        key_start = self.syntax.tags.key_start
        if not (yield from self._is_next([key_start])):
            return False
        # Where a key is the name of its tag, an end tag begins alike.
        return not (self.syntax.is_nested and (yield from self._is_next([f"{key_start}/"])))

    def _is_next(self, tags: list[str]) -> Resumable[bool]:
        """Whether one of `tags` comes next, after any whitespace. Consumes nothing."""
        offset = yield from self._scanner.peek_past(str.isspace)
        return (yield from self._scanner.starts_with([tag.strip() for tag in tags], offset))

    def _consume_tags(self, tags: str) -> Resumable[bool]:
        """Consumes each line of `tags`, after any whitespace."""
        for line in _LINE.findall(tags):
            if not (yield from self._scanner.consume_after_space(line)):
                return False
        return True


def _ends_inside_json_string(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated string")
    except (ValueError, RecursionError):
        pass
    return False
