"""Turns a growing list of tokens into text that never has to be taken back."""

import codecs
from bisect import bisect_right
from collections.abc import Collection, Sequence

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
        self._tokenizer = tokenizer
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._kept_ids = kept_ids  # special, but a parser needs them
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stop: str | None = None
        """The stop string that ended the text."""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """Returns the text that this token makes final."""
        if token_id in self._skipped and token_id not in self._kept_ids:
            return ""
        text = self._held + self._utf8.decode(self._tokenizer.token_bytes(token_id))
        if not self._stops:
            return text
        if may_stop and (found := self._first_stop(text)):
            end, self.stop = found
            self._held = ""
            self._utf8.reset()
            return text[: end if self._include_stop else end - len(self.stop)]
        final = self._start_of_partial(text)
        self._held = text[final:]
        return text[:final]

    def flush(self) -> str:
        """Returns what was held back, once there are no more tokens."""
        text, self._held = self._held + self._utf8.decode(b"", final=True), ""
        return text

    def _first_stop(self, text: str) -> tuple[int, str] | None:
        """End and string of the first stop that the new text completes; of several, the longest."""
        for end in range(len(self._held) + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                return end, max((s for s in self._stops if text.endswith(s, 0, end)), key=len)
        return None

    def _start_of_partial(self, text: str) -> int:
        """Where the longest ending of `text` starts that a stop could continue.

        What comes before is given out, so no character is passed over twice.
        """
        for start in range(len(text)):
            ending = text[start:]
            following = bisect_right(self._stops, ending)
            if following < len(self._stops) and self._stops[following].startswith(ending):
                return start
        return len(text)
