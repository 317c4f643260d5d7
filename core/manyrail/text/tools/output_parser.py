"""Splits one sequence's output into reasoning, content and tool calls, streamed or not."""

import secrets
import string
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from manyrail.sdk.tools import Piece, ToolParser
from manyrail.text.tools.custom import InputDecoder
from manyrail.text.tools.reasoning import ReasoningParser
from manyrail.text.tools.streaming_parser import StreamingToolParser

# Mistral's templates accept only ids of nine letters and digits.
_CALL_ID_ALPHABET = string.ascii_letters + string.digits
_CALL_ID_LENGTH = 9


@dataclass
class Function:
    """The function that a tool call names, and its arguments."""

    name: str
    arguments: str = ""
    """JSON, as the model wrote it."""


@dataclass
class ToolCall:
    """A tool call in OpenAI's format. It can go back into a message's `tool_calls` as it is."""

    id: str
    function: Function
    type: str = "function"

    @property
    def text(self) -> str:
        """What the tool is given: a function's arguments, or a custom tool's input."""
        return self.function.arguments

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "type": self.type, self.type: asdict(getattr(self, self.type))}


@dataclass
class Custom:
    """The custom tool that a tool call names, and its input."""

    name: str
    input: str = ""


@dataclass(kw_only=True)
class CustomToolCall(ToolCall):
    """A call to a custom tool. `function` is the call that the model wrote for it."""

    custom: Custom
    type: str = "custom"

    @property
    def text(self) -> str:
        return self.custom.input


class ParsedOutput(Protocol):
    """The fields of a `CompletionOutput` that parsing uses. It only appends to the first three."""

    text: str
    reasoning: str | None
    tool_calls: list[ToolCall]

    @property
    def finish_reason(self) -> str | None: ...


class _CallsInReasoning:
    """Holds reasoning back from its first tool call on, until it is clear what the model meant.

    If an answer follows, the call was a draft. If the model stops, it is waiting for the result.
    """

    def __init__(self, tool_parser: ToolParser) -> None:
        self._tool_parser = tool_parser
        self._held_deltas: list[Piece] = []
        self.held_text = ""

    def feed(self, text: str) -> str:
        """Returns the reasoning that is certain to come before any call."""
        self.held_text += text
        released = ""
        for kind, piece in self._tool_parser.feed(text):
            if kind == "content" and not self._held_deltas:
                released += piece
            else:
                self._held_deltas.append((kind, piece))
        self.held_text = self.held_text.removeprefix(released)
        return released

    def finish(self) -> tuple[str, list[Piece]]:
        """Splits the held text into reasoning, and the deltas of its calls."""
        deltas = [*self._held_deltas, *self._tool_parser.finish()]
        reasoning = "".join(piece for kind, piece in deltas if kind == "content")
        call_deltas = [delta for delta in deltas if delta[0] != "content"]
        return reasoning.rstrip() if call_deltas else reasoning, call_deltas


