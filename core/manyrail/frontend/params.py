"""The inputs of a request: its prompt, sampling parameters and LoRA adapter."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Required, Self, TypedDict

from manyrail.config.vllm.keywords import (
    BEAM_SEARCH_KEYWORDS,
    LORA_KEYWORDS,
    SAMPLING_KEYWORDS,
    with_vllm_keywords,
)
from manyrail.text.grammar.lark import StructuredOutputsParams as StructuredOutputsParams


@with_vllm_keywords(LORA_KEYWORDS)
@dataclass(frozen=True)
class LoRARequest:
    """The PEFT LoRA adapter to run a request with. `lora_path` is a folder or a hub id."""

    lora_name: str
    lora_int_id: int
    lora_path: str


class RequestOutputKind(Enum):
    """What `AsyncLLM.generate` yields."""

    CUMULATIVE = 0
    """All of the output so far, each time it grows."""
    DELTA = 1
    """What has been added since the last time."""
    FINAL_ONLY = 2
    """The finished output, once."""


@with_vllm_keywords(SAMPLING_KEYWORDS)
@dataclass(kw_only=True)
class SamplingParams:
    """Sampling parameters for text generation, validated when a request is submitted.

    They apply in this order: masks, bias and penalties; temperature; min-p; top-k; top-p.
    """

    n: int = 1
    temperature: float = 1.0
    """Below 1e-5 is greedy."""
    top_p: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 and -1 mean off."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Counts prompt and output tokens. The other two penalties count only output tokens."""
    seed: int | None = None
    """None and -1 pick a random seed."""
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    """Capped at the end of the context, which is also what None means. 0 only runs the prompt."""
    min_tokens: int = 0
    logprobs: int | None = None
    """Return each sampled token's logprob and this many top logprobs, from the raw logits."""
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = False
    """None are ever added, so it may be true only while those tokens are skipped."""
    include_stop_str_in_output: bool = False
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logits_processors: list[str | dict[str, Any]] | None = None
    """Processors from plugins, each as its name or as `{"name": ..., "kwargs": {...}}`."""
    thinking_token_budget: int | None = None
    """After this many tokens of reasoning, the model is made to answer. -1 means no limit."""
    truncate_prompt_tokens: int | None = None
    """Keeps only so many of the prompt's last tokens. -1 keeps what fits beside `max_tokens`."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    @classmethod
    def from_optional(cls, **values: Any) -> Self:
        """Like the constructor, but None means the default, except for `max_tokens`."""
        given = {name: value for name, value in values.items() if value is not None}
        if "max_tokens" in values:
            given["max_tokens"] = values["max_tokens"]
        return cls(**given)

    def clone(self) -> Self:
        """Returns a copy that shares no list or mapping with this one."""
        return copy.deepcopy(self)


@with_vllm_keywords(BEAM_SEARCH_KEYWORDS)
@dataclass
class BeamSearchParams:
    """The parameters of `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    """Has no effect, as in vLLM: beams are ranked by the model's own logprobs."""
    length_penalty: float = 1.0
    """A beam's score is its logprob over its number of new tokens to this power."""
    include_stop_str_in_output: bool = False
    """Has no effect, as in vLLM: there are no stop strings."""
    skip_special_tokens: bool = True


class _PromptOptions(TypedDict, total=False):
    cache_salt: str | None
    """Requests share prefix cache blocks only if they have the same salt."""
    multi_modal_data: Mapping[str, Any] | None
    """`{"image": ...}`, with one image or a list. The prompt has a placeholder for each."""


class PromptDict(_PromptOptions, total=False):
    """A prompt as text or as token ids."""

    prompt: str
    prompt_token_ids: list[int]


class TextPrompt(_PromptOptions):
    """A `PromptDict` that has text."""

    prompt: str


class TokensPrompt(_PromptOptions, total=False):
    """A `PromptDict` that has token ids."""

    prompt_token_ids: Required[list[int]]
    prompt: str


Prompt = str | list[int] | PromptDict | TextPrompt | TokensPrompt
