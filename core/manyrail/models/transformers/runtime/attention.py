"""Registers our attention function with transformers, and points a model at it."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import eager_mask

from manyrail import sdk

# transformers builds no mask for an implementation that has no mask function.
PAGED = "manyrail"
TRACED = "manyrail_trace"
ENCODER = "manyrail_encoder"

_ATTRIBUTE = "_manyrail_attend"
# Arguments that reach the attention function and do not change its result. The window is read
# from the mask, as transformers' own eager attention does.
_INERT_ARGUMENTS = {
    "cache_position",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


def route_attention(
    model: nn.Module, implementation: str, attend: Callable[..., Tensor] | None
) -> None:
    """Has every layer call `attend(module, query, key, value, attention_mask, **arguments)`.

    It takes `[batch, heads, tokens, size]`, and returns `[batch, tokens, heads, size]`.
    """
    for module in model.modules():
        setattr(module, _ATTRIBUTE, attend)
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation = implementation


def check_arguments(subject: str, dropout: float, others: Mapping[str, object]) -> None:
    """Refuses an attention call that has dropout, or an argument that we do not know."""
    given = {name for name, argument in others.items() if argument is not None}
    if unknown := sorted(given - _INERT_ARGUMENTS):
        raise sdk.Unsupported(f"{subject} takes the argument {unknown[0]}")
    if dropout:
        raise sdk.Unsupported(f"{subject} has dropout, even outside training")


def _attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return getattr(module, _ATTRIBUTE)(module, *args, **kwargs), None


AttentionInterface.register(PAGED, _attention_forward)
AttentionInterface.register(TRACED, _attention_forward)
AttentionInterface.register(ENCODER, _attention_forward)
AttentionMaskInterface.register(ENCODER, eager_mask)
