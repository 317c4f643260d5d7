"""Tokenizes many texts in batches, and no more of a huge one than the model could read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from manyrail.sdk.errors import RequestError
from manyrail.text.model_metadata import ModelMetadata

Content = str | list[int]
"""A text, or its token ids."""

# Tokenizing takes up to 250 bytes of memory per character.
_BATCH_CHARS = 1 << 19
_HEAD_CHARS = 1 << 16
_MAX_CHARS_PER_TOKEN = 32
_NUM_UNRELIABLE_TOKENS = 256  # cutting a text may change so many tokens before the cut


class Segment(NamedTuple):
    """The tokens of a text, without special tokens around them."""

    token_ids: list[int]
    """Those past the context length may be missing."""
    num_tokens: int
    is_estimate: bool = False
    """Whether `num_tokens` is extrapolated from the text's head."""

    def head(self, max_tokens: int | None) -> "Segment":
        if max_tokens is None or self.num_tokens <= max_tokens:
            return self
        return Segment(self.token_ids[:max_tokens], max_tokens)


class SegmentTokenizer:
    """In each method, `param` is the request field that an error names."""

    def __init__(self, model_metadata: ModelMetadata, max_model_len: int) -> None:
        self._model_metadata = model_metadata
        self._max_model_len = max_model_len

    def encode(self, contents: Sequence[Content], param: str) -> Iterator[Segment]:
        """Yields a segment for each. It is lazy, so that a refusal ends the work."""
        batch: list[tuple[str, int]] = []
        num_chars = 0
        for index, content in enumerate(contents):
            if isinstance(content, list) or num_chars >= _BATCH_CHARS:
                yield from self._encode_batch(batch, param)
                batch = []
                num_chars = 0
            if isinstance(content, list):
                yield Segment(content, len(content))
            else:
                head = self._readable_head(content, param, index)
                batch.append((head, len(content)))
                num_chars += len(head)
        yield from self._encode_batch(batch, param)

    def _readable_head(self, text: str, param: str, index: int) -> str:
        """Returns the text or, of a huge one, a head that still overflows the context."""
        num_chars = _HEAD_CHARS
        while num_chars < len(text):
            head = text[:num_chars]
            tokenizer = self._model_metadata.require_tokenizer(param)
            num_tokens = len(tokenizer.encode(head, add_special_tokens=False))
            if num_tokens > self._max_model_len + _NUM_UNRELIABLE_TOKENS:
                return head
            if num_chars >= max(_BATCH_CHARS, _MAX_CHARS_PER_TOKEN * self._max_model_len):
                raise RequestError(
                    f"{param}[{index}] has {len(text)} characters, too many to tokenize, as its "
                    f"first {num_chars} make only {num_tokens} tokens",
                    param,
                )
            num_chars *= 2
        return text

    def _encode_batch(self, batch: list[tuple[str, int]], param: str) -> Iterator[Segment]:
        """Takes the head of each text, and the length of the whole."""
        if not batch:
            return
        backend = self._model_metadata.require_tokenizer(param).backend
        encodings = backend.encode_batch_fast([head for head, _ in batch], add_special_tokens=False)
        for encoding, (head, num_chars) in zip(encodings, batch, strict=True):
            token_ids = encoding.ids
            is_estimate = len(head) < num_chars
            num_tokens = len(token_ids) * num_chars // len(head) if is_estimate else len(token_ids)
            del token_ids[self._max_model_len :]
            yield Segment(token_ids, num_tokens, is_estimate)
