"""How a pooling model turns a prompt into one vector. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from manyrail.sdk.model import PoolingHead

PoolingMode = Literal["cls", "last", "mean", "max", "mean_sqrt_len"]


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """The engine pools the hidden states and applies the head. The frontend does the rest."""

    task: Literal["embed", "classify"]
    """A classifier with one label is a cross-encoder."""
    modes: tuple[PoolingMode, ...]
    """Their vectors are concatenated."""
    new_head: Callable[[], PoolingHead]
    output_size: int
    normalize: bool = False
    """Whether an embedding is scaled to unit length."""
    activation: Literal["identity", "sigmoid", "softmax"] = "identity"
    """What turns a classifier's logits into scores."""
    labels: tuple[str, ...] = ()

    lowercase: bool = False
    """Whether text is lowercased before it is tokenized."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name, such as "query": the text that goes before an input."""
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    """Whether the tokens of such a prompt are pooled too."""
    pair_template: str | None = None
    """A chat template for a query and a document, where the tokenizer's own pair is not used.

    It gets messages with the roles "query" and "document", after any instruction as "system".
    """
