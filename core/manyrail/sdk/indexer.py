"""The contracts for indexers, which choose the tokens that sparse attention reads.

An indexer caches one small key for each token, which all of its heads share. A query chooses among
the tokens of its sequence up to its own. Scores are float32, and ties go to the earliest.

A selection is contiguous, in the index dtype and in ascending order, and is padded with -1 where
there are fewer than `top_k` choices. Even a query with NaN selects that many, valid and distinct.
The rows of a batch's padding tokens may hold anything, and sparse attention must ignore them.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manyrail.sdk.cache import PagedCache
from manyrail.sdk.op import Feature, OpContext
from manyrail.sdk.pooling import entries_per_block

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class IndexerSpec:
    """Describes one group of indexer layers. Layers and heads are this rank's alone."""

    num_layers: int
    """The layers in the group."""
    num_heads: int
    """The query heads."""
    head_size: int
    """The features of a query head, and of a key."""
    top_k: int
    """The choices in a selection."""
    block_size: int
    """The tokens in one block of the cache."""
    cache_dtype: torch.dtype
    """Any but int8. Keys are rounded, and saturate, as in `Attention.write`."""

    @property
    def sliding_window(self) -> None:
        """Always None."""
        return None

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, block_size, head_size)`."""
        return (self.num_layers, self.block_size, self.head_size)


@dataclass(frozen=True)
class BlockIndexerSpec(IndexerSpec):
    """Describes indexers that choose spans of tokens, which are unrelated to the cache's blocks."""

    span: int
    """Span `i` is the tokens from position `i * span` up to the next span."""
    num_local_spans: int
    """The query's own span and those just before it are always chosen: this many, of `top_k`."""


@dataclass(frozen=True)
class PooledIndexerSpec(IndexerSpec):
    """Describes a `TokenIndexer` with one key for each span. It needs the feature `pooled`.

    `write` stores only the rows of the tokens that end a span, at the index
    `position % block_size // span` of that token's block. `select` chooses among the query's
    complete spans, which may be none, and returns spans.
    """

    span: int
    """The tokens that share one key."""

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, ceil(block_size / span), head_size)`."""
        return (self.num_layers, entries_per_block(self.block_size, self.span), self.head_size)


class Indexer(PagedCache):
    """What both indexers have in common."""

    spec: IndexerSpec

    @abstractmethod
    def write(self, layer: int, key: Tensor) -> None:
        """Writes keys to the planned slots, before the layer's `select`.

        Args:
            key: `[tokens, head_size]`, in the activation dtype.
        """


class TokenIndexer(Indexer):
    """Chooses a query's `top_k` tokens, by `weight * relu(query @ key)` summed over heads."""

    name = "token_indexer"

    @abstractmethod
    def __init__(self, context: OpContext, spec: IndexerSpec) -> None:
        """Takes the group's description."""
        self.spec = spec

    @staticmethod
    def required_features(spec: IndexerSpec) -> set[Feature]:
        return {"pooled"} if isinstance(spec, PooledIndexerSpec) else set()

    @abstractmethod
    def select(self, layer: int, query: Tensor, weights: Tensor) -> Tensor:
        """Chooses among the cached keys, which already include this step's.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.
            weights: `[tokens, num_heads]`, in the activation dtype.

        Returns:
            A selection of positions: `[tokens, top_k]`, in the index dtype.
        """


class BlockIndexer(Indexer):
    """Chooses each head's `top_k` spans, by the largest `query @ key` in each."""

    name = "block_indexer"
    spec: BlockIndexerSpec

    @abstractmethod
    def __init__(self, context: OpContext, spec: BlockIndexerSpec) -> None:
        """Takes the group's description."""
        self.spec = spec

    @abstractmethod
    def select(self, layer: int, query: Tensor) -> Tensor:
        """Chooses among the spans up to the query's own, which may be incomplete.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.

        Returns:
            A selection of spans: `[tokens, num_heads, top_k]`, in the index dtype.
        """