class ChatOutputParser:
    """Runs detokenized text through the reasoning parser and then the tool parser, into `output`.

    If there are tool calls, whitespace at either end of the content is dropped: it only separated
    the content from the calls. `tool_parser_for_reasoning` looks for calls in the reasoning.
    """

    def __init__(
        self,
        output: ParsedOutput,
        reasoning_parser: ReasoningParser | None,
        tool_parser: ToolParser | None,
        parallel_tool_calls: bool,
        tool_parser_for_reasoning: ToolParser | None = None,
        custom_tool_names: Container[str] = (),
    ) -> None:
        self._output = output
        self._reasoning_parser = reasoning_parser
        self._tool_parser = tool_parser
        self._parallel_tool_calls = parallel_tool_calls
        self._custom_tool_names = custom_tool_names
        self._input_decoder = InputDecoder()
        self._calls_in_reasoning = None
        if tool_parser_for_reasoning is not None:
            self._calls_in_reasoning = _CallsInReasoning(tool_parser_for_reasoning)
        self._pending_whitespace = ""
        self.began_disallowed_parallel_call = False
        """Set when the model begins a second call without `parallel_tool_calls`."""

    @property
    def is_in_reasoning(self) -> bool:
        return self._reasoning_parser is not None and self._reasoning_parser.state == "open"

    def feed(self, text: str) -> None:
        reasoning = ""
        if self._reasoning_parser:
            reasoning, text = self._reasoning_parser.feed(text)
        self._add_reasoning(reasoning)
        self._add_answer(text)

    def finish(self) -> None:
        """Flushes whatever the parsers have buffered."""
        is_cut_off = self._output.finish_reason != "stop"
        if isinstance(self._tool_parser, StreamingToolParser):
            self._tool_parser.is_cut_off = is_cut_off
        if self._reasoning_parser is not None:
            reasoning, answer = self._reasoning_parser.finish()
            self._add_reasoning(reasoning)
            self._add_answer(answer)
        if self._tool_parser is not None:
            self._apply_deltas(self._tool_parser.finish())
        if is_cut_off:
            self._keep_calls_as_reasoning()
        if self._calls_in_reasoning is not None:
            reasoning, call_deltas = self._calls_in_reasoning.finish()
            self._calls_in_reasoning = None
            self._add_reasoning(reasoning)
            self._apply_deltas(call_deltas)
        self._end_call()
        if not self._output.tool_calls:
            self._output.text += self._pending_whitespace

    def _keep_calls_as_reasoning(self) -> None:
        if self._calls_in_reasoning is not None:
            held_text = self._calls_in_reasoning.held_text
            self._calls_in_reasoning = None
            self._add_reasoning(held_text)

    def _add_reasoning(self, text: str) -> None:
        if text and self._calls_in_reasoning is not None:
            text = self._calls_in_reasoning.feed(text)
        if text:
            self._output.reasoning = (self._output.reasoning or "") + text

    def _add_answer(self, text: str) -> None:
        """Adds text from after the reasoning, which may be content or tool calls."""
        if text.strip():
            self._keep_calls_as_reasoning()
        if self._tool_parser is None:
            self._output.text += text
        elif text:
            self._apply_deltas(self._tool_parser.feed(text))

    def _apply_deltas(self, deltas: Iterable[Piece]) -> None:
        calls = self._output.tool_calls
        for kind, text in deltas:
            if kind == "name" and calls and not self._parallel_tool_calls:
                self.began_disallowed_parallel_call = True
            if self.began_disallowed_parallel_call:
                return
            if kind == "name":
                self._end_call()
                self._begin_call(text)
            elif kind == "arguments":
                self._add_arguments(calls[-1], text)
            else:
                self._add_content(text)

    def _begin_call(self, name: str) -> None:
        call = ToolCall(_new_call_id(), Function(name))
        if name in self._custom_tool_names:
            call = CustomToolCall(call.id, call.function, custom=Custom(name))
            self._input_decoder = InputDecoder()
        self._output.tool_calls.append(call)

    def _add_arguments(self, call: ToolCall, text: str) -> None:
        call.function.arguments += text
        if isinstance(call, CustomToolCall):
            call.custom.input += self._input_decoder.feed(text)

    def _end_call(self) -> None:
        calls = self._output.tool_calls
        if calls and isinstance(calls[-1], CustomToolCall):
            calls[-1].custom.input += self._input_decoder.finish()

    def _add_content(self, text: str) -> None:
        stripped = text.rstrip()
        if stripped:
            if self._output.tool_calls and not self._output.text:
                self._output.text += stripped.lstrip()
            else:
                self._output.text += self._pending_whitespace + stripped
            self._pending_whitespace = ""
        self._pending_whitespace += text[len(stripped) :]


def _new_call_id() -> str:
    return "".join(secrets.choice(_CALL_ID_ALPHABET) for _ in range(_CALL_ID_LENGTH))
