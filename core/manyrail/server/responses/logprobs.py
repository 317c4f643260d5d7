"""The logprobs of a message's tokens, as lazy JSON."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from manyrail.frontend.output_processor import RequestState
from manyrail.server.api import Json
from manyrail.server.openai.response import clamp_logprob
from manyrail.text.tokenizer import Tokenizer


class LogprobsEncoder:
    """Each method takes positions in the reply, and has no entries if none were asked for."""

    def __init__(self, state: RequestState, tokenizer: Tokenizer) -> None:
        state.use_compact_logprobs()
        assert state.compact_logprobs is not None
        self._logprobs = state.compact_logprobs[0]
        self._is_enabled = state.params.logprobs is not None
        self._tokenizer = tokenizer
        self._completion = state.output.outputs[0]

    @property
    def num_tokens(self) -> int:
        return len(self._completion.token_ids)

    def for_event(self, positions: range) -> Iterable[Json]:
        return self._entries(positions, self._entry) if self._is_enabled else []

    def for_item(self, positions: range) -> Iterable[Json]:
        return self._entries(positions, self._entry_with_bytes) if self._is_enabled else []

    def _entries(self, positions: range, encode: Callable[[int, float], Json]) -> Iterator[Json]:
        for position in islice(self._logprobs.copy_from(positions.start), len(positions)):
            top_logprobs = list(map(encode, position.top_token_ids, position.top_logprobs))
            yield encode(position.token_id, position.logprob) | {"top_logprobs": top_logprobs}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {"token": self._tokenizer.token_text(token_id), "logprob": clamp_logprob(logprob)}

    def _entry_with_bytes(self, token_id: int, logprob: float) -> Json:
        token_bytes = list(self._tokenizer.token_bytes(token_id))
        return self._entry(token_id, logprob) | {"bytes": token_bytes}
