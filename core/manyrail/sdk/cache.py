"""What every cache has in common. The kernel owns the cache; core holds only block ids."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

from manyrail.sdk.op import Op

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

Array = TypeVar("Array")


class CacheSpec(Protocol):
    """Describes one cache group: layers with equal specs, which share a block table."""

    @property
    def num_layers(self) -> int:
        """The group's layers on this rank."""

    @property
    def cache_dtype(self) -> torch.dtype:
        """The dtype of an exported block, and so the precision of what is stored."""

    @property
    def sliding_window(self) -> int | None:
        """The most recent tokens that are read. Earlier blocks are freed. None keeps them all."""

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The shape of one exported block, over all of the group's layers."""


class AttentionBatch(NamedTuple, Generic[Array]):
    """One step's attention metadata: where its tokens are in their sequences and in the cache.

    A sequence's queries are its last tokens: with `n` of them, query `i` is at position
    `sequence_lengths[s] - n + i`. Sequences may share the blocks of a common prefix.

    A batch that is padded to a token bucket ends in tokens of no sequence, whose output may be
    anything, and in sequences with no queries and a length of 0.
    """

    query_starts: Array
    """`[sequences + 1]`, in the index dtype: the cumulative query lengths, or `cu_seqlens_q`.

    Sequence `s` has the tokens from `query_starts[s]` up to `query_starts[s + 1]`. Those from the
    last entry on are padding.
    """
    sequence_lengths: Array
    """`[sequences]`, in the index dtype: each one's cached tokens, with this step's."""
    block_tables: Array
    """`[sequences, width]`, in the index dtype: each sequence's block ids, in order.

    Position `p` is at offset `p % block_size` of block `block_tables[s, p // block_size]`, with or
    without a window. Entries past a sequence's end, or wholly before the window of its first query,
    name an arbitrary block and must be ignored.
    """
    slots: Array
    """`[tokens]`, in the index dtype: the slot mapping, `block * block_size + offset`.

    A padding token has -1, and must not be written anywhere.
    """


class Cache(Op):
    """The base of the ops that keep something from step to step, in blocks.

    One instance serves all the layers of a cache group. In each step core calls `plan` once, then
    the op's own methods for each layer; `layer` is an index within the group.

    What no sequence has written may hold anything, NaN included. That is so of the rest of a
    sequence's last block too, so a weight of zero does not hide it.
    """

    spec: CacheSpec
    """The group that it serves. The constructor must set it."""

    @property
    def bytes_per_block(self) -> int:
        """Device memory that one block takes, over all of the group's layers.

        Core reads it before `allocate`, to choose the number of blocks. The default is the size of
        an exported block: override it if your layout takes more.
        """
        return math.prod(self.spec.block_shape) * self.spec.cache_dtype.itemsize

    @abstractmethod
    def allocate(self, num_blocks: int) -> None:
        """Allocates blocks 0 to `num_blocks - 1` for every layer, in any layout.

        No block is reserved, and none need be cleared. A later call replaces the cache.
        """

    @abstractmethod
    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        """Copies blocks to the host, in the layout that all kernels share, to offload them.

        Returns:
            `[len(blocks), *spec.block_shape]`, in the cache dtype, on the host.
        """

    @abstractmethod
    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        """Overwrites blocks, so that `export_blocks` would return the same bits.

        Args:
            contents: `[len(blocks), *spec.block_shape]`, in the cache dtype, on the host.
        """

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies blocks within the cache, as when `n` > 1 samples share a partial block.

        A source may recur, but is never a target. The default goes through the host, and so waits
        for the device.
        """
        self.import_blocks(targets, self.export_blocks(sources))


class PagedCache(Cache):
    """A cache that keeps something for each token."""

    @abstractmethod
    def plan(self, host: AttentionBatch[np.ndarray], device: AttentionBatch[Tensor]) -> None:
        """Prepares one step for all layers, given the same batch on the host and on the device.

        It may keep both until the next call, and must write to neither. That call's batch may lie
        in the same memory, so a kernel that looks for changes must compare it with a copy.

        This call is never captured. With graph capture, `device` holds the same tensors in every
        step of a bucket, and all else that the layers' calls read must keep its address too.
        """
