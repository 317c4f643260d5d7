"""Replies to `/v1/completions`."""

import codecs
from collections import defaultdict
from functools import cached_property

from manyrail.engine.outputs import PositionLogprobs, RequestOutput
from manyrail.server.reply import Delta, Json, Reply, finite, top
from manyrail.server.schemas import CompletionBody
from manyrail.text.tokenizer import Tokenizer


class _Offsets:
    """Counts the characters before each token of a text."""

    def __init__(self) -> None:
        self.count = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, piece: bytes) -> int:
        start = self.count
        self.count += len(self._utf8.decode(piece))
        return start


class CompletionReply(Reply[CompletionBody]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    @cached_property
    def _offsets(self) -> defaultdict[int, _Offsets]:
        return defaultdict(_Offsets)

    def _content(self, delta: Delta, streamed: bool) -> Json:
        echo = self._prompt_text(delta.request) if self.body.echo and delta.is_first else None
        content = {"text": (echo or "") + delta.text, "logprobs": self._logprobs(delta, echo)}
        return content | (self._prompt_fields(delta.request) if delta.is_first else {})

    def _prompt_text(self, request: RequestOutput) -> str | None:
        if request.prompt is not None or self._tokenizer is None:
            return request.prompt
        return self._tokenizer.decode(request.prompt_token_ids)

    def _logprobs(self, delta: Delta, echo: str | None) -> Json | None:
        if delta.logprobs is None:
            return None
        token_ids, starts = delta.token_ids, []
        positions: list[PositionLogprobs | None] = list(delta.logprobs)
        if echo is not None and self._tokenizer is not None:
            token_ids = delta.request.prompt_token_ids + token_ids
            positions = (delta.request.prompt_logprobs or []) + positions
            starts = _prompt_offsets(self._tokenizer, delta.request.prompt_token_ids, echo)
            self._offsets[delta.index].count = len(echo)
        starts += [self._offsets[delta.index].advance(self._shown(i)) for i in delta.token_ids]
        pairs = zip(token_ids, positions, strict=True)
        return {
            "tokens": list(map(self._token_name, token_ids)),
            "token_logprobs": [finite(position[i]) if position else None for i, position in pairs],
            "top_logprobs": [position and self._by_name(position) for position in positions],
            "text_offset": starts,
        }

    def _shown(self, token_id: int) -> bytes:
        tokenizer, skips = self._tokenizer, self.generations[0].params.skip_special_tokens
        if tokenizer is None or (skips and token_id in tokenizer.special_ids):
            return b""
        return tokenizer.token_bytes(token_id)

    def _by_name(self, position: PositionLogprobs) -> dict[str, float]:
        """Pieces of characters all read alike; the likeliest of them keeps the name."""
        named: dict[str, float] = {}
        entries = top(position, self.body.logprobs or 0).items()
        for token_id, entry in sorted(entries, key=lambda item: item[1].rank):
            named.setdefault(self._token_name(token_id), finite(entry))
        return named


def _prompt_offsets(tokenizer: Tokenizer, token_ids: list[int], text: str) -> list[int]:
    offsets, starts = _Offsets(), []
    for token_id in token_ids:
        piece = tokenizer.token_bytes(token_id)
        if not text.startswith(tokenizer.token_text(token_id), offsets.count):
            # The tokenizer put it there: a BOS, or a space before the first word.
            is_special = token_id in tokenizer.special_ids
            piece = b"" if is_special else piece if offsets.count else piece.removeprefix(b" ")
        starts.append(offsets.advance(piece))
    return starts
