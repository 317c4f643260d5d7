"""Builds the prompts of a pooling model from texts and pairs, as sentence-transformers does."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from tokenizers import normalizers

from manyrail.checkpoints.pooling_config import PoolingConfig
from manyrail.frontend.pooling.layouts import LengthLimit, PairLayout, TextLayout
from manyrail.frontend.pooling.pair_template import PairTemplate
from manyrail.frontend.pooling.segments import Content, Segment, SegmentTokenizer
from manyrail.sdk.errors import RequestError
from manyrail.sdk.step import PoolingSpec
from manyrail.text.model_metadata import ModelMetadata
from manyrail.text.tokenizer import Tokenizer

_NO_SPECIAL_TOKENS = TextLayout([], [])
_POOL_ALL = PoolingSpec()


class TokenizedInput(NamedTuple):
    token_ids: list[int]
    spec: PoolingSpec


@dataclass(frozen=True, kw_only=True)
class PromptRules:
    """How one call's inputs become prompts."""

    limit: LengthLimit
    instruction: str
    """It goes before each text, or each query. Token ids get none."""
    add_special_tokens: bool
    max_query_tokens: int | None
    max_document_tokens: int | None


class PromptBuilder:
    """Tokenizes each text bare, and adds the special tokens itself.

    So a query is tokenized once for all its documents, and truncation needs no tokenizer state.
    """

    def __init__(
        self, config: PoolingConfig, model_metadata: ModelMetadata, max_model_len: int
    ) -> None:
        self._pools_prompt = config.pools_prompt
        self._model_metadata = model_metadata
        self._segments = SegmentTokenizer(model_metadata, max_model_len)
        self._text_layout = _NO_SPECIAL_TOKENS
        self._template: PairTemplate | None = None
        if tokenizer := model_metadata.tokenizer:
            if config.lowercase:
                _add_lowercasing(tokenizer)
            self._text_layout = TextLayout.of(tokenizer)
            if config.pair_template is not None:
                self._template = PairTemplate(config.pair_template, tokenizer)

    def texts(
        self,
        contents: Sequence[Content],
        rules: PromptRules,
        param: str,
        max_tokens: int | None = None,
    ) -> Iterator[TokenizedInput]:
        """Yields a prompt for each. Token ids are taken as whole prompts."""
        layout = self._text_layout if rules.add_special_tokens else _NO_SPECIAL_TOKENS
        text_spec = self._spec_after(rules.instruction, layout)
        segments = self._segments.encode(_after(rules.instruction, contents), param)
        for index, (content, segment) in enumerate(zip(contents, segments, strict=True)):
            with _Blame(param, index):
                if isinstance(content, str):
                    token_ids = layout.wrap(segment.head(max_tokens), rules.limit)
                else:
                    token_ids = layout.fit(segment.head(max_tokens), rules.limit)
                if not token_ids:
                    raise RequestError("has no tokens")
            yield TokenizedInput(token_ids, text_spec if isinstance(content, str) else _POOL_ALL)

    def pairs(
        self, queries: Sequence[Content], documents: Sequence[Content], rules: PromptRules
    ) -> Iterator[TokenizedInput]:
        """Yields a prompt for each document. There is one query, or one for each."""
        if self._template is not None:
            return self._templated_pairs(self._template, queries, documents, rules)
        return self._joined_pairs(queries, documents, rules)

    def _joined_pairs(
        self, queries: Sequence[Content], documents: Sequence[Content], rules: PromptRules
    ) -> Iterator[TokenizedInput]:
        layout = PairLayout.of(self._model_metadata.require_tokenizer("query"))
        firsts = self._segments.encode(_after(rules.instruction, queries), "query")
        seconds = self._segments.encode(documents, "documents")
        for index, (second, first) in enumerate(zip(seconds, cycle(firsts))):
            with _Blame("documents", index, " with its query"):
                token_ids, num_second = layout.wrap(
                    first.head(rules.max_query_tokens),
                    second.head(rules.max_document_tokens),
                    rules.limit,
                )
                if not token_ids:
                    raise RequestError("has no tokens")
            yield TokenizedInput(token_ids, PoolingSpec(num_second_segment_tokens=num_second))

    def _templated_pairs(
        self,
        template: PairTemplate,
        queries: Sequence[Content],
        documents: Sequence[Content],
        rules: PromptRules,
    ) -> Iterator[TokenizedInput]:
        layout = TextLayout([], template.suffix)
        firsts = self._as_texts(queries, rules.max_query_tokens, "query")
        seconds = self._as_texts(documents, rules.max_document_tokens, "documents")
        for index, (second, first) in enumerate(zip(seconds, cycle(firsts))):
            with _Blame("documents", index, " with its query"):
                token_ids = template.encode(rules.instruction, first.text, second.text)
                if num_unread := first.num_unread_tokens + second.num_unread_tokens:
                    rules.limit.room(0, Segment([], len(token_ids) + num_unread, is_estimate=True))
                token_ids = layout.fit(Segment(token_ids, len(token_ids)), rules.limit)
            yield TokenizedInput(token_ids, _POOL_ALL)

    def _as_texts(
        self, contents: Sequence[Content], max_tokens: int | None, param: str
    ) -> Iterator["_Excerpt"]:
        """Yields as much of each text as a template needs."""
        tokenizer = self._model_metadata.require_tokenizer(param)
        segments = self._segments.encode(contents, param)
        for content, whole in zip(contents, segments, strict=True):
            segment = whole.head(max_tokens)
            if isinstance(content, str) and len(segment.token_ids) == whole.num_tokens:
                yield _Excerpt(content, 0)
            else:
                num_unread_tokens = segment.num_tokens - len(segment.token_ids)
                yield _Excerpt(tokenizer.decode(segment.token_ids), num_unread_tokens)

    def _spec_after(self, instruction: str, layout: TextLayout) -> PoolingSpec:
        """Leaves an instruction out of the pooling, if the model was trained so."""
        if self._pools_prompt or not instruction:
            return _POOL_ALL
        tokenizer = self._model_metadata.require_tokenizer("instruction")
        (segment,) = self._segments.encode([instruction], "instruction")
        token_ids = layout.prefix + segment.token_ids + layout.suffix
        if token_ids and token_ids[-1] in tokenizer.special_ids:
            token_ids.pop()
        return PoolingSpec(num_unpooled_tokens=len(token_ids))


class _Excerpt(NamedTuple):
    text: str
    num_unread_tokens: int
    """How many more the whole text has, all of them past the context length."""


class _Blame(AbstractContextManager[None]):
    """Puts an input's name before the message of a `RequestError`: "input[3] has no tokens"."""

    def __init__(self, param: str, index: int, remark: str = "") -> None:
        self._param = param
        self._index = index
        self._remark = remark

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, RequestError):
            message = f"{self._param}[{self._index}]{self._remark} {error}"
            raise RequestError(message, self._param) from None


def _after(instruction: str, contents: Sequence[Content]) -> list[Content]:
    return [instruction + each if isinstance(each, str) else each for each in contents]


def _add_lowercasing(tokenizer: Tokenizer) -> None:
    """Lowercases in the normalizer, which leaves special tokens such as [SEP] as they are."""
    current = tokenizer.backend.normalizer
    steps = [] if current is None else [current]
    if isinstance(current, normalizers.Sequence):
        steps = [current[index] for index in range(len(current))]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
