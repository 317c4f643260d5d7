"""Responses to `/v1/completions`."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.outputs import RequestOutput
from manyrail.sdk.step import TokenLogprobs
from manyrail.server.api import Json
from manyrail.server.openai.response import (
    ChoiceDelta,
    ChoicesResponseBuilder,
    clamp_logprob,
    iter_prompt_logprobs,
    keep_top_logprobs,
)
from manyrail.server.protocol import CompletionRequest
from manyrail.text.tokenizer import Tokenizer


class _TextOffsetCounter:
    """Computes `text_offset`: the number of characters before each token of a text."""

    def __init__(self) -> None:
        self.num_chars = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, token_bytes: bytes) -> int:
        """Moves past a token, and returns the offset at which it starts."""
        offset = self.num_chars
        self.num_chars += len(self._decoder.decode(token_bytes))
        return offset


class CompletionResponseBuilder(ChoicesResponseBuilder[CompletionRequest]):
    """Builds a `text_completion`, or its stream of chunks.

    In its methods, `echo_text` is the prompt's text if the delta must begin with it, or else None.
    """

    id_prefix = "cmpl"
    response_object_type = "text_completion"
    chunk_object_type = "text_completion"

    @cached_property
    def _offset_counters(self) -> defaultdict[int, _TextOffsetCounter]:
        """By choice index."""
        return defaultdict(_TextOffsetCounter)

    def _choice_content(self, delta: ChoiceDelta, streaming: bool) -> Json:
        echo_text = None
        if self.body.echo and delta.is_first:
            echo_text = self._prompt_text(delta.request_state.output)
        content: Json = {
            "text": (echo_text or "") + delta.text_of("text"),
            "logprobs": self._logprobs(delta, echo_text),
        }
        if delta.is_first:
            content |= self._prompt_fields(delta.request_state)
        return content

    def _prompt_text(self, output: RequestOutput) -> str | None:
        if output.prompt is not None or self._tokenizer is None:
            return output.prompt
        return self._tokenizer.decode(output.prompt_token_ids)

    def _logprobs(self, delta: ChoiceDelta, echo_text: str | None) -> Json | None:
        """Returns a choice's `logprobs`: four parallel arrays, each built as it is written."""
        if delta.logprobs is None:
            return None
        state = delta.request_state
        echoed_ids = [] if echo_text is None else state.output.prompt_token_ids
        return {
            "tokens": map(self._token_string, chain(echoed_ids, delta.token_ids)),
            "token_logprobs": (
                None if logprobs is None else clamp_logprob(logprobs.logprob)
                for logprobs in _iter_logprobs(delta, echo_text)
            ),
            "top_logprobs": (
                None if logprobs is None else self._top_logprobs(state, logprobs)
                for logprobs in _iter_logprobs(delta, echo_text)
            ),
            "text_offset": self._text_offsets(delta, echo_text),
        }

    def _top_logprobs(self, state: RequestState, logprobs: TokenLogprobs) -> dict[str, float]:
        """Returns one position's top logprobs, by token string."""
        position = keep_top_logprobs(state.decode_logprobs(logprobs), self.body.logprobs or 0)
        by_string: dict[str, float] = {}
        for token_id, entry in sorted(position.items(), key=lambda item: item[1].rank):
            # Partial UTF-8 characters all decode to the same string; the most likely one wins.
            by_string.setdefault(self._token_string(token_id), clamp_logprob(entry.logprob))
        return by_string

    def _text_offsets(self, delta: ChoiceDelta, echo_text: str | None) -> Iterator[int]:
        counter = self._offset_counters[delta.index]
        if echo_text is not None and self._tokenizer is not None:
            prompt_token_ids = delta.request_state.output.prompt_token_ids
            yield from _prompt_text_offsets(self._tokenizer, prompt_token_ids, echo_text)
            counter.num_chars = len(echo_text)
        skip_special_tokens = delta.request_state.params.skip_special_tokens
        for token_id in delta.token_ids:
            yield counter.advance(self._output_bytes(token_id, skip_special_tokens))

    def _output_bytes(self, token_id: int, skip_special_tokens: bool) -> bytes:
        """Returns the bytes that a token adds to the output text."""
        if self._tokenizer is None:
            return b""
        if skip_special_tokens and token_id in self._tokenizer.special_ids:
            return b""
        return self._tokenizer.token_bytes(token_id)


def _iter_logprobs(delta: ChoiceDelta, echo_text: str | None) -> Iterator[TokenLogprobs | None]:
    if echo_text is not None:
        yield from iter_prompt_logprobs(delta.request_state)
    yield from delta.logprobs or ()


def _prompt_text_offsets(tokenizer: Tokenizer, token_ids: list[int], text: str) -> Iterator[int]:
    counter = _TextOffsetCounter()
    for token_id in token_ids:
        token_bytes = tokenizer.token_bytes(token_id)
        is_in_text = text.startswith(tokenizer.token_text(token_id), counter.num_chars)
        if not is_in_text:
            if token_id in tokenizer.special_ids:
                token_bytes = b""  # the tokenizer added it, like a BOS
            elif counter.num_chars == 0:
                token_bytes = token_bytes.removeprefix(b" ")  # it added a space before the text
        yield counter.advance(token_bytes)
