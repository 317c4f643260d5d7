"""How a pooling model turns a prompt into one vector. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from manyrail.sdk.model import PoolingHead

PoolingMode = Literal["cls", "last", "mean", "max", "mean_sqrt_len"]
ScoreActivation = Literal["identity", "sigmoid", "softmax"]


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """The engine pools the hidden states and applies the head. The frontend does the rest."""

    task: Literal["embed", "classify"]
    """A classifier with one label is a cross-encoder."""
    modes: tuple[PoolingMode, ...]
    """Their vectors are concatenated."""
    new_head: Callable[[], PoolingHead]
    output_size: int
    head_folders: tuple[str, ...] = ()
    """The subfolders with weights of the head, whose names there follow `FOLDER/`."""
    normalize: bool = False
    """Whether an embedding is scaled to unit length."""
    activation: ScoreActivation = "identity"
    """What turns a classifier's logits into scores."""
    labels: tuple[str, ...] = ()

    lowercase: bool = False
    """Whether text is lowercased before it is tokenized."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name, such as "query": the text that goes before an input."""
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    """Whether the tokens of such a prompt are pooled too."""
    pad_token_id: int | None = None
    """A decoder's classifier reads the last token that is not this one."""
    needs_pair_template: bool = False
    """Whether the checkpoint says that its chat template is the `pair_template`."""
    pair_template: str | None = None
    """A chat template for a query and a document, where the tokenizer's own pair is not used.

    It gets messages with the roles "query" and "document", after any instruction as "system".
    It is found when the tokenizer loads.
    """
