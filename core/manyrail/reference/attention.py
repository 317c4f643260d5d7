"""Paged attention in plain torch: gather each sequence's keys, then attend."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.cache_types import CacheType

_MAX_QUERIES = 128  # at a time, which keeps the scores linear in the context's length


class _Span(NamedTuple):
    """Some consecutive queries of one sequence, and the keys that they can see."""

    tokens: slice
    slots: Tensor  # [keys]
    hidden: Tensor  # [queries, keys]: true where a query must not see a key


class Attention(sdk.Attention):
    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)
        self._device = context.device
        self._type = CacheType(spec, context.device)

    def allocate(self, num_blocks: int) -> None:
        spec = self.spec
        block = (spec.block_size, spec.num_kv_heads, spec.stored_size)
        shape = (spec.num_layers, 2, num_blocks, *block)
        self._blocks = torch.empty(shape, dtype=self._type.held_as, device=self._device)
        self._slots = self._blocks.flatten(2, 3)

    def plan(
        self, host: sdk.AttentionBatch[np.ndarray], device: sdk.AttentionBatch[Tensor]
    ) -> None:
        self._written = device.slots[: int(host.query_starts[-1])].long()  # padding comes last
        self._spans = []
        for sequence, (first, end) in enumerate(pairwise(host.query_starts.tolist())):
            offset = int(host.sequence_lengths[sequence]) - end  # from token index to position
            for start in range(first, end, _MAX_QUERIES):
                tokens = slice(start, min(start + _MAX_QUERIES, end))
                self._spans.append(self._span(tokens, offset, device.block_tables[sequence]))

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        for cache, new in zip(self._slots[layer], (key, value), strict=True):
            live = new[: len(self._written)].float()
            cache.index_copy_(0, self._written, self._type.encode(live))

    def attend(self, layer: int, query: Tensor) -> Tensor:
        spec = self.spec
        output = query.new_zeros(len(query), spec.num_heads * spec.head_size)
        for span in self._spans:
            keys, values = self._type.decode(self._slots[layer].index_select(1, span.slots))
            grouped = query[span.tokens].float().unflatten(1, (spec.num_kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
            if spec.soft_cap is not None:
                scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
            weights = scores.masked_fill(span.hidden, -torch.inf).softmax(-1)
            output[span.tokens] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)
        return output

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        held = self._blocks.index_select(2, self._index(blocks)).movedim(2, 0).cpu()
        return held.view(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        held = contents.view(self._type.held_as).movedim(0, 2).to(self._device)
        self._blocks.index_copy_(2, self._index(blocks), held)

    def _index(self, blocks: Sequence[int]) -> Tensor:
        return torch.tensor(blocks, dtype=torch.int64).to(self._device)

    def _span(self, tokens: slice, offset: int, block_table: Tensor) -> _Span:
        size, end = self.spec.block_size, tokens.stop + offset
        window = self.spec.sliding_window or end
        queries = torch.arange(tokens.start + offset, end, device=self._device)
        keys = torch.arange(max(0, tokens.start + offset - window + 1), end, device=self._device)
        distance = queries[:, None] - keys
        slots = block_table.index_select(0, keys // size).long() * size + keys % size
        return _Span(tokens, slots, (distance < 0) | (distance >= window))
