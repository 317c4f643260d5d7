"""The indexers that cases build, and the check of what they select."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail_conformance.cases.attention.config import CacheConfig, LayerInputs, Sample, Sparsity
from manyrail_conformance.cases.attention.sequences import Chunk, TokenSequence, focused_queries
from manyrail_conformance.harness.assertions import Mismatch
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.tolerance import allowed_score_error
from manyrail_conformance.oracle import attention as oracle


@dataclass(frozen=True, kw_only=True)
class IndexerConfig(CacheConfig):
    """What both indexers have in common. Their `formula` is the score of each choice."""

    head_size: int = 32
    top_k: int
    whole_numbers: bool = False
    """Inputs are -1, 0 or 1. Scores are then exact in any order of summation, and often tie."""

    @abstractmethod
    def _scores(self, chunk: Chunk, queries: Sequence[Tensor], key: Tensor) -> Tensor:
        """One layer's scores."""

    @abstractmethod
    def _sample_scores(self, queries: Sequence[Tensor], key: Tensor, visible: Tensor) -> Tensor:
        """One layer's scores for one query, which sees these rows of `key` in turn."""

    def key_shape(self) -> tuple[int, int]:
        return (1, self.head_size)

    def make_sequence(self, ctx: CaseContext, length: int) -> TokenSequence:
        key = self._random(ctx, length, self.head_size)
        if self.whole_numbers:
            query = self._random(ctx, length, self.num_heads, self.head_size)
            query[:, 3::4] = 0  # all of its choices tie
        else:
            strength = 3 * self.head_size**-0.5  # three standard deviations of a product
            query = focused_queries(
                ctx,
                key[:, :, None],
                self.num_heads,
                strength,
                self.block_size,
                span=self.tokens_per_entry,
            )
        return TokenSequence(self.query_arguments(ctx, query), (key,))

    def _random(self, ctx: CaseContext, *shape: int) -> Tensor:
        x = ctx.randn(self.num_layers, *shape, dtype=torch_dtype(self.dtype))
        return x.round().clamp(-1, 1) if self.whole_numbers else x

    def read(self, kernel: Any, layer: int, inputs: LayerInputs) -> Tensor:
        selection: Tensor = kernel.select(layer, *inputs.queries)
        if not selection.is_contiguous():
            raise Mismatch("the selection is not contiguous")
        return selection

    def output_dtype(self, ctx: CaseContext) -> torch.dtype:
        return ctx.index_dtype

    def formula(self, chunk: Chunk, cached: Tensor, dtype: torch.dtype) -> Tensor:
        layers = self._operands(chunk.queries, cached, dtype)
        return torch.stack([self._scores(chunk, queries, key) for queries, key in layers])

    def sample_formula(self, sample: Sample, dtype: torch.dtype) -> Tensor:
        (visible,) = sample.visible
        layers = self._operands([x[:, None] for x in sample.queries], sample.rows, dtype)
        return torch.cat([self._sample_scores(queries, key, visible) for queries, key in layers])

    def _operands(
        self, queries: Sequence[Tensor], cached: Tensor, dtype: torch.dtype
    ) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Each layer's queries and keys."""
        query, *others = queries
        if self.allow_bfloat16 and dtype != torch.float64:
            query = query.bfloat16()
        # Operands are in `dtype`, but scores are never narrower than float32.
        wide = torch.promote_types(dtype, torch.float32)
        key = cached.to(dtype).to(wide)
        for layer in range(self.num_layers):
            yield [x[layer].to(wide) for x in (query, *others)], key[:, layer]

    def check(
        self,
        ctx: CaseContext,
        chunks: Sequence[Chunk],
        cached: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        pairs = list(zip(chunks, cached, strict=True))
        exact = [self.formula(chunk, rows, torch.float64) for chunk, rows in pairs]
        baseline = [self.formula(chunk, rows, torch_dtype(self.dtype)) for chunk, rows in pairs]
        # Each of two scores may be wrong by the allowed error.
        near_tie = 2 * allowed_score_error(_joined(exact), _joined(baseline))
        for chunk, scores, selection in zip(chunks, exact, outputs, strict=True):
            label = f"the selection for {chunk.start}:{chunk.end}"
            _expect_well_formed(label, selection.long(), scores)
            _expect_highest_scores(label, selection.long(), scores, near_tie)
            if self.whole_numbers:
                best = oracle.select(scores, self.top_k)
                ctx.expect_equal(f"{label}, where ties go to the earliest", selection.long(), best)

    def check_samples(self, ctx: CaseContext, samples: Sequence[Sample], outputs: Tensor) -> None:
        # Seeing each row once gives every score that the sequence has, and costs far less.
        distinct = [x._replace(visible=[torch.arange(len(x.rows))]) for x in samples]
        exact, baseline = (
            _joined([self.sample_formula(sample, dtype) for sample in distinct])
            for dtype in (torch.float64, torch_dtype(self.dtype))
        )
        near_tie = 2 * allowed_score_error(exact, baseline)
        for sample, selection in zip(samples, outputs.long().unbind(1), strict=True):
            label = f"the selection for {sample.label}"
            scores = self.sample_formula(sample, torch.float64)
            _expect_well_formed(label, selection, scores)
            _expect_highest_scores(label, selection, scores, near_tie)


@dataclass(frozen=True, kw_only=True)
class TokenIndexerConfig(IndexerConfig):
    """An indexer that chooses tokens."""

    contract = sdk.TokenIndexer

    group: str = "attention/token_indexer"
    top_k: int = 12
    signed_weights: bool = True
    """Otherwise no weight is negative, and so nearly every random key scores above zero."""

    def spec(self) -> sdk.IndexerSpec:
        return sdk.IndexerSpec(
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            head_size=self.head_size,
            top_k=self.top_k,
            block_size=self.block_size,
            cache_dtype=torch_dtype(self.cache_dtype),
        )

    def query_arguments(self, ctx: CaseContext, query: Tensor) -> tuple[Tensor, ...]:
        weights = self._random(ctx, *query.shape[1:3])
        return (query, weights if self.signed_weights else weights.abs())

    def choices(self) -> Sparsity:
        return Sparsity(self.output_shape())

    def output_shape(self) -> tuple[int, ...]:
        return (self.top_k,)

    def _scores(self, chunk: Chunk, queries: Sequence[Tensor], key: Tensor) -> Tensor:
        query, weights = queries
        visible = oracle.visible_entries(chunk.num_tokens, chunk.end, self.tokens_per_entry)
        scores = oracle.token_scores(query, weights, key, visible)
        # One later choice, so that a chunk before the first entry still has a score to reduce.
        return functional.pad(scores, (0, 1), value=-torch.inf)

    def _sample_scores(self, queries: Sequence[Tensor], key: Tensor, visible: Tensor) -> Tensor:
        query, weights = queries
        scores = oracle.token_scores(query, weights, key, torch.tensor(True))
        return functional.pad(scores[:, visible], (0, 1), value=-torch.inf)

    def check_samples(self, ctx: CaseContext, samples: Sequence[Sample], outputs: Tensor) -> None:
        super().check_samples(ctx, samples, outputs)
        for sample, selections in zip(samples, outputs.long().unbind(1), strict=True):
            (visible,) = sample.visible
            tied = sample.is_hay[visible].nonzero()[:, 0]  # all of them score exactly zero
            for selection in selections:
                selection = selection[selection >= 0]
                chosen = selection[sample.is_hay[visible[selection]]]
                label = f"the tied choices of {sample.label}, of which the earliest win"
                ctx.expect_equal(label, chosen, tied[: len(chosen)])


@dataclass(frozen=True, kw_only=True)
class PooledIndexerConfig(TokenIndexerConfig):
    """A token indexer that has one key for each span, and chooses complete spans."""

    group: str = "attention/pooled_indexer"
    tokens_per_entry: int = 4
    top_k: int = 5

    def spec(self) -> sdk.PooledIndexerSpec:
        return sdk.PooledIndexerSpec(**vars(super().spec()), span=self.tokens_per_entry)


@dataclass(frozen=True, kw_only=True)
class BlockIndexerConfig(IndexerConfig):
    """An indexer that chooses spans."""

    contract = sdk.BlockIndexer

    group: str = "attention/block_indexer"
    top_k: int = 3
    span: int = 4
    num_local_spans: int = 1

    def spec(self) -> sdk.BlockIndexerSpec:
        return sdk.BlockIndexerSpec(
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            head_size=self.head_size,
            top_k=self.top_k,
            block_size=self.block_size,
            cache_dtype=torch_dtype(self.cache_dtype),
            span=self.span,
            num_local_spans=self.num_local_spans,
        )

    def output_shape(self) -> tuple[int, ...]:
        return (self.num_heads, self.top_k)

    def choices(self) -> Sparsity:
        return Sparsity(self.output_shape(), self.span)

    def _scores(self, chunk: Chunk, queries: Sequence[Tensor], key: Tensor) -> Tensor:
        (query,) = queries
        return oracle.span_scores(query, key, self.span, self.num_local_spans)

    def _sample_scores(self, queries: Sequence[Tensor], key: Tensor, visible: Tensor) -> Tensor:
        (query,) = queries
        return oracle.last_span_scores(
            (query @ key.T)[..., visible], self.span, self.num_local_spans
        )


def _joined(scores: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in scores])


