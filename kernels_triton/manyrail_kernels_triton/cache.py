"""The half of attention that every GPU shares: the paged cache, and writing to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.cache_kernels import write_cache
from manyrail_kernels_triton.launch import ceil_div, launcher_of, next_power_of_2

_MAX_HEAD_SIZE = 256


class PagedAttention(sdk.Attention):
    """Each layer's keys, and its values, are `[block, KV head, token, feature]`.

    One head of one block is then a dense page. An int8 cache has its scales in a second tensor,
    which keeps the pages aligned. Subclasses supply `attend`.
    """

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)
        if spec.head_size > _MAX_HEAD_SIZE:
            raise sdk.Unsupported(f"heads of {spec.head_size}; the largest is {_MAX_HEAD_SIZE}")
        self.launch, self._device = launcher_of(context), context.device
        features = max(64, next_power_of_2(spec.head_size))
        value_bytes = max(context.dtype.itemsize, spec.cache_dtype.itemsize)
        table = self.launch.table
        decoding = table.decoding_attention if spec.cache_dtype.itemsize == 1 else {}
        self.tile = {**table.attention, **decoding}[value_bytes, features]
        self._held_as = torch.uint8 if spec.cache_dtype == torch.float8_e4m3fn else spec.cache_dtype
        self._layout = {
            "KV_HEADS": spec.num_kv_heads,
            "HEAD_SIZE": spec.head_size,
            "BLOCK_SIZE": spec.block_size,
        }
        self.constants: dict[str, Any] = self._layout | {
            "GROUP": spec.num_heads // spec.num_kv_heads,
            "FEATURES": features,
            "WINDOW": spec.sliding_window,
            "SOFT_CAP": spec.soft_cap,
        }

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        heads = (spec.num_layers, 2, num_blocks, spec.num_kv_heads, spec.block_size)
        self._widths = [spec.head_size, 4] if spec.cache_dtype == torch.int8 else [spec.head_size]
        self._parts = [
            torch.empty(*heads, width, dtype=self._held_as, device=self._device)
            for width in self._widths
        ]
        codes, *rest = self._parts
        scales = rest[0].view(torch.float32) if rest else [(None, None)] * spec.num_layers
        # For each layer: its keys, its values, and the scales of both.
        self.layers = [(*pair, *its) for pair, its in zip(codes, scales, strict=True)]

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        self.batch = device

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        tile = self.launch.table.whole_rows(self.spec.head_size)
        num_rows = len(key) * self.spec.num_kv_heads
        self.launch(
            write_cache,
            (ceil_div(num_rows, tile.rows),),
            tile,
            *(key, key.stride(0), value, value.stride(0), *self.layers[layer]),
            *(self.batch.slots, num_rows),
            **self._layout,
        )

    def grid(self, query: Tensor) -> tuple[int, int]:
        """Tiles by KV heads, as `locate_tile` reads them."""
        rows = len(query) * self.constants["GROUP"]
        return rows // self.tile.rows + len(self.batch.sequence_lengths), self.spec.num_kv_heads

    def arguments(self, layer: int, query: Tensor) -> tuple[object, ...]:
        """The first arguments of an attention kernel."""
        starts, lengths, tables, _ = self.batch
        sequences = (starts, lengths, len(lengths), tables, tables.shape[1])
        return query, query.stride(0), *self.layers[layer], *sequences, self.spec.scale

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        index = self._index(blocks)
        chosen = torch.cat([part.index_select(2, index) for part in self._parts], dim=-1)
        return chosen.permute(2, 0, 1, 4, 3, 5).contiguous().cpu().view(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        pages = contents.view(self._held_as).to(self._device).permute(1, 2, 0, 4, 3, 5)
        for part, new in zip(self._parts, pages.split(self._widths, dim=-1), strict=True):
            part.index_copy_(2, self._index(blocks), new)

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for part in self._parts:
            part.index_copy_(2, self._index(targets), part.index_select(2, self._index(sources)))

    def _index(self, blocks: Sequence[int]) -> Tensor:
        return torch.tensor(blocks, dtype=torch.int64, device=self._device)
