"""Puts the platform's kernels under a model's linear layers, embedding and experts."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from manyrail import sdk
from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.quantized.online import QuantizedOnLoad
from manyrail.checkpoints.weights import Weights
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.layers.runtime.op_factory import Layer
from manyrail.models.transformers.description import path_pattern
from manyrail.models.transformers.runtime.weights import NamedTensors, PretrainedWeights

_ACTIVATIONS: dict[sdk.ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}
_ROUTER_NAMES = {"gate", "router"}


class KernelInstaller:
    """Hands each large weight to a kernel and drops it, so that memory holds it once."""

    def __init__(
        self, weights: PretrainedWeights, called_modules: Collection[str], builder: LayerBuilder
    ) -> None:
        self._model = weights.model
        self._index_dtype = weights.index_dtype
        self._called_modules = called_modules
        self._builder = builder

    def install(self) -> None:
        self._drop_towers()
        self._install_embedding()
        self._install_layers()
        self._move_the_rest(self._model.modules())

    def install_tower(self, modules: Iterable[nn.Module]) -> None:
        """Follows the language model's `install`. `modules` have their tensors on the host."""
        self._install_layers()
        self._move_the_rest(modules)

    def drop(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            self._drop_weights(module)

    def _install_layers(self) -> None:
        for path, module in self._model.named_modules():
            if path_pattern(path) not in self._called_modules or "forward" in vars(module):
                continue
            if self._is_plain_linear(module):
                self._install_linear(path, module)
            elif activation := _activation_of_plain_experts(module):
                self._install_experts(module, activation)

    def _drop_towers(self) -> None:
        for path, module in self._model.named_modules():
            if not path or not isinstance(module, PreTrainedModel):
                continue
            paths = (name for name, _ in module.named_modules(prefix=path))
            if not any(path_pattern(each) in self._called_modules for each in paths):
                self.drop(module.modules())

    def _install_embedding(self) -> None:
        embedding = self._model.get_input_embeddings()
        if not isinstance(embedding, nn.Embedding) or embedding.max_norm is not None:
            return
        if embedding.weight.dtype != self._builder.weights.dtype:  # it is kept wider
            return
        table = self._projection("embed_tokens", embedding.weight)
        head = self._model.get_output_embeddings()
        if type(head) is nn.Linear and head.weight is embedding.weight and head.bias is None:
            tied = self._builder.ops.tied_embedding(table)
            lookup: Layer = tied.embed
            self._replace_forward(head, self._over_rows(tied.project))
        else:
            lookup = self._builder.ops.embedding(table)

        # A subclass may scale or normalize the result, so ours goes between it and its base.
        own_class = type(embedding)
        bases = (_KernelEmbedding,) if own_class is nn.Embedding else (own_class, _KernelEmbedding)
        embedding.__class__ = type(own_class.__name__, bases, {})
        index_dtype = self._index_dtype
        vars(embedding)["lookup"] = lambda ids: lookup(ids.to(index_dtype))
        self._drop_weights(embedding)

    def _is_plain_linear(self, module: Any) -> bool:
        """A subclass may compute anything, and a layer that is kept wider must stay so."""
        is_linear = type(module) in (nn.Linear, Conv1D)
        return is_linear and module.weight.dtype == self._builder.weights.dtype

    def _install_linear(self, path: str, module: Any) -> None:
        weight = module.weight.T.contiguous() if isinstance(module, Conv1D) else module.weight
        role = "linear"
        if module is self._model.get_output_embeddings():
            role = "lm_head"
        elif _ROUTER_NAMES.intersection(path.split(".")):
            role = "router"
        linear = self._builder.ops.linear([self._projection(role, weight, module.bias)])
        self._replace_forward(module, self._over_rows(linear))

    def _install_experts(self, module: Any, activation: sdk.ActivationKind) -> None:
        stacks = (module.gate_up_proj, module.down_proj)
        if module.is_transposed:
            stacks = (module.gate_up_proj.mT, module.down_proj.mT)
        gate_up = [[self._projection("linear", each.contiguous())] for each in stacks[0]]
        down = [self._projection("linear", each.contiguous()) for each in stacks[1]]
        experts = self._builder.ops.experts(gate_up, down, activation)
        index_dtype = self._index_dtype
        dtype = self._builder.dtype

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            ids, order = top_k_index.sort(dim=-1)  # as our routers give them
            weights = top_k_weights.gather(-1, order).float()
            return experts(hidden_states.to(dtype).contiguous(), ids.to(index_dtype), weights)

        self._replace_forward(module, forward)

    def _projection(self, role: str, weight: Tensor, bias: Tensor | None = None) -> Projection:
        """`role` is the layer's name in a native model, which decides how it is quantized."""
        weights: Weights = NamedTensors({f"{role}.weight": weight}, weight.dtype)
        if layout := self._builder.weights.quantization:
            weights = QuantizedOnLoad(weights, layout)
        projection = replace(self._builder, weights=weights).load_linear(role, *weight.shape)
        return projection if bias is None else projection.with_bias(bias.detach())

    def _over_rows(self, layer: Layer) -> Layer:
        """Lets a kernel for `[tokens, features]` take any leading dimensions."""
        dtype = self._builder.dtype

        def forward(x: Tensor) -> Tensor:
            rows = x.reshape(-1, x.shape[-1]).to(dtype).contiguous()
            return torch.unflatten(layer(rows), 0, x.shape[:-1])

        return forward

    def _replace_forward(self, module: nn.Module, forward: Callable[..., Tensor]) -> None:
        vars(module)["forward"] = forward
        self._drop_weights(module)

    def _drop_weights(self, module: nn.Module) -> None:
        """Leaves their shape, dtype and device, which models ask for. Reading them gives NaN."""
        builder = self._builder
        nan = torch.full((), torch.nan, dtype=builder.dtype).to(builder.device)
        for name, parameter in list(module.named_parameters(recurse=False)):
            module._parameters[name] = _Dropped(nan.expand(parameter.shape), requires_grad=False)

    def _move_the_rest(self, modules: Iterable[nn.Module]) -> None:
        """Copies what stays in torch to the device, which also lets the files be unmapped."""
        builder = self._builder
        for module in modules:
            tables: list[dict[str, Any]] = [module._parameters, module._buffers]
            for tensors in tables:
                for name, tensor in tensors.items():
                    if tensor is None or isinstance(tensor, _Dropped):
                        continue
                    dtype = tensor.dtype
                    is_wide_buffer = tensors is module._buffers and dtype == torch.float32
                    if dtype == builder.weights.dtype and not is_wide_buffer:
                        dtype = builder.dtype
                    tensors[name] = tensor.detach().to(builder.device, dtype, copy=True)


class _Dropped(nn.Parameter):
    """Marks a parameter whose values are gone."""


class _KernelEmbedding(nn.Embedding):
    """An embedding whose table is a kernel's."""

    lookup: Layer

    def forward(self, input: Tensor) -> Tensor:
        return torch.unflatten(self.lookup(input.flatten()), 0, input.shape)


def _activation_of_plain_experts(module: Any) -> sdk.ActivationKind | None:
    """None unless the module declares itself a stack of gated MLPs, with an activation of ours."""
    gate = getattr(type(module), "_apply_gate", None)
    if getattr(gate, "__name__", None) != "_default_apply_gate" or not module.has_gate:
        return None
    if module.has_bias or getattr(module, "has_post_expert_norm", False):
        return None
    samples = torch.cat([torch.linspace(-8, 8, 65), torch.tensor([-1e3, 1e3])])
    for kind, function in _ACTIVATIONS.items():
        if torch.allclose(module.act_fn(samples.clone()), function(samples), atol=1e-6):
            return kind
    return None