def _expect_well_formed(label: str, selection: Tensor, scores: Tensor) -> None:
    """Each row has as many choices as it can, all valid and ascending, and then -1."""
    num_choices = (scores != -torch.inf).sum(-1, keepdim=True)
    is_padding = torch.arange(selection.shape[-1]) >= num_choices
    is_invalid = (selection < 0) | (selection >= num_choices)
    is_out_of_order = selection.diff(prepend=torch.full_like(num_choices, -1)) <= 0
    errors = {
        "is not padded with -1": is_padding & (selection != -1),
        "has too few choices, or one beyond its query": ~is_padding & is_invalid,
        "is not strictly ascending": ~is_padding & is_out_of_order,
    }
    for error, is_wrong in errors.items():
        if is_wrong.any():
            *row, column = is_wrong.nonzero()[0].tolist()
            raise Mismatch(f"{label} {error}: {[*row, column]} is {selection[*row, column]}")


def _expect_highest_scores(label: str, selection: Tensor, scores: Tensor, near_tie: float) -> None:
    """Nothing that was left out scores more than `near_tie` above something that was chosen.

    A score of NaN may rank anywhere, but not above the `inf` of a local span.
    """
    is_chosen = oracle.selected_keys(selection, scores.shape[-1])
    worst_chosen = scores.where(is_chosen & ~scores.isnan(), torch.inf).min(-1)
    best_left_out = scores.where(~is_chosen & ~scores.isnan(), -torch.inf).max(-1)
    is_wrong = best_left_out.values > worst_chosen.values + near_tie
    is_wrong |= best_left_out.values == torch.inf
    if is_wrong.any():
        row = tuple(is_wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{label}: {list(row)} leaves out {best_left_out.indices[row]}, which scores "
            f"{best_left_out.values[row]:.8g}, but has {worst_chosen.indices[row]}, which scores "
            f"{worst_chosen.values[row]:.8g}; only scores within {near_tie:.2e} may change places"
        )
