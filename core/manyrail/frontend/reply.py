"""A reply as a sequence of parts, and the stream of neutral events that every API encodes.

For each part, a reader yields `PartStarted`, any number of `PartDelta`, and `PartEnded`. Parts
never overlap, and `ReplyFinished` comes last. Only the size of the deltas depends on when it reads.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from manyrail.frontend.outputs import CompletionOutput
from manyrail.sdk.scheduling import FinishReason
from manyrail.text.tools.output_parser import ToolCall

PartKind = Literal["reasoning", "text", "tool_call"]


@dataclass(eq=False)
class ReplyPart:
    """A run of reasoning or of text, or one tool call."""

    kind: PartKind
    text: str = ""
    """All of it so far. For a tool call, its arguments, or a custom tool's input."""
    tool_call: ToolCall | None = None


@dataclass(frozen=True, slots=True)
class PartStarted:
    part: ReplyPart


@dataclass(frozen=True, slots=True)
class PartDelta:
    part: ReplyPart
    text: str


@dataclass(frozen=True, slots=True)
class PartEnded:
    part: ReplyPart


@dataclass(frozen=True, slots=True)
class ReplyFinished:
    finish_reason: FinishReason
    stop_reason: int | str | None


ReplyEvent = PartStarted | PartDelta | PartEnded | ReplyFinished


class Reply:
    """One completion's reasoning, text and tool calls, in the order in which they were written."""

    def __init__(self, completion: CompletionOutput) -> None:
        self.completion = completion
        self.parts: list[ReplyPart] = []
        self.num_reasoning_tokens = 0
        """Of the completion's tokens, those between the markers of reasoning."""
        self._num_reasoning_chars = 0
        self._num_text_chars = 0
        self._num_tool_calls = 0

    def update(self) -> None:
        """Takes in what the completion has gained. Call it after each token."""
        completion = self.completion
        if self.parts and (call := self.parts[-1].tool_call):
            self.parts[-1].text = call.text
            if self._may_gain_arguments(call):
                return

        reasoning = completion.reasoning or ""
        self._extend("reasoning", reasoning[self._num_reasoning_chars :])
        self._num_reasoning_chars = len(reasoning)

        self._extend("text", completion.text[self._num_text_chars :])
        self._num_text_chars = len(completion.text)

        for call in completion.tool_calls[self._num_tool_calls :]:
            self.parts.append(ReplyPart("tool_call", call.text, call))
        self._num_tool_calls = len(completion.tool_calls)

    def _may_gain_arguments(self, call: ToolCall) -> bool:
        """A plugin's parser may yield text amid a call's arguments. It waits for their end."""
        completion = self.completion
        has_new_text = len(completion.text) > self._num_text_chars
        if not has_new_text or completion.finished() or call is not completion.tool_calls[-1]:
            return False
        try:
            json.loads(call.function.arguments)
        except (ValueError, RecursionError):
            return True
        return False

    def _extend(self, kind: PartKind, text: str) -> None:
        if not text:
            return
        if not self.parts or self.parts[-1].kind != kind:
            self.parts.append(ReplyPart(kind))
        self.parts[-1].text += text


class ReplyReader:
    """Turns a growing reply into events."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.is_finished = False
        self._num_started_parts = 0
        self._open_part: ReplyPart | None = None
        self._num_read_chars = 0

    def read(self) -> list[ReplyEvent]:
        """Returns the events since the last call."""
        if self.is_finished:
            return []
        events = list(self._read_open_part())
        for part in self.reply.parts[self._num_started_parts :]:
            events += self._end_open_part()
            events.append(self._start(part))
            events += self._read_open_part()

        completion = self.reply.completion
        if completion.finish_reason is not None:
            events += self._end_open_part()
            events.append(ReplyFinished(completion.finish_reason, completion.stop_reason))
            self.is_finished = True
        return events

    def _start(self, part: ReplyPart) -> ReplyEvent:
        self._open_part = part
        self._num_started_parts += 1
        self._num_read_chars = 0
        return PartStarted(part)

    def _read_open_part(self) -> Iterator[ReplyEvent]:
        part = self._open_part
        if part is not None and len(part.text) > self._num_read_chars:
            yield PartDelta(part, part.text[self._num_read_chars :])
            self._num_read_chars = len(part.text)

    def _end_open_part(self) -> Iterator[ReplyEvent]:
        if self._open_part is not None:
            yield PartEnded(self._open_part)
