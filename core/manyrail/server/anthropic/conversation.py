"""Translates `system` and `messages`, with their content blocks, into chat messages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from manyrail.sdk.errors import RequestError
from manyrail.server.agents.packed_reasoning import unpack_reasoning
from manyrail.server.agents.tool_media import OMITTED_FILE, OMITTED_IMAGE, ToolImageFilter
from manyrail.server.anthropic.fields import JsonObject
from manyrail.server.anthropic.round_trip import tool_arguments
from manyrail.server.api import Json
from manyrail.text.chat.image_parts import ImagePart

# Claude Code's changes with each request, so nothing after it would hit the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_CONTENT_TYPES = ("text", "image", "document", "search_result")

_Part = str | ImagePart


@dataclass
class _ChatMessage:
    """A chat message, and the path of what it comes from."""

    role: str
    path: str
    parts: list[_Part] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    tool_call_id: str | None = None

    def to_json(self) -> Json:
        return {
            "role": self.role,
            "content": [_part_to_json(part) for part in self.parts],
            "reasoning": "\n\n".join(self.thinking) or None,
            "tool_calls": self.tool_calls or None,
            "tool_call_id": self.tool_call_id,
        }


class Conversation:
    """A request's conversation. Adjacent messages of the user, or the assistant, are one turn."""

    def __init__(self, request: JsonObject, tool_images: ToolImageFilter) -> None:
        self._tool_images = tool_images
        self._messages: list[_ChatMessage] = []
        self.latest_output_config: JsonObject | None = None
        """That of the last system message that has one."""

        messages = list(request.children("messages"))
        if not messages:
            raise RequestError("messages must be a list of at least one message", "messages")
        roles = [message.choice("role", "user", "assistant", "system") for message in messages]
        last_user_index = max((i for i, role in enumerate(roles) if role == "user"), default=-1)

        self._add_system_text(request.blocks("system"), "system")
        for index, (message, role) in enumerate(zip(messages, roles, strict=True)):
            if role == "system":
                self._add_system(message, is_before_user=index < last_user_index)
            elif message.fields.get("content") is None:
                raise RequestError(f"{message.path} needs content", "messages")
            elif role == "user":
                self._add_user(message)
            else:
                self._add_assistant(message)
        self.ends_with_prefill = self._settle_prefill()

    def chat_messages(self) -> list[Json]:
        return [message.to_json() for message in self._messages]

    def images(self) -> list[ImagePart]:
        parts = (part for message in self._messages for part in message.parts)
        return [part for part in parts if isinstance(part, ImagePart)]

    def paths(self) -> list[str]:
        """Returns where in the request each chat message comes from."""
        return [message.path for message in self._messages]

    def _add_system(self, message: JsonObject, is_before_user: bool) -> None:
        output_config = message.child("output_config")
        if output_config.fields:
            self.latest_output_config = output_config
        clear_at = message.choice("clear_at", "never", "next_user_message", default="never")
        if clear_at == "never" or not is_before_user:
            self._add_system_text(message.blocks("content"), message.path)

    def _add_system_text(self, blocks: Iterator[JsonObject], path: str) -> None:
        parts: list[_Part] = []
        for block in blocks:
            block.choice("type", "text")
            if text := _BILLING_HEADER.sub("", block.require("text", str)):
                parts.append(text)
        if parts:
            self._messages.append(_ChatMessage("system", path, parts))

    def _add_user(self, message: JsonObject) -> None:
        parts: list[_Part] = []
        has_results = False
        for block in message.blocks("content"):
            if block.choice("type", *_CONTENT_TYPES, "tool_result") == "tool_result":
                parts += self._add_tool_result(block)
                has_results = True
            else:
                parts += _read_content(block)
        if parts or not has_results:
            self._turn_of("user", message.path).parts += parts

    def _add_tool_result(self, block: JsonObject) -> list[ImagePart]:
        """Returns its images, for the user's turn: few templates show those of a tool."""
        parts: list[_Part] = []
        for child in block.blocks("content"):
            if child.choice("type", *_CONTENT_TYPES, "tool_reference") == "tool_reference":
                parts.append(f"The tool {child.require('tool_name', str)} is available.")
            elif _is_file(child):
                parts.append(OMITTED_FILE)
            else:
                parts += map(self._filter_tool_image, _read_content(child))

        text = "\n".join(part for part in parts if isinstance(part, str))
        status = block.choice("status", "completed", "failed", default="completed")
        if block.get("is_error", bool) or status == "failed":
            text = f"Error: {text}"
        call_id = block.require("tool_use_id", str)
        self._messages.append(_ChatMessage("tool", block.path, [text], tool_call_id=call_id))
        return [part for part in parts if isinstance(part, ImagePart)]

    def _filter_tool_image(self, part: _Part) -> _Part:
        is_omitted = isinstance(part, ImagePart) and self._tool_images.omits_next()
        return OMITTED_IMAGE if is_omitted else part

    def _add_assistant(self, message: JsonObject) -> None:
        turn = self._turn_of("assistant", message.path)
        for block in message.blocks("content"):
            match block.choice("type", "text", "thinking", "redacted_thinking", "tool_use"):
                case "text":
                    turn.parts.append(block.require("text", str))
                case "thinking":
                    hidden = unpack_reasoning(block.fields.get("signature"))
                    if thinking := block.require("thinking", str) or hidden:
                        turn.thinking.append(thinking)
                case "tool_use":
                    turn.tool_calls.append(_read_tool_use(block))

    def _turn_of(self, role: str, path: str) -> _ChatMessage:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_ChatMessage(role, path))
        return self._messages[-1]

    def _settle_prefill(self) -> bool:
        """Returns whether the reply continues the last message. An empty prefill is dropped."""
        if not self._messages:
            return False
        last = self._messages[-1]
        if last.role != "assistant" or last.tool_calls:
            return False
        if any(last.parts) or last.thinking:
            return True
        self._messages.pop()
        return False


