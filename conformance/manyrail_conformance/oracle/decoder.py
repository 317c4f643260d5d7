"""A whole decoder over one sequence, with no cache, batch or fusion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from manyrail_conformance.oracle import ops, quantized

NORM_EPS = 1e-5


@dataclass(frozen=True)
class Decoder:
    """The weights have Llama's names, and which of them exist decides the architecture."""

    weights: Mapping[str, Tensor]
    head_size: int
    windows: Sequence[int | None]
    activation: str
    top_k: int = 1
    """The experts that a token is sent to, in layers that have them."""
    cache_dtype: torch.dtype | None = None
    """Keys and values are rounded to it."""
    round_inputs: bool = False
    """Of every linear layer but a router, which is never quantized."""
    allow_bfloat16: bool = False
    """What multiplies bfloat16 weights, or a bfloat16 cache, is rounded to that type."""

    def logprobs(self, token_ids: Sequence[int], dtype: torch.dtype) -> Tensor:
        """`[tokens, vocab_size]`: what each position predicts."""
        weights, table = self.weights, self.weights["embed_tokens.weight"]
        x = table[list(token_ids)].to(dtype)
        if "embed_positions.weight" in weights:
            x = x + weights["embed_positions.weight"][: len(x)].to(dtype)
        for index, window in enumerate(self.windows):
            layer = f"layers.{index}"
            normed = self._norm(x, f"{layer}.input_layernorm")
            x = x + self._attention(normed, f"{layer}.self_attn", window)
            x = x + self._mlp(self._norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        head = "lm_head" if "lm_head.weight" in weights else "embed_tokens"
        return ops.log_probabilities(self._linear(self._norm(x, "norm"), head))

    def _attention(self, x: Tensor, name: str, window: int | None) -> Tensor:
        size = self.head_size
        query, key, value = (
            self._linear(x, f"{name}.{part}_proj").reshape(len(x), -1, size) for part in "qkv"
        )
        if f"{name}.q_norm.weight" in self.weights:
            query, key = self._norm(query, f"{name}.q_norm"), self._norm(key, f"{name}.k_norm")
        if "embed_positions.weight" not in self.weights:
            turns = ops.rotations(len(x), size), torch.arange(len(x))
            query, key = ops.rope(query, *turns), ops.rope(key, *turns)
        if self.cache_dtype is not None:
            rows = quantized.cache_rows(torch.stack([key, value]), self.cache_dtype)
            key, value = quantized.cache_heads(rows).to(x.dtype)
        narrow = self.allow_bfloat16 and self.cache_dtype == torch.bfloat16
        mixed = ops.attention(query, key, value, size**-0.5, window, allow_bfloat16=narrow)
        return self._linear(mixed.flatten(1), f"{name}.o_proj")

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        if (router := self.weights.get(f"{name}.gate.weight")) is not None:
            experts = [partial(self._mlp, name=f"{name}.experts.{i}") for i in range(len(router))]
            logits = ops.linear(self._factor(x, router), router)
            return ops.mixture(x, *ops.route(logits, self.top_k, True), experts)
        inner = self._linear(x, f"{name}.up_proj")
        if f"{name}.gate_proj.weight" in self.weights:
            inner = inner * ops.activation(self._linear(x, f"{name}.gate_proj"), self.activation)
        else:
            inner = ops.activation(inner, self.activation)
        return self._linear(inner, f"{name}.down_proj")

    def _linear(self, x: Tensor, name: str) -> Tensor:
        weights = self.weights
        weight = weights[f"{name}.weight"]
        rounded = quantized.rounded_inputs(x) if self.round_inputs else self._factor(x, weight)
        y = ops.linear(rounded, weight, weights.get(f"{name}.bias"))
        if (a := weights.get(f"{name}.lora_A.weight")) is None:
            return y
        return y + ops.linear(ops.linear(x, a), weights[f"{name}.lora_B.weight"])

    def _factor(self, x: Tensor, weight: Tensor) -> Tensor:
        return ops.bfloat16_factor(x, self.allow_bfloat16 and weight.dtype == torch.bfloat16)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        bias = self.weights.get(f"{name}.bias")
        kind = "rms" if bias is None else "layer"
        return ops.norm(x, kind, NORM_EPS, self.weights[f"{name}.weight"], bias)
