"""The kernels of `sdk.Attention` that cases build."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.attention.config import (
    STALE_VALUE_SCALE,
    CacheConfig,
    LayerInputs,
    Sample,
    Sparsity,
)
from manyrail_conformance.cases.attention.sequences import (
    Chunk,
    TokenSequence,
    focused_queries,
)
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.oracle import attention as oracle


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(CacheConfig):
    """Attention over cached keys and values."""

    contract = sdk.Attention
    slot_axis = 2

    group: str = "attention"
    head_size: int
    num_kv_heads: int = 2
    window: int | None = None
    soft_cap: float | None = None
    scale_factor: float = 1.0
    """Multiplies the usual scale, `head_size ** -0.5`."""

    def spec(self) -> sdk.AttentionSpec:
        return sdk.AttentionSpec(
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            scale=self.scale_factor * self.head_size**-0.5,
            block_size=self.block_size,
            cache_dtype=torch_dtype(self.cache_dtype),
            sliding_window=self.window,
            soft_cap=self.soft_cap,
        )

    def make_sequence(self, ctx: CaseContext, length: int) -> TokenSequence:
        shape = (self.num_layers, length, self.num_kv_heads, self.head_size)
        key = ctx.randn(*shape, dtype=torch_dtype(self.dtype))
        value = ctx.randn(*shape, dtype=key.dtype)
        # Adds about log(length) to one key's score, so it weighs about as much as all the others.
        strength = math.log(length + 1) / (self.spec().scale * self.head_size)
        key_ends = self.key_ends(ctx, length)
        query = focused_queries(
            ctx, key, self.num_heads, strength, self.block_size, self.window, key_ends=key_ends
        )
        return TokenSequence((query,), (key, value), key_ends=key_ends)

    def cache_rows(self, chunk: Chunk) -> Tensor:
        return torch.stack(chunk.written).transpose(0, 2)

    def stale_blocks(self, ctx: CaseContext, num_blocks: int) -> Tensor:
        shape = (num_blocks, *self.spec().block_shape[:-1], self.head_size)
        stale = ctx.randn(*shape, dtype=torch.float32)
        stale[:, :, 1] *= STALE_VALUE_SCALE
        return stale

    def read(self, kernel: sdk.Attention, layer: int, inputs: LayerInputs) -> Tensor:
        return kernel.attend(layer, *inputs.queries)

    def output_shape(self) -> tuple[int, ...]:
        return (self.num_heads * self.head_size,)

    def formula(self, chunk: Chunk, cached: Tensor, dtype: torch.dtype) -> Tensor:
        (query,) = chunk.queries
        key, value = cached.to(dtype).transpose(0, 2)
        outputs = [
            oracle.attention(
                query[layer].to(dtype),
                key[layer],
                value[layer],
                self.spec().scale,
                self.window,
                self.soft_cap,
                self.allow_bfloat16,
                self._sinks(layer),
                self._selected_keys(chunk, layer),
                torch.from_numpy(chunk.key_ends),
            )
            for layer in range(self.num_layers)
        ]
        return torch.stack(outputs)

    def sample_formula(self, sample: Sample, dtype: torch.dtype) -> Tensor:
        (query,) = sample.queries
        key, value = sample.rows.to(dtype).transpose(0, 2)
        sinks = [x for x in map(self._sinks, range(self.num_layers)) if x is not None]
        _, output = oracle.counted_attention(
            query.to(dtype),
            key,
            value,
            sample.counts(),
            torch.stack(sinks).to(dtype) if sinks else None,
            scale=self.spec().scale,
            soft_cap=self.soft_cap,
            allow_bfloat16=self.allow_bfloat16,
        )
        return output

    def key_shape(self) -> tuple[int, int]:
        return (self.num_kv_heads, self.head_size)

    def keys(self, rows: Tensor) -> Tensor:
        return rows[:, :, 0]

    def _sinks(self, layer: int) -> Tensor | None:
        return None

    def _selected_keys(self, chunk: Chunk, layer: int) -> Tensor | None:
        return None


@dataclass(frozen=True, kw_only=True)
class SharedKVConfig(AttentionConfig):
    """Once every layer has written and attended, later layers attend to the same caches."""

    group: str = "attention/shared_kv"

    def spec(self) -> sdk.AttentionSpec:
        return replace(super().spec(), is_shared=True)

    def forward(self, kernel: sdk.Attention, layers: Sequence[LayerInputs]) -> list[Tensor]:
        for layer, inputs in enumerate(layers):
            kernel.write(layer, *inputs.written)
            kernel.attend(layer, *layers[layer - 1].queries)  # any but the queries that are checked
        return [self.read(kernel, layer, inputs) for layer, inputs in enumerate(layers)]


@dataclass(frozen=True, kw_only=True)
class SinksConfig(AttentionConfig):
    """Attention with a sink for each head."""

    group: str = "attention/sinks"
    max_sink: float = 5

    def spec(self) -> sdk.AttentionSpec:
        return replace(super().spec(), has_sinks=True)

    def build(self, ctx: CaseContext) -> Any:
        kernel = super().build(ctx)
        for layer in range(self.num_layers):
            kernel.load_sinks(layer, self._sinks(layer))
        return kernel

    def _sinks(self, layer: int) -> Tensor:
        """All different, and spread over 7: some hardly count, and some outweigh all the keys."""
        index = layer * self.num_heads + torch.arange(self.num_heads)
        return self.max_sink - index * math.e % 7


@dataclass(frozen=True, kw_only=True)
class SparseConfig(AttentionConfig):
    """Attention over the spans of keys that each query and KV head has chosen."""

    group: str = "attention/sparse"
    span: int = 8
    top_k: int = 3

    def spec(self) -> sdk.AttentionSpec:
        return replace(super().spec(), sparse_span=self.span)

    def make_sequence(self, ctx: CaseContext, length: int) -> TokenSequence:
        seed = int(ctx.rng.integers(2**31))
        return replace(super().make_sequence(ctx, length), selection_seed=seed)

    def sparsity(self) -> Sparsity:
        return Sparsity((self.num_kv_heads, self.top_k), self.span)

    def read(self, kernel: sdk.Attention, layer: int, inputs: LayerInputs) -> Tensor:
        assert inputs.selection is not None
        (query,) = inputs.queries
        return kernel.attend_sparse(layer, query, inputs.selection)

    def _selected_keys(self, chunk: Chunk, layer: int) -> Tensor:
        selection = self.selection(chunk)
        assert selection is not None
        return oracle.selected_keys(selection[layer], chunk.end, self.span)
