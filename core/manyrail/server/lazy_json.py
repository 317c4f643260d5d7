"""JSON that is written piece by piece: an iterator in it is an array whose items come on demand.

So a reply of any size is never in memory whole, and other work can run between its pieces.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

_GAP = b"\0"  # JSON never holds this byte unescaped


def encode(content: object) -> Iterator[bytes]:
    arrays: list[Iterator[object]] = []

    def leave_gap(array: Iterator[object]) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_GAP)

    first, *rest = msgspec.json.encode(content, enc_hook=leave_gap).split(_GAP)
    yield first
    for array, following in zip(arrays, rest, strict=True):
        yield b"["
        for index, item in enumerate(array):
            if index:
                yield b","
            yield from encode(item)
        yield b"]" + following


def evaluate(content: object) -> Any:
    """The same value with lists in place of its iterators."""
    return msgspec.to_builtins(content, enc_hook=list)
