"""What a traced forward pass tells of a transformers model. Imports no torch."""

import re
import sys
from dataclasses import dataclass
from typing import Any

import msgspec

from manyrail import sdk
from manyrail.checkpoints.hub_access import HubAccess
from manyrail.checkpoints.source import ModelSource
from manyrail.ipc.child_process import ChildFailedError, ask_child


@dataclass(frozen=True, kw_only=True)
class AttentionCall:
    """One call of the attention function. Each has its own cache, so a layer may make several."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    """The larger of the keys' and the values'. The other is padded with zeros."""
    scale: float
    sliding_window: int | None
    soft_cap: float | None
    sinks: str | None
    """The name of the parameter that holds them."""


@dataclass(frozen=True, order=True)
class ContextLimit:
    """The longest sequence for which the backend computes what transformers would."""

    num_tokens: int
    reason: str = ""
    """Empty if this is the model's own limit."""


@dataclass(frozen=True)
class ImageInputs:
    """What the frontend needs to know of a model's images, before it has loaded the processor."""

    placeholder: str
    image_token_id: int
    patch_size: int


@dataclass(frozen=True, kw_only=True)
class Description:
    """All that the engine needs to know of a model before its weights download."""

    class_name: str
    decoder: str
    """The path of the module that turns tokens into hidden states. The rest makes logits."""
    language_model: str
    """The path of the innermost such module. A multimodal model gives it merged embeddings."""
    vocab_size: int
    hidden_size: int
    activation_size: int
    context: ContextLimit
    attention_calls: tuple[AttentionCall, ...]
    called_modules: frozenset[str]
    """The `path_pattern` of each module that runs on text."""
    image_inputs: ImageInputs | str = "it has no vision tower"
    """Or why it takes none."""


@dataclass(frozen=True)
class TraceRequest:
    """The model that a child process is to trace."""

    folder: str
    repo_id: str | None
    access: HubAccess
    config_overrides: dict[str, Any]
    trust_remote_code: bool


def path_pattern(path: str) -> str:
    """A module's path without its indices: one expert stands for those that no token chose."""
    return re.sub(r"\d+", "*", path)


def describe(source: ModelSource, trust_remote_code: bool) -> Description:
    """Traces the model, or raises `Unsupported`. A process without torch leaves it to a child."""
    if "torch" not in sys.modules:
        return describe_in_child(source, trust_remote_code)
    from manyrail.models.transformers.runtime.trace import trace_checkpoint

    return trace_checkpoint(source, trust_remote_code)


def describe_in_child(source: ModelSource, trust_remote_code: bool) -> Description:
    module = "manyrail.models.transformers.runtime.trace_main"
    overrides = dict(source.config_overrides)
    request = TraceRequest(
        str(source.folder), source.repo_id, source.access, overrides, trust_remote_code
    )
    try:
        answer = ask_child(module, request=msgspec.json.encode(request))
    except ChildFailedError as error:
        raise sdk.Unsupported(f"the process that traced it {error}") from None
    result: Description | str = msgspec.json.decode(answer, type=Description | str)
    if isinstance(result, str):
        raise sdk.Unsupported(result)
    return result
