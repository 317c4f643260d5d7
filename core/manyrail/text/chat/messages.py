"""Normalizes OpenAI-style chat messages into the form that chat templates expect."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from manyrail.sdk.errors import RequestError
from manyrail.text.chat.image_parts import is_image_part, join_parts

Message = Mapping[str, Any]
"""A message as a client sends it."""
ChatMessages = list[dict[str, Any]]
"""Normalized messages: `content` is text, with markers for any images, and no value is None."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # each template reads one
CUSTOM_INPUT_KEY = "input"  # the one argument of the function that stands for a custom tool

_TEXT_KEY_BY_PART_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
_MAX_ARGUMENTS_DEPTH = 64  # templates and the JSON encoder recurse


def normalize_messages(
    messages: Sequence[Message], keep_developer: bool, keep_parts: bool
) -> ChatMessages:
    """Validates and normalizes messages. Without `keep_developer`, that role becomes "system"."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    return [
        _normalize_message(message, index, keep_developer, keep_parts)
        for index, message in enumerate(messages)
    ]


def _normalize_message(
    message: object, index: int, keep_developer: bool, keep_parts: bool
) -> dict[str, Any]:
    where = f"messages[{index}]"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", "messages")
    # Templates test whether a key is there, so a null must not be.
    result = {key: value for key, value in message.items() if value is not None}
    if result["role"] == "developer" and not keep_developer:
        result["role"] = "system"
    result["content"] = _content_to_text(result.get("content", ""), index, keep_parts)
    reasoning_keys = [key for key in REASONING_KEYS if key in result]
    if reasoning_keys:
        result |= dict.fromkeys(REASONING_KEYS, result[reasoning_keys[0]])
    if result.pop("function_call", None):
        raise RequestError(f"{where}.function_call is not supported; use tool_calls", "messages")
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list", "messages")
        result["tool_calls"] = [_normalize_tool_call(call, where) for call in calls]
    return result


def _content_to_text(content: object, message_index: int, keep_parts: bool) -> str:
    """Parts that are kept, as they are beside an image, can be split again for the template."""
    where = f"messages[{message_index}]"
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where}.content must be text or a list of parts", "messages")
    if keep_parts or any(map(is_image_part, content)):
        texts = [None if is_image_part(part) else _part_to_text(part, where) for part in content]
        return join_parts(texts, message_index)
    return "\n".join(_part_to_text(part, where) for part in content)


def _part_to_text(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if (
        not isinstance(part, Mapping)
        or not isinstance(kind, str)
        or kind not in _TEXT_KEY_BY_PART_TYPE
    ):
        raise RequestError(
            f"{where} has a part of type {kind!r:.40}; only text and images are supported",
            "messages",
        )
    text = part.get(_TEXT_KEY_BY_PART_TYPE[kind])
    if not isinstance(text, str):
        raise RequestError(f"{where} has a {kind} part without text", "messages")
    return text


def _normalize_tool_call(call: object, where: str) -> dict[str, Any]:
    if dataclasses.is_dataclass(call) and not isinstance(call, type):  # from one of our outputs
        call = dataclasses.asdict(call)
    if isinstance(call, Mapping) and call.get("type") == "custom":
        call = _as_function_call(call, where)
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and function.get("name")):
        raise RequestError(f"{where} has a tool call without a function's name", "messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_arguments(arguments)
    normalized = {**call, "function": {**function, "arguments": arguments}}
    normalized.setdefault("type", "function")
    return normalized


def _as_function_call(call: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Turns a custom tool's call back into the function call that the model wrote."""
    match call.get("custom"):
        case {"name": str(name), "input": str(text)} if name:
            function = {"name": name, "arguments": {CUSTOM_INPUT_KEY: text}}
            others = {key: value for key, value in call.items() if key != "custom"}
            return others | {"type": "function", "function": function}
    raise RequestError(f"{where} has a custom tool call without a name and an input", "messages")


def parse_arguments(text: str) -> object:
    """Parses a tool call's arguments: the API sends JSON text, and templates expect the object.

    What a model wrote may be truncated or malformed, and then stays text.
    """
    try:
        arguments = json.loads(text)
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape may be half a surrogate pair
    except (ValueError, RecursionError):
        return text
    if arguments is None:  # how some clients write a call without arguments
        return {}
    return arguments if isinstance(arguments, dict) and not _is_too_deep(arguments) else text


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(_MAX_ARGUMENTS_DEPTH):
        children: list[Any] = []
        for container in level:
            children += container.values() if isinstance(container, dict) else container
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
