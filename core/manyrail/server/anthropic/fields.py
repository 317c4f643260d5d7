"""Reads a request's nested objects, with errors that give the path of the field at fault.

Unlike pydantic, it lets go of the GIL while it goes through a long conversation.
"""

from collections.abc import Iterator
from typing import NoReturn, TypeVar

from manyrail.frontend.validation.fields import raise_invalid
from manyrail.sdk.errors import RequestError

T = TypeVar("T")

_TYPE_NAMES: dict[type, str] = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    dict: "an object",
    list: "a list",
}


class JsonObject:
    """An object in a request, and its path there. Null is the same as absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise_invalid(path or "the request", "a JSON object", value)
        self.fields = value
        self.path = path

    def get(self, key: str, value_type: type[T]) -> T | None:
        return None if self.fields.get(key) is None else self.require(key, value_type)

    def require(self, key: str, value_type: type[T]) -> T:
        value = self.fields.get(key)
        if not isinstance(value, value_type):
            raise_invalid(self._path_of(key), _TYPE_NAMES[value_type], value)
        return value

    def choice(self, key: str, *choices: str, default: str | None = None) -> str:
        value = self.fields.get(key)
        if value is None:
            value = default
        if value not in choices:
            raise_invalid(self._path_of(key), f"one of {', '.join(choices)}", value)
        return str(value)

    def child(self, key: str) -> "JsonObject":
        """Returns the object under `key`, which is empty if there is none."""
        return JsonObject(self.get(key, dict) or {}, self._path_of(key))

    def children(self, key: str) -> Iterator["JsonObject"]:
        for index, item in enumerate(self.get(key, list) or ()):
            yield JsonObject(item, f"{self._path_of(key)}[{index}]")

    def blocks(self, key: str) -> Iterator["JsonObject"]:
        """Yields content blocks. A string is short for one text block."""
        text = self.fields.get(key)
        if isinstance(text, str):
            yield JsonObject({"type": "text", "text": text}, self._path_of(key))
        else:
            yield from self.children(key)

    def refuse(self, key: str) -> NoReturn:
        path = self._path_of(key)
        raise RequestError(f"{path} is not supported", path)

    def _path_of(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key
