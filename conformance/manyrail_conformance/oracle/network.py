"""The layers that whole models have in common."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor

from manyrail_conformance.oracle import ops, quantized

NORM_EPS = 1e-5


@dataclass(frozen=True)
class Network:
    """The weights have Llama's names, and which of them exist decides the architecture."""

    weights: Mapping[str, Tensor]
    head_size: int
    _: KW_ONLY
    activation: str
    top_k: int = 1
    """The experts that a token is sent to, in layers that have them."""
    round_inputs: bool = False
    """Quantize the inputs of every linear layer to int8, except a router's."""
    allow_bfloat16: bool = False
    """What multiplies bfloat16 weights, or a bfloat16 cache, is rounded to that type."""

    def _project_qkv(self, x: Tensor, name: str) -> list[Tensor]:
        shape = (len(x), -1, self.head_size)
        return [self._linear(x, f"{name}.{part}_proj").reshape(shape) for part in "qkv"]

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        router = self.weights.get(f"{name}.gate.weight")
        if router is not None:
            experts = [partial(self._mlp, name=f"{name}.experts.{i}") for i in range(len(router))]
            logits = ops.linear(self._round_for(x, router), router)
            topk_ids, topk_weights = ops.route(logits, self.top_k, renormalize=True)
            return ops.moe(x, topk_ids, topk_weights, experts)
        hidden = self._linear(x, f"{name}.up_proj")
        if f"{name}.gate_proj.weight" in self.weights:
            hidden = hidden * ops.activation(self._linear(x, f"{name}.gate_proj"), self.activation)
        else:
            hidden = ops.activation(hidden, self.activation)
        return self._linear(hidden, f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weights = self.weights
        weight = weights[f"{name}.weight"]
        if self.round_inputs:
            rounded = quantized.fake_quantize_inputs(x)
        else:
            rounded = self._round_for(x, weight)
        y = ops.linear(rounded, weight, weights.get(f"{name}.bias"))
        lora_a = weights.get(f"{name}.lora_A.weight")
        if lora_a is None:
            return y
        return y + ops.linear(ops.linear(x, lora_a), weights[f"{name}.lora_B.weight"])

    def _round_for(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x`, rounded as `allow_bfloat16` permits in a matmul with `weight`."""
        return ops.round_to_bfloat16(x, self.allow_bfloat16 and weight.dtype == torch.bfloat16)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        bias = self.weights.get(f"{name}.bias")
        kind = "rms" if bias is None else "layer"
        return ops.norm(x, kind, NORM_EPS, self.weights[f"{name}.weight"], bias)
