"""A paged cache in plain torch, which the reference's attention and indexers gather from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.kv_cache_codec import KVCacheCodec

MAX_QUERIES_PER_TILE = 128  # keeps the scores' memory linear in the context length


class QueryTile(NamedTuple):
    """Consecutive queries of one sequence, and the keys that they may see."""

    tokens: slice
    query_positions: Tensor  # [num_queries]
    key_positions: Tensor  # [num_keys]
    key_slots: Tensor  # [num_keys]
    is_masked: Tensor  # [num_queries, num_keys]: true where a query must not see a key
    position_offset: int  # turns a token's index in the batch into its position
    block_table: Tensor


class TorchCache(sdk.PagedCache):
    """Stores blocks as they are exported, except that all slots of a layer lie on one axis.

    `slot_axis` is the axis of `spec.block_shape` that counts a block's keys. With a `span`, a key
    is the entry of so many tokens, at the last one's position, and `block_size` counts tokens.
    """

    def __init__(
        self, context: sdk.OpContext, slot_axis: int, span: int = 1, block_size: int | None = None
    ) -> None:
        self._device = context.device
        self._codec = KVCacheCodec(self.spec.cache_dtype, context.device)
        self._slot_axis = slot_axis
        self._span = span
        self._keys_per_block = self.spec.block_shape[slot_axis]
        self._block_size = block_size or self._keys_per_block

    def allocate(self, num_blocks: int) -> None:
        axis = self._slot_axis
        shape = list(self.spec.block_shape)
        shape.insert(axis, num_blocks)
        self._blocks = torch.empty(shape, dtype=self._codec.storage_dtype, device=self._device)
        self._slots = self._blocks.flatten(axis, axis + 1)

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        # The tokens that are written, counted on the device, since an upload would wait for it.
        span_ends = [torch.arange(0, device=self._device)]
        self._tiles = []
        for seq_index, (query_start, query_end) in enumerate(pairwise(host.query_starts.tolist())):
            position_offset = int(host.sequence_lengths[seq_index]) - query_end
            first_end = query_start + (-1 - query_start - position_offset) % self._span
            if first_end < query_end:
                ends = torch.arange(first_end, query_end, self._span, device=self._device)
                span_ends.append(ends)
            for start in range(query_start, query_end, MAX_QUERIES_PER_TILE):
                tokens = slice(start, min(start + MAX_QUERIES_PER_TILE, query_end))
                block_table = device.block_tables[seq_index]
                self._tiles.append(self._plan_tile(tokens, position_offset, block_table))
        self._written_tokens = torch.cat(span_ends)
        slots = device.slots.index_select(0, self._written_tokens).long()
        self._slot_mapping = self._key_slots(slots // self._block_size, slots)

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        selected = self._blocks.index_select(self._slot_axis, self._to_device(blocks))
        return selected.movedim(self._slot_axis, 0).cpu().view(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        encoded = contents.view(self._codec.storage_dtype).movedim(0, self._slot_axis)
        self._blocks.index_copy_(self._slot_axis, self._to_device(blocks), encoded.to(self._device))

    def _store(self, slots: Tensor, rows: Tensor) -> None:
        """Writes this step's `rows` to `slots`, which is a part of `self._slots`."""
        encoded = self._codec.encode(rows.index_select(0, self._written_tokens).float())
        slots.index_copy_(0, self._slot_mapping, encoded)

    def _gather(self, slots: Tensor, tile: QueryTile) -> Tensor:
        """Reads a tile's keys from `slots`, in float32."""
        return self._codec.decode(slots.index_select(0, tile.key_slots))

    def _to_device(self, indices: Sequence[int]) -> Tensor:
        return torch.tensor(indices, dtype=torch.int64).to(self._device)

    def _key_slots(self, block_ids: Tensor, positions: Tensor) -> Tensor:
        return block_ids * self._keys_per_block + positions % self._block_size // self._span

    def _plan_tile(
        self,
        tokens: slice,
        position_offset: int,
        block_table: Tensor,
        key_ends: sdk.KeyEnds | None = None,
    ) -> QueryTile:
        """Without `key_ends`, the mask is causal."""
        span = self._span
        start = tokens.start + position_offset
        end = tokens.stop + position_offset
        window = self.spec.sliding_window or end
        query_positions = torch.arange(start, end, device=self._device)
        last_visible = query_positions
        if key_ends is not None:
            end = key_ends.host.item(tokens.stop - 1)
            last_visible = key_ends.device[tokens] - 1
        keys = torch.arange(max(0, start - window + 1), end // span, device=self._device)
        key_positions = (keys + 1) * span - 1
        distance = query_positions[:, None] - key_positions
        is_masked = (key_positions > last_visible[:, None]) | (distance >= window)
        block_ids = block_table.index_select(0, key_positions // self._block_size).long()
        key_slots = self._key_slots(block_ids, key_positions)
        return QueryTile(
            tokens,
            query_positions,
            key_positions,
            key_slots,
            is_masked,
            position_offset,
            block_table,
        )


def is_unselected(selection: Tensor, num_choices: int) -> Tensor:
    """Turns an indexer's `[..., top_k]` selection into a `[..., num_choices]` mask of the rest."""
    mask = selection.new_ones((*selection.shape[:-1], 1 + num_choices), dtype=torch.bool)
    return mask.scatter(-1, selection.long() + 1, False)[..., 1:]  # padding lands in column 0
