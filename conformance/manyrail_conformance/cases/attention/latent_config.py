"""The kernels of `sdk.LatentAttention` that cases build."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.attention.config import CacheConfig, LayerInputs, Sample, Sparsity
from manyrail_conformance.cases.attention.sequences import (
    Chunk,
    TokenSequence,
    focused_queries,
)
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.oracle import attention as oracle


@dataclass(frozen=True, kw_only=True)
class LatentConfig(CacheConfig):
    """Multi-head latent attention."""

    contract = sdk.LatentAttention

    group: str = "attention/latent"
    latent_size: int = 64
    rope_size: int = 16
    scale_factor: float = 1.3
    """Multiplies `(latent_size + rope_size) ** -0.5`, which is no real model's scale."""
    top_k: int | None = None
    """If set, attention is sparse."""

    def spec(self) -> sdk.LatentAttentionSpec:
        return sdk.LatentAttentionSpec(
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            latent_size=self.latent_size,
            rope_size=self.rope_size,
            scale=self.scale_factor * sum(self._sizes) ** -0.5,
            block_size=self.block_size,
            cache_dtype=torch_dtype(self.cache_dtype),
            is_sparse=self.top_k is not None,
        )

    @property
    def _sizes(self) -> list[int]:
        return [self.latent_size, self.rope_size]

    def make_sequence(self, ctx: CaseContext, length: int) -> TokenSequence:
        key_size = sum(self._sizes)
        key = ctx.randn(self.num_layers, length, key_size, dtype=torch_dtype(self.dtype))
        strength = math.log(length + 1) / (self.spec().scale * key_size)
        query = focused_queries(ctx, key[:, :, None], self.num_heads, strength, self.block_size)
        return TokenSequence(
            queries=self.query_arguments(ctx, query),
            written=tuple(key.split_with_sizes(self._sizes, dim=-1)),
            selection_seed=int(ctx.rng.integers(2**31)),
        )

    def key_shape(self) -> tuple[int, int]:
        return (1, sum(self._sizes))

    def head_sizes(self) -> dict[str, int]:
        return super().head_sizes() | {"head_size": self.latent_size}

    def query_arguments(self, ctx: CaseContext, query: Tensor) -> tuple[Tensor, ...]:
        return tuple(query.split_with_sizes(self._sizes, dim=-1))

    def sparsity(self) -> Sparsity | None:
        return None if self.top_k is None else Sparsity((self.top_k,))

    def read(self, kernel: sdk.LatentAttention, layer: int, inputs: LayerInputs) -> Tensor:
        query, rope_query = inputs.queries
        if inputs.selection is None:
            return kernel.attend(layer, query, rope_query)
        return kernel.attend_sparse(layer, query, rope_query, inputs.selection)

    def output_shape(self) -> tuple[int, ...]:
        return (self.num_heads, self.latent_size)

    def formula(self, chunk: Chunk, cached: Tensor, dtype: torch.dtype) -> Tensor:
        query, rope_query = (x.to(dtype) for x in chunk.queries)
        latent, rope_key = cached.to(dtype).transpose(0, 1).split_with_sizes(self._sizes, dim=-1)
        selection = self.selection(chunk)
        outputs = [
            oracle.latent_attention(
                query[layer],
                rope_query[layer],
                latent[layer],
                rope_key[layer],
                self.spec().scale,
                self.allow_bfloat16,
                None if selection is None else oracle.selected_keys(selection[layer], chunk.end),
            )
            for layer in range(self.num_layers)
        ]
        return torch.stack(outputs)

    def sample_formula(self, sample: Sample, dtype: torch.dtype) -> Tensor:
        key = self.keys(sample.rows.to(dtype)).transpose(0, 1)
        _, output = oracle.counted_attention(
            torch.cat(list(sample.queries), dim=-1).to(dtype),
            key,
            key[..., : self.latent_size],
            sample.counts(),
            scale=self.spec().scale,
            allow_bfloat16=self.allow_bfloat16,
        )
        return output
