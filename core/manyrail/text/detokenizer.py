"""Turns a growing list of tokens into text that never has to be taken back."""

import codecs
from collections.abc import Collection, Sequence
from functools import partial

from manyrail.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back an unfinished character, and any ending that could begin a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        skip_special_tokens: bool = True,
        include_stop: bool = False,
        kept_ids: Collection[int] = (),
    ) -> None:
        self._tokenizer, self._stops, self._include_stop = tokenizer, stops, include_stop
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._kept_ids = kept_ids  # special, but a parser needs them
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        # Where in the held text each stop could still begin. These only ever move forward, so no
        # character is tried twice.
        self._starts = [0] * len(stops)
        self.stop: str | None = None
        """The stop string that ended the text."""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """Returns the text that this token makes final."""
        if token_id in self._skipped and token_id not in self._kept_ids:
            return ""
        text = self._held + self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if may_stop and (found := self._first_stop(text)):
            end, start, self.stop = found
            self._held = ""
            self._utf8.reset()
            return text[: end if self._include_stop else start]
        starts = list(map(partial(_start_of_partial, text), self._stops, self._starts))
        final = min(starts, default=len(text))
        self._starts = [start - final for start in starts]
        self._held = text[final:]
        return text[:final]

    def flush(self) -> str:
        """Returns what was held back, once there are no more tokens."""
        text, self._held = self._held + self._utf8.decode(b"", final=True), ""
        return text

    def _first_stop(self, text: str) -> tuple[int, int, str] | None:
        """End, start and string of the stop that completes first; of several, the longest."""
        starts = zip(map(text.find, self._stops, self._starts), self._stops, strict=True)
        return min(((at + len(stop), at, stop) for at, stop in starts if at >= 0), default=None)


def _start_of_partial(text: str, stop: str, earliest: int) -> int:
    """Where the longest ending of `text` starts that `stop` could continue."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
