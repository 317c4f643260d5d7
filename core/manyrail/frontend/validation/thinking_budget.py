"""Turns `thinking_token_budget` into the engine's form: what to count, and what to force."""

from functools import cached_property
from typing import NamedTuple

from manyrail.config.engine import EngineSettings
from manyrail.frontend.validation.fields import check_token_ids
from manyrail.sdk.errors import RequestError, SettingsError
from manyrail.sdk.scheduling import ThinkingBudget
from manyrail.sdk.step import SamplingSpec
from manyrail.text.model_metadata import ModelMetadata
from manyrail.text.tools.detection import detect_formats
from manyrail.text.tools.parsers import REASONING_PARSERS
from manyrail.text.tools.reasoning import ReasoningFormat

_PARAM = "thinking_token_budget"


class ReplyReasoning(NamedTuple):
    """How the replies to one prompt reason."""

    format: ReasoningFormat | None
    """None if they cannot."""
    is_open: bool = False
    """Whether the prompt ends inside the reasoning."""


class ThinkingBudgetValidator:
    """Checks `reasoning_config` at start-up, and then each request's budget."""

    def __init__(self, settings: EngineSettings, model_metadata: ModelMetadata) -> None:
        self._settings = settings
        self._model_metadata = model_metadata
        self._last_words = self._read_last_words()

    def __call__(
        self,
        max_tokens: int | None,
        spec: SamplingSpec,
        prompt_token_ids: list[int],
        chat_reasoning: ReplyReasoning | None,
    ) -> ThinkingBudget | None:
        """Returns None if there is nothing to limit. `chat_reasoning` is None outside chat."""
        if max_tokens is None:
            return None
        reasoning, is_open = chat_reasoning or self._reasoning_after(prompt_token_ids, spec)
        if reasoning is None:
            return None
        end_token_ids = self._encode(self._last_words + reasoning.closing)
        answer_header_token_ids = self._encode(reasoning.answer_header)
        if _may_rule_out(spec, [*end_token_ids, *answer_header_token_ids]):
            raise RequestError(
                f"{_PARAM} cannot end the reasoning: allowed_token_ids, bad_words or min_tokens "
                f"may rule out {self._last_words + reasoning.closing!r}",
                _PARAM,
            )
        return ThinkingBudget(
            max_tokens=max_tokens,
            reasoning_parser=next(
                name for name, known in REASONING_PARSERS.items() if known is reasoning
            ),
            starts_in_reasoning=is_open,
            end_token_ids=end_token_ids,
            answer_header_token_ids=answer_header_token_ids,
        )

    @cached_property
    def _model_format(self) -> ReasoningFormat | None:
        """The format that `reasoning_parser` names, or else the one that the checkpoint shows."""
        metadata = self._model_metadata
        named = REASONING_PARSERS.get(self._settings.reasoning_parser or "none")
        if named or metadata.chat_template is None:
            return named
        return detect_formats(metadata.chat_template, metadata.response_template).reasoning

    def _reasoning_after(self, prompt_token_ids: list[int], spec: SamplingSpec) -> ReplyReasoning:
        tokenizer = self._model_metadata.require_tokenizer(_PARAM)
        reasoning = self._model_format
        if reasoning is None:
            raise RequestError(
                f"{_PARAM} needs a reasoning_parser to be set: the checkpoint shows no known "
                "syntax of reasoning",
                _PARAM,
            )
        if spec.grammar is not None:
            raise RequestError(
                f"{_PARAM} goes with structured output only in chat, where the grammar leaves "
                "room for reasoning",
                _PARAM,
            )
        prompt = tokenizer.decode(prompt_token_ids)
        return ReplyReasoning(reasoning, reasoning.is_open_after(prompt))

    def _encode(self, text: str) -> tuple[int, ...]:
        tokenizer = self._model_metadata.require_tokenizer(_PARAM)
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        vocab_size = self._model_metadata.model_config.vocab_size
        return tuple(check_token_ids(_PARAM, token_ids, vocab_size))

    def _read_last_words(self) -> str:
        """Returns what `reasoning_config` has the model write before the end of its reasoning."""
        start = self._settings.reasoning_config.reasoning_start_str.strip()
        end = self._settings.reasoning_config.reasoning_end_str.rstrip()
        if not (start or end):
            return ""
        reasoning = self._model_format
        if reasoning is None:
            raise SettingsError(
                "reasoning_config needs a reasoning_parser: the checkpoint shows no known syntax "
                "of reasoning"
            )
        if start and start != reasoning.opening.strip():
            raise SettingsError(
                f"reasoning_config.reasoning_start_str must be the model's, {reasoning.opening!r}"
            )
        last_words, closing, rest = end.partition(reasoning.closing)
        if end and (rest or not closing):
            raise SettingsError(
                f"reasoning_config.reasoning_end_str must end with {reasoning.closing!r}, and "
                "have it only once"
            )
        return last_words


def _may_rule_out(spec: SamplingSpec, token_ids: list[int]) -> bool:
    """Whether the request's own restrictions could ban one of these tokens, if forced in a row."""
    if spec.allowed_token_ids is not None and not set(token_ids).issubset(spec.allowed_token_ids):
        return True
    if spec.min_tokens and not (spec.eos_token_ids | spec.stop_token_ids).isdisjoint(token_ids):
        return True
    for bad_sequence in spec.bad_token_sequences:
        for end in range(1, len(token_ids) + 1):
            overlap = min(len(bad_sequence), end)
            if bad_sequence[-overlap:] == token_ids[end - overlap : end]:
                return True
    return False
