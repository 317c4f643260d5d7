"""What the formats share that write a call as `{"name": ..., "arguments": {...}}`."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from manyrail.sdk.tools import Piece, ToolParser
from manyrail.text.tools.scanner import Scanner, Step

_ARGUMENTS = ("arguments", "parameters")
_LABELS = ("id", "type")  # some models add these; they say nothing that the caller needs


class JsonCallParser(ToolParser):
    """A call is certain once its name is known and its arguments have begun; they then stream.

    Text that is read stays held in the scanner. It is discarded when it proves to be a call's
    syntax, and otherwise goes out with the next content.
    """

    def __init__(self, tools: Mapping[str, Mapping[str, Any]]) -> None:
        super().__init__(tools)
        self._text = Scanner()
        self._pieces: list[Piece] = []
        self._steps = self._read_reply()

    def feed(self, text: str) -> list[Piece]:
        self._text.add(text)
        return self._advance()

    def finish(self) -> list[Piece]:
        self._text.end()
        return self._advance()

    @abstractmethod
    def _read_reply(self) -> Step[None]: ...

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        """A name that was not offered is passed on too: the caller can tell the model so."""
        return bool(name) and name.isprintable()

    def _advance(self) -> list[Piece]:
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_content_until(self, marker: str) -> Step[bool]:
        yield from self._text.pass_on([marker], lambda text: self._pieces.append(("content", text)))
        return (yield from self._text.take(marker))

    def _discard(self, literal: str) -> Step[bool]:
        """Reads syntax that follows a call. Nothing else may be held."""
        found = yield from self._text.take_after_space(literal)
        if found or (yield from self._text.take_cut_short(literal)):
            self._text.release()
        return found

    def _read_one_or_list(self) -> Step[bool]:
        """Returns whether it ended on a call, with nothing but space held."""
        if not (yield from self._text.take_after_space("[")):
            return (yield from self._read_call())
        while (yield from self._read_call()):
            if not (yield from self._text.take_after_space(",")):
                yield from self._discard("]")
                return True
        return False

    def _read_call(self) -> Step[bool]:
        """Returns whether it ended on a call, with nothing but space held."""
        if not (yield from self._text.take_after_space("{")):
            return False
        name, arguments = "", None
        while key := (yield from self._read_key()):
            is_next = key in _ARGUMENTS and arguments is None
            if is_next and self._is_call(name, True) and (yield from self._text.peek()) == "{":
                yield from self._stream_call(name)
                return (yield from self._read_call_end())
            if not (is_next or key in _LABELS or (key == "name" and not name)):
                return False
            value = yield from self._text.take_json(self.markers)
            if is_next:  # before the name, or as a string that holds the JSON
                arguments = _string(value) or value
            elif key == "name":
                name = _string(value)
            if not (yield from self._text.take_after_space(",")):
                return (yield from self._close_call(name, arguments))
        return False

    def _stream_call(self, name: str) -> Step[None]:
        self._begin_call(name)
        yield from self._text.take_json(
            self.markers, lambda text: self._pieces.append(("arguments", text))
        )

    def _read_call_end(self) -> Step[bool]:
        while (yield from self._text.take_after_space(",")):
            if (yield from self._read_key()) not in _LABELS:
                return False
            if not _string((yield from self._text.take_json(self.markers))):
                return False
            self._text.release()
        yield from self._discard("}")
        return True

    def _close_call(self, name: str, arguments: str | None) -> Step[bool]:
        if not (self._is_call(name, arguments is not None) and (yield from self._text.take("}"))):
            return False
        self._begin_call(name)
        self._pieces.append(("arguments", arguments or "{}"))
        return True

    def _begin_call(self, name: str) -> None:
        self._text.release()
        self._pieces.append(("name", name))

    def _read_key(self) -> Step[str]:
        """Reads up to the value. Empty if there is no key here."""
        yield from self._text.take_while(str.isspace)
        if (yield from self._text.peek()) != '"':
            return ""
        key = _string((yield from self._text.take_json(())))
        if not (yield from self._text.take_after_space(":")):
            return ""
        yield from self._text.take_while(str.isspace)
        return key


def _string(source: str) -> str:
    """What a JSON string says; empty for anything else, and for half of a surrogate pair."""
    try:
        return str(json.loads(source)).encode().decode() if source.startswith('"') else ""
    except ValueError:
        return ""
