"""Tokenizes chat prompts so that only the chosen spans produce control tokens."""

import bisect
import itertools
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import tokenizers

from manyrail.text.tokenizer import Tokenizer

_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_PIPE_TAG = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].+>")


class ControlTokens:
    """The added tokens that give a conversation its structure.

    These are the special tokens, those shaped like `<|this|>`, and any other tag that occurs in
    `template_text`: Qwen's `<tool_response>` is not marked special. The rest, such as Gemma's
    `<table>` and its runs of spaces, are ordinary vocabulary.
    """

    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        self._tokenizer = tokenizer
        self._added_tokens = tokenizer.backend.get_added_tokens_decoder()
        self.ids: dict[str, int] = {}
        for token_id, token in self._added_tokens.items():
            text = token.content
            is_special = token_id in tokenizer.special_ids and text.strip()
            is_template_tag = _TAG.fullmatch(text) and text in template_text
            if is_special or is_template_tag or _PIPE_TAG.fullmatch(text):
                self.ids[text] = token_id
        self.pattern = compile_any_of(self.ids)
        # Ordinary text must not produce these ids. It may produce the unknown token.
        unknown = tokenizer.special_tokens.get("unk_token")
        self._reserved_ids = {token_id for text, token_id in self.ids.items() if text != unknown}
        self._secret = secrets.token_hex(16)

    def encode(self, segments: list[str], add_special_tokens: bool) -> list[int]:
        """Tokenizes `segments`, which alternate between plain text and one control token.

        A control token's text inside a plain segment is tokenized as ordinary text.
        """
        token_ids = self._encode_directly(segments)
        if token_ids is None:
            token_ids = self._encode_with_aliases(segments)
        return self._add_special_tokens(token_ids) if add_special_tokens else token_ids

    def _encode_directly(self, segments: list[str]) -> list[int] | None:
        """The fast path. Returns None if the plain text would produce a control token."""
        if any(map(self.pattern.search, segments[::2])):
            return None
        token_ids = self._tokenizer.encode("".join(segments), add_special_tokens=False)
        # A normalizer can make a control token out of other characters.
        num_control_tokens = sum(map(self._reserved_ids.__contains__, token_ids))
        return token_ids if num_control_tokens <= len(segments) // 2 else None

    def _encode_with_aliases(self, segments: list[str]) -> list[int]:
        # The prompt is tokenized whole, as SentencePiece would put a space before each segment.
        aliased = segments.copy()
        aliased[1::2] = map(self._alias, segments[1::2])
        backend, id_replacements = self._aliasing_backend
        (encoding,) = backend.encode_batch_fast(["".join(aliased)], add_special_tokens=False)
        token_ids: list[int] = []
        for token_id in encoding.ids:
            token_ids += id_replacements.get(token_id, (token_id,))
        return token_ids

    def _add_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Adds the tokens that the tokenizer puts around any text, such as BOS."""
        sample = self._tokenizer.backend.encode("a")
        start = sample.sequence_ids.index(0)
        end = start + sample.sequence_ids.count(0)
        return [*sample.ids[:start], *token_ids, *sample.ids[end:]]

    def _alias(self, token: str) -> str:
        return f"<{self._secret}{self.ids[token]}>"

    @cached_property
    def _aliasing_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """A copy of the tokenizer that knows control tokens only by unguessable aliases.

        It comes with a map from those of its ids that need replacing to the real token ids.
        """
        real = self._tokenizer.backend
        backend = tokenizers.Tokenizer(real.model)  # shared, not copied
        backend.normalizer = real.normalizer
        backend.pre_tokenizer = real.pre_tokenizer
        added = {}
        for token_id, token in self._added_tokens.items():
            added[token_id] = token
            if token.content in self.ids:
                added[token_id] = tokenizers.AddedToken(
                    self._alias(token.content),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=False,
                )
        backend.add_tokens(list(added.values()))
        id_replacements: dict[int, list[int]] = {}
        # BPE can merge plain text into a control token that is also in its own vocabulary.
        # Such a token is replaced by the tokens of its single characters.
        for text, token_id in self.ids.items():
            if token_id in self._reserved_ids and real.model.token_to_id(text) == token_id:
                tokens = [token for char in text for token in real.model.tokenize(char)]
                id_replacements[token_id] = [token.id for token in tokens]
        real_ids = {token.content: token_id for token_id, token in added.items()}
        for token_id, token in backend.get_added_tokens_decoder().items():
            id_replacements[token_id] = [real_ids[token.content]]
        return backend, id_replacements


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation, with the `spans` of the control tokens that its template wrote."""

    text: str
    spans: list[tuple[int, int]]
    control_tokens: ControlTokens
    images_start: int | None = None
    """Where the first image begins in the text, if there is one."""

    def count(self, token: str) -> int:
        """How often the template wrote this control token."""
        return sum(self.text[start:end] == token for start, end in self.spans)

    def with_images(self, placeholder: str, image_texts: Sequence[str]) -> "ChatPrompt":
        """Replaces each `placeholder` that the template wrote by the next image's text."""
        texts = iter(image_texts)
        segments = [""]
        images_start = None
        position = 0
        for start, end in self.spans:
            segments[-1] += self.text[position:start]
            written = self.text[start:end]
            if written == placeholder:
                written = next(texts)
                images_start = start if images_start is None else images_start
            leading_text, *rest = self.control_tokens.pattern.split(written)
            segments[-1] += leading_text
            segments += rest
            position = end
        segments[-1] += self.text[position:]
        text = "".join(segments)
        return ChatPrompt(text, token_spans(segments), self.control_tokens, images_start)

    def encode(self, start: int, end: int, add_special_tokens: bool) -> list[int]:
        """Tokenizes `text[start:end]`."""
        first = bisect.bisect_left(self.spans, start, key=lambda span: span[0])
        last = bisect.bisect_right(self.spans, end, key=lambda span: span[1])
        boundaries = [start, *itertools.chain.from_iterable(self.spans[first:last]), end]
        segments = [self.text[left:right] for left, right in itertools.pairwise(boundaries)]
        return self.control_tokens.encode(segments, add_special_tokens)


def token_spans(segments: list[str]) -> list[tuple[int, int]]:
    """Returns the offsets of the control tokens, which are the segments at odd indices."""
    spans = []
    position = 0
    for text, token in zip(segments[::2], segments[1::2], strict=False):
        position += len(text)
        spans.append((position, position + len(token)))
        position += len(token)
    return spans


def compile_any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Compiles a regex that matches the longest of `words`, as its only group.

    It is shaped like a trie, since `re` would try each of thousands of alternatives in turn.
    """
    sorted_words = sorted(words)
    if not sorted_words:
        return re.compile(r"\A((?!))")  # never matches
    return re.compile(f"({_trie_pattern(sorted_words)})")


def _trie_pattern(sorted_words: list[str]) -> str:
    branches: list[str] = []
    for first_char, group in itertools.groupby(sorted_words, lambda word: word[:1]):
        if first_char:
            suffixes = [word[1:] for word in group]
            branches.append(re.escape(first_char) + _trie_pattern(suffixes))
        else:
            branches.append("")  # a word ends here
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(reversed(branches))})"  # the empty branch last, so the longest wins
