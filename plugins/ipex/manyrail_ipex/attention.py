"""The attention contract, on IPEX's `reshape_and_cache` and `flash_attn_varlen_func`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk

_ipex = torch.ops.torch_ipex
_UNQUANTIZED = ("auto", 1.0, 1.0)  # the cache's kind, and the scales of its keys and values
_OFF = -1


class Attention(sdk.Attention):
    """IPEX wants queries and cache in one dtype, so a narrower cache is rounded but held wide."""

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)
        if spec.sliding_window == 1:
            raise sdk.Unsupported("IPEX gives wrong results for a window of one token")
        if spec.cache_dtype.itemsize == 1:
            raise sdk.Unsupported("IPEX would hold an 8-bit cache as wide as the queries")
        self._dtype = context.dtype
        # The keys that are visible before a query, and after it.
        self._window = (spec.sliding_window - 1, 0) if spec.sliding_window else (_OFF, _OFF)

    @property
    def bytes_per_block(self) -> int:
        return super().bytes_per_block // self.spec.cache_dtype.itemsize * self._dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        shape = (spec.num_layers, 2, num_blocks, spec.num_kv_heads, spec.block_size, spec.head_size)
        self._cache = torch.empty(shape, dtype=self._dtype)

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        # IPEX knows no padding, of tokens or of sequences.
        counts = np.diff(host.query_starts)
        live = counts > 0
        counts, lengths = counts[live], host.sequence_lengths[live]
        self._slots = device.slots[: counts.sum()]
        tables = host.block_tables[live]
        if window := self.spec.sliding_window:
            # Entries before the window may name any block, so IPEX is told of none of them.
            num_freed = (lengths - counts + 1 - window).clip(min=0) // self.spec.block_size
            columns = (np.arange(tables.shape[1]) + num_freed[:, None]) % tables.shape[1]
            tables = np.take_along_axis(tables, columns, axis=1)
            lengths = lengths - num_freed * self.spec.block_size
        self._tables = torch.from_numpy(tables)
        self._extents = (_starts(counts), _starts(lengths), int(counts.max()), int(lengths.max()))

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        limit = torch.finfo(self.spec.cache_dtype).max
        new = torch.stack([key, value])[:, : len(self._slots)].clamp_(-limit, limit)
        new = new.to(self.spec.cache_dtype).to(self._dtype)
        _ipex.reshape_and_cache(*new, *self._cache[layer], self._slots, *_UNQUANTIZED)

    def attend(self, layer: int, query: Tensor) -> Tensor:
        output, live = query.new_zeros(query.shape), slice(len(self._slots))
        causal, alibi_slopes = True, None
        _ipex.flash_attn_varlen_func(
            output[live],
            query[live].contiguous(),
            *self._cache[layer],
            *self._extents,
            self.spec.scale,
            causal,
            self._tables,
            alibi_slopes,
            *self._window,
            *_UNQUANTIZED,
            self.spec.soft_cap or _OFF,
        )
        return output.flatten(1)

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self._by_block()[list(blocks)].to(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        self._by_block()[list(blocks)] = contents.to(self._dtype)

    def _by_block(self) -> Tensor:
        return self._cache.permute(2, 0, 1, 4, 3, 5)


def _starts(lengths: np.ndarray) -> Tensor:
    return torch.tensor([0, *lengths.cumsum().tolist()], dtype=torch.int32)
