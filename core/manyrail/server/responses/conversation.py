"""Translates items into chat messages."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from manyrail.sdk.errors import RequestError
from manyrail.server.agents.tool_media import OMITTED_FILE, OMITTED_IMAGE, ToolImageFilter
from manyrail.server.api import Json
from manyrail.server.responses.items import (
    AdditionalTools,
    Call,
    ContentPart,
    CustomToolCall,
    FunctionCall,
    FunctionCallOutput,
    InputFile,
    InputImage,
    Item,
    Message,
    Reasoning,
    ToolSearchOutput,
    field_at,
)
from manyrail.server.responses.tools import TOOL_SEARCH, ToolKey, ToolSet


class PlacedItem(NamedTuple):
    where: str
    """Its place in the request, for errors."""
    item: Item


@dataclass
class Turn:
    """A chat message, and the places in the request that it and its images came from."""

    where: str
    message: Json
    image_places: list[str] = field(default_factory=list)
    has_tools_images: bool = False

    @property
    def role(self) -> str:
        """Who it is from. Tools' images are in a user message, but begin no turn of the user's."""
        return "tool" if self.has_tools_images else str(self.message["role"])


def to_turns(
    instructions: str | None, items: Sequence[PlacedItem], tools: ToolSet, max_images: int
) -> list[Turn]:
    tool_images = ToolImageFilter()
    turns = list(_item_turns(items, tools, tool_images))
    num_images = sum(len(turn.image_places) for turn in turns)
    if num_images > max_images:
        turns = list(_item_turns(items, tools, tool_images.fitted(num_images, max_images)))
    if not turns:
        raise RequestError("input must be text, or a list with at least one message", "input")
    if instructions:
        turns.insert(0, Turn("instructions", {"role": "system", "content": instructions}))
    return turns


def drop_earlier_reasoning(turns: Sequence[Turn]) -> None:
    """Keeps only the reasoning since the user's last message."""
    user_indices = [index for index, turn in enumerate(turns) if turn.role == "user"]
    for turn in turns[: max(user_indices, default=0)]:
        turn.message.pop("reasoning", None)


def _item_turns(
    items: Sequence[PlacedItem], tools: ToolSet, tool_images: ToolImageFilter
) -> Iterator[Turn]:
    visible = (placed for placed in items if not isinstance(placed.item, AdditionalTools))
    for author, run in groupby(visible, key=lambda placed: _author(placed.item)):
        if author == "assistant":
            yield _assistant_turn(list(run), tools)
        elif author == "tool":
            yield from _tool_turns(list(run), tool_images)
        else:
            yield from (_message_turn(at, item) for at, item in run if isinstance(item, Message))


def _author(item: Item) -> str:
    if isinstance(item, Message):
        return item.role
    return "assistant" if isinstance(item, Reasoning | Call) else "tool"


def _message_turn(where: str, message: Message) -> Turn:
    turn = Turn(where, {"role": message.role, "content": []})
    for index, part in enumerate(message.parts):
        _add_part(turn, part, f"{where}.content[{index}]")
    return turn


def _assistant_turn(run: Sequence[PlacedItem], tools: ToolSet) -> Turn:
    """Puts a reply's items back into one message, so that it renders as the model wrote it."""
    reasoning = ""
    text = ""
    calls = []
    previous: Item | None = None
    for where, item in run:
        if isinstance(item, Reasoning):
            reasoning += item.text
        elif isinstance(item, Message):
            if isinstance(previous, Message):  # one reply never has two in a row
                text += "\n\n"
            text += _assistant_text(where, item)
        elif isinstance(item, Call):
            calls.append(_chat_call(item, tools))
        previous = item

    message: Json = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return Turn(run[0].where, message)


def _assistant_text(where: str, message: Message) -> str:
    texts = [part.text for part in message.parts if not isinstance(part, InputImage)]
    if len(texts) < len(message.parts):
        raise RequestError(f"{where} is the assistant's, and cannot have an image", "input")
    return "".join(texts)


def _chat_call(call: Call, tools: ToolSet) -> Json:
    if isinstance(call, CustomToolCall):
        name = tools.name_for_model(ToolKey(call.namespace, call.name))
        return {"id": call.call_id, "type": "custom", "custom": {"name": name, "input": call.input}}
    key = ToolKey(call.namespace, call.name) if isinstance(call, FunctionCall) else TOOL_SEARCH
    arguments = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)
    function = {"name": tools.name_for_model(key), "arguments": arguments}
    return {"id": call.call_id or "", "type": "function", "function": function}


def _tool_turns(run: Sequence[PlacedItem], tool_images: ToolImageFilter) -> Iterator[Turn]:
    """Few templates show a tool's images, so a user's message has them, after all the results."""
    images = Turn(run[0].where, {"role": "user", "content": []}, has_tools_images=True)
    for where, item in run:
        assert isinstance(item, FunctionCallOutput | ToolSearchOutput)
        texts = []
        if isinstance(item, ToolSearchOutput):
            texts.append(_describe_search_result(item))
        elif isinstance(item.output, str):
            texts.append(item.output)
        else:
            for index, part in enumerate(item.output):
                match part:
                    case InputFile():
                        texts.append(OMITTED_FILE)
                    case InputImage() if tool_images.omits_next():
                        texts.append(OMITTED_IMAGE)
                    case InputImage():
                        _add_part(images, part, f"{where}.output[{index}]")
                    case _:
                        texts.append(part.text)
        message = {"role": "tool", "tool_call_id": item.call_id, "content": "\n".join(texts)}
        yield Turn(where, message)
    if images.image_places:
        yield images


def _describe_search_result(result: ToolSearchOutput) -> str:
    """The tools themselves join those that the model is offered."""
    names = [str(tool.get("name", tool.get("type"))) for tool in result.tools]
    return f"Now available: {', '.join(names)}" if names else "No tools were found."


def _add_part(turn: Turn, part: ContentPart, where: str) -> None:
    if not isinstance(part, InputImage):
        turn.message["content"].append({"type": "text", "text": part.text})
        return
    if part.image_url is None:
        raise RequestError(f"{where} needs image_url; file_id is not supported", field_at(where))
    turn.message["content"].append({"type": "image_url", "image_url": part.image_url})
    turn.image_places.append(where)
