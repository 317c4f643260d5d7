"""The contract for attention whose heads all read one cached vector, as both key and value."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from manyrail.sdk.cache import PagedCache
from manyrail.sdk.op import OpContext
from manyrail.sdk.pooling import entries_per_block

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class MultiQueryAttentionSpec:
    """Describes one group of such layers. Layers and heads are this rank's alone."""

    num_layers: int
    """The layers in the group."""
    num_heads: int
    """The query heads."""
    head_size: int
    """The features of a query head, and of an entry."""
    scale: float
    """Multiplies `query @ entry` before the softmax."""
    block_size: int
    """The tokens, not the entries, in one block of the cache."""
    cache_dtype: torch.dtype
    """Any but int8. Values are rounded, and saturate, as in `Attention.write`."""
    span: int = 1
    """The tokens that share one entry, which is at `position % block_size // span` in the block of
    the last.
    """
    sliding_window: int | None = None
    """A query attends to at most this many entries, its own included. `span` is then 1."""
    is_sparse: bool = False
    """Whether `attend` is given a selection. Such a group has no window."""

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, ceil(block_size / span), head_size)`."""
        return (self.num_layers, entries_per_block(self.block_size, self.span), self.head_size)


class PartialAttention(NamedTuple):
    """Attention over some entries, which a later softmax can count as one more entry."""

    scores: Tensor
    """`[tokens, num_heads]`, contiguous and in float32: the log-sum-exp of the scaled scores."""
    values: Tensor | None
    """`[tokens, num_heads, head_size]`, contiguous and in the activation dtype: the output.

    None is zeros, as of a sink.
    """


class MultiQueryAttention(PagedCache):
    """Causal attention over the entries of complete spans. A score is `query @ entry * scale`.

    Several caches share one softmax by passing each one's result to the next as its `prior`.
    """

    name = "multi_query_attention"
    spec: MultiQueryAttentionSpec

    @abstractmethod
    def __init__(self, context: OpContext, spec: MultiQueryAttentionSpec) -> None:
        """Takes the group's description."""
        self.spec = spec

    @abstractmethod
    def write(self, layer: int, entries: Tensor) -> None:
        """Writes the rows of the tokens that end a span, and ignores the others.

        Args:
            entries: `[tokens, head_size]`, in the activation dtype.
        """

    @abstractmethod
    def attend(
        self, layer: int, query: Tensor, prior: PartialAttention | None, selection: Tensor | None
    ) -> PartialAttention:
        """Attends over the cache, which already holds this step's entries, and over `prior`.

        A query may have no entry, but only if it has a prior.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.
            prior: One more entry in each head's softmax, whose score is already scaled.
            selection: `[tokens, top_k]`, in the index dtype: each query's entries, as an indexer
                lists them. None unless `spec.is_sparse`.

        Returns:
            The attention over both, always with `values`.
        """
