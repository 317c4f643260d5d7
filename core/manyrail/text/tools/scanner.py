"""Reads text that is still arriving as if it were all there.

Each step is a generator that pauses when it runs out of text. The code that uses them never learns
where the text was cut, so its result cannot depend on that.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]


class Scanner:
    """What has been read is held until `release`, so none of it is lost by a wrong guess."""

    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False

    def add(self, text: str) -> None:
        self._text += text

    def end(self) -> None:
        self._ended = True

    def release(self) -> str:
        """What has been read since the last call."""
        read, self._text, self._at = self._text[: self._at], self._text[self._at :], 0
        return read

    def peek(self, ahead: int = 0) -> Step[str]:
        """A character to come; empty at the end."""
        while self._at + ahead >= len(self._text) and not self._ended:
            yield
        return self._text[self._at + ahead : self._at + ahead + 1]

    def sees(self, literals: Sequence[str]) -> Step[bool]:
        """Whether one of these comes next."""
        for literal in literals:
            for ahead, character in enumerate(literal):
                if (yield from self.peek(ahead)) != character:
                    break
            else:
                return True
        return False

    def take(self, literal: str) -> Step[bool]:
        if found := (yield from self.sees([literal])):
            self._at += len(literal)
        return found

    def take_cut_short(self, literal: str) -> Step[bool]:
        """Reads the start of `literal`, if the text ends there."""
        for ahead, expected in enumerate(literal):
            if (character := (yield from self.peek(ahead))) != expected:
                if found := ahead > 0 and not character:
                    self._at += ahead
                return found
        return False

    def take_while(self, wanted: Callable[[str], bool]) -> Step[str]:
        start = self._at
        while (character := (yield from self.peek())) and wanted(character):
            self._at += 1
        return self._text[start : self._at]

    def take_after_space(self, literal: str) -> Step[bool]:
        yield from self.take_while(str.isspace)
        return (yield from self.take(literal))

    def pass_on(self, stops: Sequence[str], sink: Callable[[str], None]) -> Step[bool]:
        """Hands over all that is held and all that follows. Returns whether a stop ended it."""
        while not (found := (yield from self.sees(stops))) and (yield from self.peek()):
            self._at += 1
            sink(self.release())
        sink(self.release())
        return found

    def take_json(
        self, stops: Sequence[str], sink: Callable[[str], None] | None = None
    ) -> Step[str]:
        """Reads a string, an object or a list, going by quotes and brackets alone.

        A stop outside any string ends one that was never closed. With a `sink`, the text is handed
        over as it comes, and not returned.
        """
        start, depth, quoted, escaped = self._at, 0, False, False
        while character := (yield from self.peek()):
            if not quoted and (yield from self.sees(stops)):
                break
            self._at += 1
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                quoted, depth = character == '"', depth + (character in "{[") - (character in "}]")
            if sink:
                sink(self.release())
            if depth <= 0 and not quoted:
                break
        return self._text[start : self._at]
