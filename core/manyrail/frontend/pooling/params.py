"""The arguments of `embed`, `score` and `classify`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from manyrail.frontend.params import LoRARequest, Prompt

PoolingInputs = Prompt | Sequence[int] | Iterable[Prompt | Sequence[int]]
"""A text, a `PromptDict` or token ids, or many of them."""


@dataclass(kw_only=True)
class PoolingParams:
    """What is done to a pooling model's vector. Validated when a request is submitted."""

    dimensions: int | None = None
    """Keeps only so many of an embedding's first features, before it is normalized."""
    use_activation: bool | None = None
    """Whether to normalize an embedding, or turn logits into scores. None follows the model."""


class TokenizationOptions(TypedDict, total=False):
    """The keys of `tokenization_kwargs`."""

    truncate_prompt_tokens: int | None
    add_special_tokens: bool
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None


class PoolingOptions(TypedDict, total=False):
    """The keyword arguments that `embed`, `score` and `classify` share."""

    pooling_params: PoolingParams | Sequence[PoolingParams] | None
    """One for all results, or one for each."""
    truncate_prompt_tokens: int | None
    """Cuts a longer input to so many tokens. -1 is the model's limit."""
    tokenization_kwargs: TokenizationOptions | None
    prompt_name: str | None
    """Which of the checkpoint's prompts goes before each text, or before each query."""
    instruction: str | None
    """A prompt of your own, in place of the checkpoint's."""
    priority: int
    cache_salt: str | None
    lora_request: LoRARequest | None
