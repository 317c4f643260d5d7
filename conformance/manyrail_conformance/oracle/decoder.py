"""A whole decoder over one sequence, with no cache, batch or fusion."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from manyrail_conformance.oracle import attention, ops, quantized
from manyrail_conformance.oracle.network import Network

ROPE_THETA = 10_000.0


@dataclass(frozen=True, kw_only=True)
class Decoder(Network):
    """A causal language model."""

    sliding_windows: Sequence[int | None]
    cache_dtype: torch.dtype | None = None
    """Keys and values are rounded to it."""

    def logprobs(self, token_ids: Sequence[int], dtype: torch.dtype) -> Tensor:
        """`[tokens, vocab_size]`: what each position predicts."""
        x = self._embed(token_ids, dtype)
        for index, window in enumerate(self.sliding_windows):
            x = self._layer(x, f"layers.{index}", window)
        head = "lm_head" if "lm_head.weight" in self.weights else "embed_tokens"
        return ops.log_softmax(self._linear(self._norm(x, "norm"), head))

    def _embed(self, token_ids: Sequence[int], dtype: torch.dtype) -> Tensor:
        x = self.weights["embed_tokens.weight"][list(token_ids)].to(dtype)
        if "embed_positions.weight" in self.weights:
            x = x + self.weights["embed_positions.weight"][: len(x)].to(dtype)
        return x

    def _layer(self, x: Tensor, name: str, window: int | None) -> Tensor:
        x = x + self._mix_tokens(self._norm(x, f"{name}.input_layernorm"), name, window)
        return x + self._mlp(self._norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")

    def _mix_tokens(self, x: Tensor, layer: str, window: int | None) -> Tensor:
        name = f"{layer}.self_attn"
        head_size = self.head_size
        query, key, value = self._project_qkv(x, name)
        if f"{name}.q_norm.weight" in self.weights:
            query = self._norm(query, f"{name}.q_norm")
            key = self._norm(key, f"{name}.k_norm")
        if "embed_positions.weight" not in self.weights:
            cos_sin = ops.cos_sin_table(len(x), head_size, ROPE_THETA)
            positions = torch.arange(len(x))
            query = ops.rope(query, cos_sin, positions)
            key = ops.rope(key, cos_sin, positions)
        if self.cache_dtype is not None:
            rows = quantized.encode_kv(torch.stack([key, value]), self.cache_dtype)
            key, value = quantized.decode_kv(rows).to(x.dtype)
        allow_bfloat16 = self.allow_bfloat16 and self.cache_dtype == torch.bfloat16
        output = attention.attention(
            query, key, value, head_size**-0.5, window, allow_bfloat16=allow_bfloat16
        ).flatten(1)
        if f"{name}.gate_proj.weight" in self.weights:
            output = output * ops.activation(self._linear(x, f"{name}.gate_proj"), "sigmoid")
        return self._linear(output, f"{name}.o_proj")
