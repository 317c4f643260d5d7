"""Makes the chat layer's errors point into the request that the client sent."""

import re
from collections.abc import Sequence

_INDEXED_FIELD = re.compile(r"\b(messages|tools)\[(\d{1,9})\]")


def rename_places(error_message: str, **places: Sequence[str]) -> str:
    """`places` has, for `messages` and `tools`, where each entry of the chat request came from."""

    def own_place(match: re.Match[str]) -> str:
        listed = places[match[1]]
        index = int(match[2])
        return listed[index] if index < len(listed) else match[0]

    return _INDEXED_FIELD.sub(own_place, error_message)
