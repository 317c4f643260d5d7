"""The attention contract. Attention owns the KV cache; core holds only block ids."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from manyrail.sdk.op import Op, OpContext

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

Array = TypeVar("Array")


@dataclass(frozen=True)
class AttentionSpec:
    """One cache group: layers that are alike, and share a block table."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    """Query head `h` reads KV head `h // (num_heads // num_kv_heads)`."""
    head_size: int
    scale: float
    block_size: int
    cache_dtype: torch.dtype
    """With int8, each token's head has a float32 scale of `max(abs(head)) / 127`."""
    sliding_window: int | None = None
    """A query sees this many keys at most, its own included."""
    soft_cap: float | None = None
    """Scaled scores become `soft_cap * tanh(score / soft_cap)`."""

    @property
    def stored_size(self) -> int:
        """The elements that a head takes: an int8 head ends in the four bytes of its scale."""
        return self.head_size + 4 * (not self.cache_dtype.is_floating_point)


class AttentionBatch(NamedTuple, Generic[Array]):
    """Where one step's tokens sit in their sequences and in the cache.

    A sequence's queries are its last tokens. A batch padded to a bucket ends in tokens that belong
    to no sequence, whose output may be anything, and in sequences without queries.
    """

    query_starts: Array
    """`[sequences + 1]`: sequence `s` has tokens `query_starts[s]` up to `query_starts[s + 1]`."""
    sequence_lengths: Array
    """`[sequences]`: tokens in the cache once this step's are written."""
    block_tables: Array
    """`[sequences, width]`.

    Entries past a sequence's end, or wholly before the window of its first query, name some block
    that must be ignored.
    """
    slots: Array
    """`[tokens]`: `block * block_size + offset` to write to, or -1 for padding."""


class Attention(Op):
    """Causal attention over a paged cache, for batches that mix any query lengths.

    Slots that no sequence has written may hold anything, NaN included.
    """

    name = "attention"

    @abstractmethod
    def __init__(self, context: OpContext, spec: AttentionSpec) -> None:
        self.spec = spec

    @property
    def bytes_per_block(self) -> int:
        """Device memory that one block takes, over all of the group's layers."""
        spec = self.spec
        values = 2 * spec.num_layers * spec.block_size * spec.num_kv_heads * spec.stored_size
        return values * spec.cache_dtype.itemsize

    @abstractmethod
    def allocate(self, num_blocks: int) -> None:
        """Creates the cache, in any layout. A later call replaces it."""

    @abstractmethod
    def plan(self, host: AttentionBatch[np.ndarray], device: AttentionBatch[Tensor]) -> None:
        """Prepares one step for all layers, given the same batch on the host and on the device.

        It is never captured. Under capture, `device` holds the same tensors each time a bucket
        recurs, and whatever else `write` and `attend` read must stay at one address too.
        """

    @abstractmethod
    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Stores `[tokens, num_kv_heads, head_size]` at the planned slots.

        Values are rounded to nearest even. A float16 or float8 cache saturates, because one
        infinite key would spoil a whole sequence. NaN stays NaN: in int8, as the head's scale.
        """

    @abstractmethod
    def attend(self, layer: int, query: Tensor) -> Tensor:
        """`[tokens, num_heads, head_size]` to `[tokens, num_heads * head_size]`."""

    @abstractmethod
    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        """A host copy, in the cache's dtype.

        The shape is `[blocks, num_layers, 2, block_size, num_kv_heads, stored_size]`, keys first.
        """

    @abstractmethod
    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        """The inverse of `export_blocks`."""

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies blocks within the cache. No block is both a source and a target."""
        self.import_blocks(targets, self.export_blocks(sources))
