"""Encodings for what a client must send back, but has no field for. The server keeps no state."""

import hashlib
from typing import Any

from manyrail.server.agents.packed_reasoning import pack_reasoning
from manyrail.server.api import Json
from manyrail.text.chat.messages import parse_arguments

_INVALID_JSON_KEY = "INVALID_JSON"


def thinking_signature(thinking: str, is_shown: bool) -> str:
    """Returns a digest, which is never checked, or else the thinking that its block omits."""
    if is_shown:
        return hashlib.sha256(thinking.encode()).hexdigest()
    return pack_reasoning(thinking)


def tool_input(arguments: str) -> Json:
    """Returns a call's `input`, which must be an object even if the model wrote none.

    Broken arguments are wrapped, not repaired: a tool must not run on half of its input.
    """
    parsed = parse_arguments(arguments or "{}")
    return parsed if isinstance(parsed, dict) else {_INVALID_JSON_KEY: arguments}


def tool_arguments(input_object: dict[str, Any]) -> Json | str:
    """Undoes `tool_input`, so that the model sees what it wrote."""
    text = input_object.get(_INVALID_JSON_KEY)
    return text if isinstance(text, str) and len(input_object) == 1 else input_object