def _read_tool_use(block: JsonObject) -> Json:
    arguments = tool_arguments(block.require("input", dict))
    function = {"name": block.require("name", str), "arguments": arguments}
    return {"id": block.require("id", str), "type": "function", "function": function}


def _read_content(block: JsonObject) -> list[_Part]:
    match block.fields["type"]:
        case "text":
            return [block.require("text", str)]
        case "image":
            return [_read_image(block)]
        case _:
            return _read_document(block)


def _read_image(block: JsonObject) -> ImagePart:
    block.child("transformations").choice("oversized_image", "downsize", default="downsize")
    source = block.child("source")
    if source.choice("type", "base64", "url") == "url":
        return ImagePart(block.path, source.require("url", str))
    return ImagePart(block.path, f"data:;base64,{source.require('data', str)}")


def _read_document(block: JsonObject) -> list[_Part]:
    """Returns a text document or a search result, under the lines that describe it."""
    if block.child("citations").get("enabled", bool):
        block.refuse("citations")
    is_search_result = block.fields["type"] == "search_result"
    labels = ("title", "source") if is_search_result else ("title", "context")
    parts: list[_Part] = [
        f"{label.capitalize()}: {text}" for label in labels if (text := block.get(label, str))
    ]

    source = block if is_search_result else block.child("source")
    if not is_search_result:
        if _is_file(block):
            message = f"{source.path}: PDF and file documents are not supported; send their text"
            raise RequestError(message, "messages")
        if source.choice("type", "text", "content") == "text":
            return [*parts, source.require("data", str)]
    for child in source.blocks("content"):
        child.choice("type", "text", "image")
        parts += _read_content(child)
    return parts


def _is_file(block: JsonObject) -> bool:
    if block.fields["type"] != "document":
        return False
    return block.child("source").fields.get("type") in ("base64", "url", "file")


def _part_to_json(part: _Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": part.source}
