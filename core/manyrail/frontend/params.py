"""The inputs of a request: its prompt, sampling parameters and LoRA adapter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from manyrail.text.grammar.lark import StructuredOutputsParams as StructuredOutputsParams


@dataclass(frozen=True)
class LoRARequest:
    """The PEFT LoRA adapter to run a request with. `lora_path` is a folder or a hub id."""

    lora_name: str
    lora_int_id: int
    lora_path: str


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
    include_stop_str_in_output: bool = False
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logits_processors: list[str | dict[str, Any]] | None = None
    """Processors from plugins, each as its name or as `{"name": ..., "kwargs": {...}}`."""
    thinking_token_budget: int | None = None
    """After this many tokens of reasoning, the model is made to answer. -1 means no limit."""


class PromptDict(TypedDict, total=False):
    """A prompt as text or as token ids."""

    prompt: str
    prompt_token_ids: list[int]
    cache_salt: str | None
    """Requests share prefix cache blocks only if they have the same salt."""
    multi_modal_data: Mapping[str, Any] | None
    """`{"image": ...}`, with one image or a list. The prompt has a placeholder for each."""


Prompt = str | PromptDict
