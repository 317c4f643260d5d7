"""Each part of a reply as an output item, and the events that stream it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

import msgspec

from manyrail.frontend.reply import ReplyPart
from manyrail.server.agents.packed_reasoning import pack_reasoning
from manyrail.server.api import Json
from manyrail.server.responses import items
from manyrail.server.responses.logprobs import ReplyLogprobs
from manyrail.server.responses.tools import TOOL_SEARCH, ToolKey
from manyrail.text.tools.output_parser import ToolCall


class OutputItem(ABC):
    """A part that has begun. Its events lack the `sequence_number`, which the builder adds."""

    id_prefix: ClassVar[str]

    def __init__(self, part: ReplyPart, index: int, make_id: Callable[[str], str]) -> None:
        self.part = part
        self.status = "in_progress"
        self._index = index
        self._id = make_id(self.id_prefix)

    @abstractmethod
    def _item(self, text: str | None) -> items.Item:
        """Returns the item with this text, or as it is before it has any."""

    def stored_item(self) -> items.Item:
        return msgspec.structs.replace(self._item(self.part.text), id=self._id, status=self.status)

    def to_json(self) -> Json:
        fields: Json = msgspec.to_builtins(self.stored_item())
        return {name: value for name, value in fields.items() if value is not None}

    def started(self) -> Iterator[Json]:
        fields = msgspec.to_builtins(self._item(None)) | {"id": self._id, "status": self.status}
        yield {"type": "response.output_item.added", "output_index": self._index, "item": fields}

    def grown(self, delta: str) -> Iterator[Json]:
        yield from ()

    def ended(self) -> Iterator[Json]:
        item = self.to_json()
        yield {"type": "response.output_item.done", "output_index": self._index, "item": item}

    def _event(self, name: str, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{name}", **place, **fields}


class _ContentItem(OutputItem):
    """An item whose text is its one content part."""

    content_type: ClassVar[str]

    def started(self) -> Iterator[Json]:
        yield from super().started()
        yield self._event("content_part.added", content_index=0, part=self._content_part(""))

    def grown(self, delta: str) -> Iterator[Json]:
        yield self._event(f"{self.content_type}.delta", content_index=0, delta=delta)

    def ended(self) -> Iterator[Json]:
        yield self._text_done()
        yield self._event("content_part.done", content_index=0, part=self.to_json()["content"][0])
        yield from super().ended()

    def _text_done(self) -> Json:
        return self._event(f"{self.content_type}.done", content_index=0, text=self.part.text)

    def _content_part(self, text: str) -> Json:
        part: Json = msgspec.to_builtins(self._item(text))["content"][0]
        return part


class ReasoningItem(_ContentItem):
    id_prefix = items.Reasoning.id_prefix
    content_type = "reasoning_text"

    def __init__(
        self, part: ReplyPart, index: int, make_id: Callable[[str], str], is_packed: bool
    ) -> None:
        super().__init__(part, index, make_id)
        self._is_packed = is_packed

    def _item(self, text: str | None) -> items.Item:
        if text is None:
            return items.Reasoning()
        packed = pack_reasoning(text) if self._is_packed else None
        return items.Reasoning([items.ReasoningText(text)], encrypted_content=packed)


class MessageItem(_ContentItem):
    id_prefix = items.Message.id_prefix
    content_type = "output_text"

    def __init__(
        self, part: ReplyPart, index: int, make_id: Callable[[str], str], logprobs: ReplyLogprobs
    ) -> None:
        super().__init__(part, index, make_id)
        self._logprobs = logprobs
        self._num_sent_tokens = 0

    def to_json(self) -> Json:
        fields = super().to_json()
        fields["content"][0]["logprobs"] = self._logprobs.for_item(self._tokens)
        return fields

    def grown(self, delta: str) -> Iterator[Json]:
        new_tokens = self._tokens[self._num_sent_tokens :]
        self._num_sent_tokens += len(new_tokens)
        for event in super().grown(delta):
            yield event | {"logprobs": self._logprobs.for_event(new_tokens)}

    @property
    def _tokens(self) -> range:
        return self._logprobs.positions_of(self.part)

    def _text_done(self) -> Json:
        return super()._text_done() | {"logprobs": self._logprobs.for_event(self._tokens)}

    def _item(self, text: str | None) -> items.Item:
        return items.Message("assistant", [] if text is None else [items.OutputText(text)])


class _CallItem(OutputItem):
    def __init__(
        self, part: ReplyPart, index: int, make_id: Callable[[str], str], call_id: str, key: ToolKey
    ) -> None:
        super().__init__(part, index, make_id)
        self._call_id = call_id
        self._name = key.name or ""
        self._namespace = key.namespace

    def ended(self) -> Iterator[Json]:
        """Agents run a call as soon as it is done, so one that was cut off never is."""
        if self.status == "completed":
            yield from self._input_done()
            yield from super().ended()

    def _input_done(self) -> Iterator[Json]:
        yield from ()


class _FunctionCallItem(_CallItem):
    id_prefix = items.FunctionCall.id_prefix

    def grown(self, delta: str) -> Iterator[Json]:
        yield self._event("function_call_arguments.delta", delta=delta)

    def _input_done(self) -> Iterator[Json]:
        yield self._event("function_call_arguments.done", arguments=self.part.text)

    def _item(self, text: str | None) -> items.Item:
        return items.FunctionCall(self._call_id, self._name, text or "", self._namespace)


class _CustomCallItem(_CallItem):
    id_prefix = items.CustomToolCall.id_prefix

    def grown(self, delta: str) -> Iterator[Json]:
        yield self._event("custom_tool_call_input.delta", delta=delta)

    def _input_done(self) -> Iterator[Json]:
        yield self._event("custom_tool_call_input.done", input=self.part.text)

    def _item(self, text: str | None) -> items.Item:
        return items.CustomToolCall(self._call_id, self._name, text or "", self._namespace)


class _ToolSearchItem(_CallItem):
    id_prefix = items.ToolSearchCall.id_prefix

    def _item(self, text: str | None) -> items.Item:
        try:
            arguments = msgspec.json.decode(text or "{}")
        except (msgspec.DecodeError, RecursionError):
            arguments = text
        return items.ToolSearchCall(arguments, self._call_id)


def call_item(
    part: ReplyPart, index: int, make_id: Callable[[str], str], call: ToolCall, key: ToolKey
) -> OutputItem:
    if key == TOOL_SEARCH:
        return _ToolSearchItem(part, index, make_id, call.id, key)
    item_class = _CustomCallItem if call.type == "custom" else _FunctionCallItem
    return item_class(part, index, make_id, call.id, key)
