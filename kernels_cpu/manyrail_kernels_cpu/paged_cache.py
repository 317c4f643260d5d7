"""What the kernels that own a paged cache have in common."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cpu.arithmetic import ceil_div
from manyrail_kernels_cpu.cache import Cache
from manyrail_kernels_cpu.memory import mmap_tensor
from manyrail_kernels_cpu.native import DTYPE_CODES, checked_data_ptr, get_runtime

_MAX_LISTED = 4096  # entries of the block tables, beyond which numpy's reductions beat lists


class PagedCache(Cache, sdk.PagedCache):
    """Holds a `[layers, blocks, ...]` cache, and the addresses of the step's batch."""

    def __init__(self, context: sdk.OpContext, block_size: int, panel_width: int) -> None:
        """A block must hold a whole number of panels, of `panel_width` tokens each."""
        cache_dtype = self.spec.cache_dtype
        if block_size % panel_width or cache_dtype not in DTYPE_CODES:
            raise sdk.Unsupported(f"{cache_dtype} blocks of {block_size} tokens")
        self._runtime = get_runtime(context)
        self._block_size = block_size
        self._panel_width = panel_width
        self._storage_dtype = torch.int8 if cache_dtype.itemsize == 1 else cache_dtype
        self._batch: sdk.AttentionBatch[Tensor] | None = None
        self._highest_used_block = -1

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        highest_block = max(host.slots.tolist()) // self._block_size
        self._check_bounds(host, highest_block)
        if device is not self._batch:  # a captured graph's input buffers keep their addresses
            self._bind(host, device)
        self._commit_new_blocks(highest_block)

    def _bind(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        num_sequences, table_width = host.block_tables.shape
        self._batch = device  # keeps the addresses below alive
        self._num_tokens = len(host.slots)
        self._slots_ptr = checked_data_ptr(device.slots, torch.int32, self._num_tokens)
        self._batch_args = (
            checked_data_ptr(device.query_starts, torch.int32, num_sequences + 1),
            checked_data_ptr(device.sequence_lengths, torch.int32, num_sequences),
            checked_data_ptr(device.block_tables, torch.int32, num_sequences, table_width),
            table_width,
            num_sequences,
        )

    def _commit_new_blocks(self, highest_block: int) -> None:
        """The block pool hands out blocks that were never used in ascending order."""
        if highest_block <= self._highest_used_block:
            return
        self._highest_used_block = highest_block
        num_layers, num_blocks, *_ = self._cache.shape
        self._runtime.library.touch_blocks(
            self._runtime.num_threads,
            self._cache.data_ptr(),
            num_layers,
            num_blocks,
            self._cache.stride(1) * self._cache.itemsize,
            self._block_size,
            self._slots_ptr,
            self._num_tokens,
        )

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._cache[:, list(targets)] = self._cache[:, list(sources)]

    def _allocate(self, num_blocks: int, block_shape: Sequence[int], layout: Sequence[int]) -> None:
        """`layout` is the kernels' arguments that follow the address of a layer's cache."""
        shape = (self.spec.num_layers, num_blocks, *block_shape)
        self._cache = mmap_tensor(shape, self._storage_dtype, huge_pages=True)
        self._highest_used_block = -1
        # For each layer, the first arguments of every kernel.
        self._cache_args = [
            (self._runtime.num_threads, layer.data_ptr(), *layout) for layer in self._cache
        ]

    def _check_bounds(self, batch: sdk.AttentionBatch[np.ndarray], highest_block: int) -> None:
        """Validates the batch once a step, so that no layer's kernel can go out of bounds."""
        num_blocks = self._cache.shape[1]
        block_size = self._block_size
        # Lists are faster here: with the CPU's caches cold, each numpy reduction takes 100 us.
        starts = batch.query_starts.tolist()
        lengths = batch.sequence_lengths.tolist()
        tables = batch.block_tables
        query_lengths = [end - start for start, end in pairwise(starts)]
        max_blocks = ceil_div(max(lengths), block_size)
        used = tables[:, : max(max_blocks, 1)]
        blocks = used.ravel().tolist() if used.size < _MAX_LISTED else [used.min(), used.max()]
        if not (
            0 <= starts[0] <= starts[-1] <= len(batch.slots)
            and all(0 <= new <= total for new, total in zip(query_lengths, lengths, strict=True))
            and max_blocks <= tables.shape[1]
            and 0 <= min(blocks) <= max(blocks) < num_blocks
            and highest_block < num_blocks
        ):
            raise IndexError("the batch reaches outside its tokens, its tables or the cache")


class VectorCache(PagedCache):
    """A cache of one vector for every `span` tokens, laid out as csrc/vector_cache.h describes."""

    def __init__(
        self, context: sdk.OpContext, block_size: int, span: int = 1, max_panel_width: int = 1
    ) -> None:
        if span < 1:
            raise ValueError(f"an entry cannot stand for {span} tokens")
        if self.spec.cache_dtype == torch.int8:
            raise sdk.Unsupported("an int8 cache")
        _, self._entries_per_block, self._width = self.spec.block_shape
        self._span_args = (block_size, span)  # they follow the batch's
        # A panel holds consecutive entries. If blocks differ in how many they have, that is one.
        panel_width = 1 if block_size % span else math.gcd(block_size // span, max_panel_width)
        super().__init__(context, block_size, panel_width)

    def allocate(self, num_blocks: int) -> None:
        panel_shape = (self._width, self._panel_width)
        block_shape = (self._entries_per_block // self._panel_width, *panel_shape)
        self._allocate(num_blocks, block_shape, (DTYPE_CODES[self.spec.cache_dtype], *panel_shape))

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        # [block, layer, panel, entry in the panel, feature]
        by_entry = self._cache[:, list(blocks)].permute(1, 0, 2, 4, 3)
        return by_entry.flatten(2, 3).contiguous().view(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        by_entry = torch.unflatten(contents.view(self._storage_dtype), 2, (-1, self._panel_width))
        self._cache[:, list(blocks)] = by_entry.permute(1, 0, 2, 4, 3)

    def _write(self, layer: int, x: Tensor, first_feature: int, num_features: int) -> None:
        """Writes `[tokens, num_features]` to that part of the entries that these tokens end."""
        x_ptr, x_stride = self._rows_args(x, num_features)
        self._runtime.library.write_vectors(
            *self._cache_args[layer],
            first_feature,
            num_features,
            x_ptr,
            self._num_tokens,
            x_stride,
            self._slots_ptr,
            *self._batch_args,
            *self._span_args,
        )
