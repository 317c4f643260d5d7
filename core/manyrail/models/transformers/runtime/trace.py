"""Describes a model by running it without weights, and refuses what paged attention cannot do."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from manyrail import sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.models.transformers.description import (
    AttentionCall,
    ContextLimit,
    Description,
    path_pattern,
)
from manyrail.models.transformers.runtime.architecture import (
    Architecture,
    find_architecture,
    overrides_built_in_code,
)
from manyrail.models.transformers.runtime.attention import TRACED, check_arguments, route_attention
from manyrail.models.transformers.runtime.errors import refuse_on_error
from manyrail.models.transformers.runtime.masks import read_mask
from manyrail.models.transformers.runtime.processor import describe_image_inputs

_NUM_TOKENS = 5
_NO_ATTENTION_INTERFACE = "no layer calls transformers' attention interface"
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DEFAULT_CONTEXT = 2048  # of a model whose config names none
_ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention", "chunked_attention"}


def trace_checkpoint(source: ModelSource, trust_remote_code: bool) -> Description:
    """Needs only the config, so that a model is refused before its weights download."""
    try:
        architecture = find_architecture(source, trust_remote_code)
        description = _trace(architecture)
    except sdk.Unsupported as reason:
        # Such code is often written for an older transformers.
        if trust_remote_code and overrides_built_in_code(source):
            advice = "transformers has other code for it, which runs without trust_remote_code"
            raise sdk.Unsupported(f"{reason}; {advice}") from reason
        raise
    image_inputs = describe_image_inputs(source, trust_remote_code, architecture.config)
    return replace(description, image_inputs=image_inputs)


def _trace(architecture: Architecture) -> Description:
    config = architecture.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := sorted(layer_types - _ATTENTION_LAYER_TYPES):
        raise sdk.Unsupported(f"it has layers of the type {others[0]}")
    if architecture.lacks_attention_interface():
        raise sdk.Unsupported(_NO_ATTENTION_INTERFACE)

    with refuse_on_error("transformers cannot build it"), torch.device("meta"):
        model = architecture.instantiate(torch.float32)
    _fill_with_zeros(model)
    with refuse_on_error("a forward pass on text fails"), torch.inference_mode():
        return _Tracer(model, _context_limit(config)).run()


def _context_limit(config: Any) -> ContextLimit:
    """The model's context, or the part of it in which nothing depends on a sequence's length."""
    declared = filter(None, (getattr(config, key, None) for key in _CONTEXT_KEYS))
    limits = [ContextLimit(next(declared, _DEFAULT_CONTEXT))]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # one set, or one for each layer type
        if isinstance(parameters, dict) and parameters.keys() & {"long_factor", "long_mscale"}:
            original = parameters["original_max_position_embeddings"]
            limits.append(ContextLimit(original, "its RoPE changes for longer sequences"))
    if getattr(config, "attn_temperature_tuning", False):
        reason = "its attention temperature then rises, and ignores position_ids"
        limits.append(ContextLimit(config.floor_scale - 1, reason))
    limit = min(limits)
    if limit.num_tokens < _NUM_TOKENS:
        raise sdk.Unsupported(f"its context of {limit.num_tokens} tokens is too short")
    return limit


def _fill_with_zeros(model: nn.Module) -> None:
    """Moves a model off the meta device, where no branch on a value could run, in little memory."""
    for module in model.modules():
        for tensors in (module._parameters, module._buffers, vars(module)):
            for name, tensor in tensors.items():
                if isinstance(tensor, Tensor):
                    # A model may write to a small one, such as RoPE's frequencies.
                    stored_shape = tensor.shape if tensor.ndim == 1 else ()
                    zeros: Any = torch.zeros(stored_shape, dtype=tensor.dtype).expand(tensor.shape)
                    tensors[name] = zeros


class _SkipMatmuls(TorchFunctionMode):
    """Gives zeros for the operations that would read a large weight."""

    widest_output = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.conv1d:
            raise sdk.Unsupported("it has a convolution over tokens")
        if func is functional.embedding and len(args) > 1:
            return torch.zeros(*args[0].shape, args[1].shape[1])
        if func in (functional.linear, torch.bmm) and len(args) > 1:
            output_size = args[1].shape[-1 if func is torch.bmm else 0]
            self.widest_output = max(self.widest_output, output_size)
            return torch.zeros(*args[0].shape[:-1], output_size)
        return func(*args, **kwargs or {})


class _Tracer:
    """Runs one sequence through a model, and records its modules and attention calls."""

    def __init__(self, model: Any, context: ContextLimit) -> None:
        self._model = model
        self._context = context
        self._matmuls = _SkipMatmuls()
        self._attention_calls: list[AttentionCall] = []
        self._called_modules: set[str] = set()
        self._decoder: str | None = None
        self._language_model = ""
        self._hidden_size = 0
        self._widest_activation = 0

    def run(self) -> Description:
        model = self._model
        route_attention(model, TRACED, self._attend)
        for path, module in model.named_modules():
            module.register_forward_hook(partial(self._on_module_done, path))
        with self._matmuls:
            output = model(input_ids=torch.ones(1, _NUM_TOKENS, dtype=torch.long), use_cache=False)

        if not self._attention_calls:
            raise sdk.Unsupported(_NO_ATTENTION_INTERFACE)
        if self._decoder is None or output.logits.shape[:-1] != (1, _NUM_TOKENS):
            raise sdk.Unsupported("it is not a decoder followed by an LM head")
        top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        num_mlps = 1 + (top_k if isinstance(top_k, int) else 0)
        return Description(
            class_name=type(model).__name__,
            decoder=self._decoder,
            language_model=self._language_model,
            vocab_size=output.logits.shape[-1],
            hidden_size=self._hidden_size,
            activation_size=4 * num_mlps * (self._widest_activation + self._hidden_size),
            context=self._context,
            attention_calls=tuple(self._attention_calls),
            called_modules=frozenset(self._called_modules),
        )

    def _on_module_done(self, path: str, module: nn.Module, inputs: object, output: Any) -> None:
        self._called_modules.add(path_pattern(path))
        hidden_states = getattr(output, "last_hidden_state", None)
        if not path or not isinstance(module, PreTrainedModel) or hidden_states is None:
            return
        if hidden_states.shape[:-1] == (1, _NUM_TOKENS):  # the outermost one finishes last
            self._decoder = path
            self._language_model = self._language_model or path
            self._hidden_size = hidden_states.shape[-1]
            self._widest_activation = self._matmuls.widest_output

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object = None,
        *,
        scaling: float | None = None,
        dropout: float = 0.0,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        is_causal: bool | None = None,
        **others: object,
    ) -> Tensor:
        check_arguments("its attention", dropout, others)
        if any((len(each), each.shape[2]) != (1, _NUM_TOKENS) for each in (query, key, value)):
            raise sdk.Unsupported("it attends over something other than its tokens")
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        if attention_mask is None and not is_causal:
            raise sdk.Unsupported("its attention is not causal")
        sliding_window, self._context = read_mask(attention_mask, self._context)

        _, num_heads, _, key_size = query.shape
        value_size = value.shape[-1]
        call = AttentionCall(
            num_heads=num_heads,
            num_kv_heads=key.shape[1],
            head_size=max(key_size, value_size),
            scale=key_size**-0.5 if scaling is None else float(scaling),
            sliding_window=sliding_window,
            soft_cap=None if softcap is None else float(softcap),
            sinks=None if s_aux is None else self._name_of_sinks(s_aux),
        )
        self._attention_calls.append(call)
        return torch.zeros(1, _NUM_TOKENS, num_heads, value_size)

    def _name_of_sinks(self, sinks: Tensor) -> str:
        for name, parameter in self._model.named_parameters():
            if parameter is sinks:
                return str(name)
        raise sdk.Unsupported("its attention sinks are computed, not stored")
