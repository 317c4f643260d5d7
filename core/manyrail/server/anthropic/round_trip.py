"""Encodings for what a client must send back, but has no field for. The server keeps no state."""

import base64
import hashlib
from typing import Any

from manyrail.server.api import Json
from manyrail.text.chat.messages import parse_arguments

_HIDDEN_THINKING_PREFIX = "manyrail:"
_INVALID_JSON_KEY = "INVALID_JSON"


def thinking_signature(thinking: str, is_shown: bool) -> str:
    """Returns a digest, which is never checked, or else the thinking that its block omits."""
    if is_shown:
        return hashlib.sha256(thinking.encode()).hexdigest()
    return _HIDDEN_THINKING_PREFIX + base64.b64encode(thinking.encode()).decode()


def thinking_in_signature(signature: object) -> str:
    """Returns the thinking that a signature carries. Another server's carries none."""
    if not isinstance(signature, str) or not signature.startswith(_HIDDEN_THINKING_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_HIDDEN_THINKING_PREFIX)).decode()
    except ValueError:
        return ""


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
