"""A reply's logprobs, divided among its parts and written as lazy JSON."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from manyrail.frontend.compact_logprobs import CompactLogprobs
from manyrail.frontend.reply import Reply, ReplyPart
from manyrail.sdk.step import TokenLogprobs
from manyrail.server.api import Json
from manyrail.server.openai.response import clamp_logprob
from manyrail.text.tokenizer import Tokenizer


class ReplyLogprobs(CompactLogprobs):
    """Notes which tokens wrote which part. It stays empty unless logprobs were asked for.

    A part's tokens run from where the part before it last grew to where it last grew itself.
    """

    def __init__(self, reply: Reply, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._reply = reply
        self._tokenizer = tokenizer
        self._num_tokens = 0
        self._positions: dict[ReplyPart, range] = {}
        self._num_noted_chars = 0  # of the last part

    def append(self, logprobs: TokenLogprobs) -> None:
        self._note_growth()  # a token's logprobs come before its text
        super().append(logprobs)
        self._num_tokens += 1

    def positions_of(self, part: ReplyPart) -> range:
        self._note_growth()
        return self._positions[part]

    def for_event(self, positions: range) -> Iterable[Json]:
        return self._encode(positions, self._entry) if positions else []

    def for_item(self, positions: range) -> Iterable[Json]:
        return self._encode(positions, self._entry_with_bytes) if positions else []

    def _note_growth(self) -> None:
        """Gives the tokens so far to any part that has begun or grown since the last call."""
        end = 0
        for part in self._reply.parts[max(len(self._positions) - 1, 0) :]:
            if part not in self._positions:
                self._positions[part] = range(end, self._num_tokens)
            elif len(part.text) > self._num_noted_chars:
                self._positions[part] = range(self._positions[part].start, self._num_tokens)
            end = self._positions[part].stop
            self._num_noted_chars = len(part.text)

    def _encode(self, positions: range, entry: Callable[[int, float], Json]) -> Iterator[Json]:
        for position in islice(self.copy_from(positions.start), len(positions)):
            top_logprobs = list(map(entry, position.top_token_ids, position.top_logprobs))
            yield entry(position.token_id, position.logprob) | {"top_logprobs": top_logprobs}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {"token": self._tokenizer.token_text(token_id), "logprob": clamp_logprob(logprob)}

    def _entry_with_bytes(self, token_id: int, logprob: float) -> Json:
        token_bytes = list(self._tokenizer.token_bytes(token_id))
        return self._entry(token_id, logprob) | {"bytes": token_bytes}
