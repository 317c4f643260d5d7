"""The content block of each kind of reply part: whole, and as the deltas of a stream."""

from abc import ABC, abstractmethod

import msgspec

from manyrail.frontend.reply import ReplyPart
from manyrail.server.anthropic.round_trip import thinking_signature, tool_input
from manyrail.server.api import Json
from manyrail.text.tools.output_parser import ToolCall


class ContentBlock(ABC):
    """A client that applies a block's deltas to `empty()` ends up with `whole()`."""

    is_streamed = True
    """Whether its part's text is sent as it comes."""

    def __init__(self, part: ReplyPart) -> None:
        self._part = part

    @abstractmethod
    def empty(self) -> Json: ...

    @abstractmethod
    def delta(self, text: str) -> Json: ...

    def closing_deltas(self) -> list[Json]:
        return []

    @abstractmethod
    def whole(self) -> Json: ...


class _TextBlock(ContentBlock):
    def empty(self) -> Json:
        return {"type": "text", "text": ""}

    def delta(self, text: str) -> Json:
        return {"type": "text_delta", "text": text}

    def whole(self) -> Json:
        return self.empty() | {"text": self._part.text}


class _ThinkingBlock(ContentBlock):
    def __init__(self, part: ReplyPart, is_shown: bool) -> None:
        super().__init__(part)
        self.is_streamed = is_shown

    def empty(self) -> Json:
        return {"type": "thinking", "thinking": "", "signature": ""}

    def delta(self, text: str) -> Json:
        return {"type": "thinking_delta", "thinking": text}

    def closing_deltas(self) -> list[Json]:
        return [{"type": "signature_delta", "signature": self._signature()}]

    def whole(self) -> Json:
        thinking = self._part.text if self.is_streamed else ""
        return self.empty() | {"thinking": thinking, "signature": self._signature()}

    def _signature(self) -> str:
        return thinking_signature(self._part.text, is_shown=self.is_streamed)


class _ToolUseBlock(ContentBlock):
    # Clients parse each piece of the input as it comes, and give up on the stream at a bad one.
    is_streamed = False

    def __init__(self, part: ReplyPart, call: ToolCall) -> None:
        super().__init__(part)
        self._call = call

    def empty(self) -> Json:
        name = self._call.function.name
        return {"type": "tool_use", "id": self._call.id, "name": name, "input": {}}

    def delta(self, text: str) -> Json:
        return {"type": "input_json_delta", "partial_json": text}

    def closing_deltas(self) -> list[Json]:
        return [self.delta(msgspec.json.encode(tool_input(self._part.text)).decode())]

    def whole(self) -> Json:
        return self.empty() | {"input": tool_input(self._part.text)}


def content_block(part: ReplyPart, shows_thinking: bool) -> ContentBlock:
    if part.tool_call is not None:
        return _ToolUseBlock(part, part.tool_call)
    if part.kind == "reasoning":
        return _ThinkingBlock(part, shows_thinking)
    return _TextBlock(part)
