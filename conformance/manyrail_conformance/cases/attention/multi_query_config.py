"""The kernels of `sdk.MultiQueryAttention` that cases build."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.attention.config import CacheConfig, LayerInputs, Sample, Sparsity
from manyrail_conformance.cases.attention.sequences import (
    Chunk,
    TokenSequence,
    focused_queries,
)
from manyrail_conformance.harness.assertions import Mismatch, expect
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.oracle import attention as oracle


@dataclass(frozen=True, kw_only=True)
class MultiQueryConfig(CacheConfig):
    """Attention over entries. A sequence's `queries` are the query, and any parts of its prior.

    A step has one output, so a head's row is its values, its log-sum-exp, and then 1 if the kernel
    has changed its prior.
    """

    contract = sdk.MultiQueryAttention

    group: str = "attention/multi_query"
    head_size: int = 64
    scale_factor: float = 1.3
    """Multiplies the usual scale, `head_size ** -0.5`."""
    window: int | None = None
    top_k: int | None = None
    """If set, attention is sparse."""
    prior: Literal["none", "sinks", "attention"] = "attention"
    prior_mean: float = 2.0
    prior_spread: float = 2.0
    """The mean and the standard deviation of its scores."""

    def spec(self) -> sdk.MultiQueryAttentionSpec:
        return sdk.MultiQueryAttentionSpec(
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            head_size=self.head_size,
            scale=self.scale_factor * self.head_size**-0.5,
            block_size=self.block_size,
            cache_dtype=torch_dtype(self.cache_dtype),
            span=self.tokens_per_entry,
            sliding_window=self.window,
            is_sparse=self.top_k is not None,
        )

    def make_sequence(self, ctx: CaseContext, length: int) -> TokenSequence:
        span = self.tokens_per_entry
        entries = ctx.randn(self.num_layers, length, self.head_size, dtype=torch_dtype(self.dtype))
        strength = math.log(length // span + 2) / (self.spec().scale * self.head_size)
        query = focused_queries(
            ctx, entries[:, :, None], self.num_heads, strength, self.block_size, self.window, span
        )
        queries = self.query_arguments(ctx, query)
        return TokenSequence(queries, (entries,), int(ctx.rng.integers(2**31)))

    def key_shape(self) -> tuple[int, int]:
        return (1, self.head_size)

    def query_arguments(self, ctx: CaseContext, query: Tensor) -> tuple[Tensor, ...]:
        queries = [query]
        if self.prior != "none":  # some hardly count, and some outweigh all the entries
            scores = ctx.randn(*query.shape[:-1], dtype=query.dtype, scale=self.prior_spread)
            queries.append(scores + self.prior_mean)
        if self.prior == "attention":
            queries.append(ctx.randn(*query.shape, dtype=query.dtype))
        return tuple(queries)

    def sparsity(self) -> Sparsity | None:
        return None if self.top_k is None else Sparsity((self.top_k,))

    def read(self, kernel: sdk.MultiQueryAttention, layer: int, inputs: LayerInputs) -> Tensor:
        query, *prior_parts = inputs.queries
        prior = _contiguous_prior(*prior_parts) if prior_parts else None
        scores, values = kernel.attend(layer, query, prior, inputs.selection)
        scores = _expect_layout("scores", scores, torch.float32, query.shape[:2])
        values = _expect_layout("values", values, query.dtype, query.shape)

        given_parts = [part for part in prior or () if part is not None]
        is_changed = torch.zeros_like(scores, dtype=torch.bool)
        for given, original in zip(given_parts, prior_parts, strict=True):
            is_changed |= original.ne(given).reshape(*scores.shape, -1).any(2)
        return torch.dstack([values.float(), scores, is_changed.float()])

    def output_shape(self) -> tuple[int, ...]:
        return (self.num_heads, self.head_size + 2)

    def output_dtype(self, ctx: CaseContext) -> torch.dtype:
        return torch.float32

    def formula(self, chunk: Chunk, cached: Tensor, dtype: torch.dtype) -> Tensor:
        span = self.tokens_per_entry
        visible = oracle.visible_entries(chunk.num_tokens, chunk.end, span, self.window)
        selection = self.selection(chunk)
        outputs = []
        for layer in range(self.num_layers):
            query, *prior = (x[layer].to(dtype) for x in chunk.queries)
            if selection is not None:
                visible = oracle.selected_keys(selection[layer], len(cached))
            scores, values = oracle.multi_query_attention(
                query,
                cached[:, layer].to(dtype),
                visible,
                *prior,
                scale=self.spec().scale,
                allow_bfloat16=self.allow_bfloat16,
            )
            outputs.append(torch.dstack([values, scores, torch.zeros_like(scores)]))
        return torch.stack(outputs)

    def sample_formula(self, sample: Sample, dtype: torch.dtype) -> Tensor:
        query, *prior = (x.to(dtype) for x in sample.queries)
        entries = self.keys(sample.rows.to(dtype)).transpose(0, 1)
        scores, values = oracle.counted_attention(
            query,
            entries,
            entries,
            sample.counts(),
            *prior,
            scale=self.spec().scale,
            allow_bfloat16=self.allow_bfloat16,
        )
        return torch.dstack([values, scores, torch.zeros_like(scores)])

    def _compare(
        self, ctx: CaseContext, ranges: str, actual: Tensor, exact: Tensor, baseline: Tensor
    ) -> None:
        expect(not actual[..., -1].any(), f"the prior of {ranges} was changed")
        results = (actual, exact, baseline)
        super()._compare(ctx, ranges, *(x[..., :-2] for x in results))
        # One row for each layer, since a logarithm may be near zero.
        label = f"[layer, token * num_heads + head] of the log-sum-exp of {ranges}"
        ctx.expect_close(label, *(x[..., -2].flatten(1) for x in results))


def _contiguous_prior(scores: Tensor, values: Tensor | None = None) -> sdk.PartialAttention:
    return sdk.PartialAttention(
        scores.float().contiguous(), None if values is None else values.contiguous()
    )


def _expect_layout(name: str, x: Tensor | None, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if x is None or (x.dtype, x.shape) != (dtype, shape) or not x.is_contiguous():
        raise Mismatch(f"the result's {name} are not contiguous {dtype} of shape {tuple(shape)}")
    return x
