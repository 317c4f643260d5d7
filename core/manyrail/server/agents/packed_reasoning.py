"""Carries reasoning in a field that clients send back unread. It is encoded, not encrypted."""

import base64

_PREFIX = "manyrail:"


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str:
    """Returns nothing for what another server has written, or a client has damaged."""
    if not isinstance(packed, str) or not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
