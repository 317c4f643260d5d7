"""Paged attention in plain torch: gather each sequence's keys and values, then attend."""

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.paged_cache import QueryTile, TorchCache, is_unselected
from manyrail.utils.numbers import ceil_div


class Attention(TorchCache, sdk.Attention):
    """Attends in float32, one tile of queries at a time."""

    features = frozenset({"sinks", "sparse", "shared_kv", "bidirectional"})
    spec: sdk.AttentionSpec

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        self.spec = spec
        super().__init__(context, slot_axis=2)
        self._sinks: dict[int, Tensor] = {}  # by layer

    def load_sinks(self, layer: int, sinks: Tensor) -> None:
        self._sinks[layer] = sinks.clone().view(self.spec.num_kv_heads, -1, 1, 1).to(self._device)

    def write(self, layer: int, key: Tensor, value: Tensor) -> None:
        self._store(self._slots[layer, 0], key)
        self._store(self._slots[layer, 1], value)

    def attend(self, layer: int, query: Tensor) -> Tensor:
        output = query.new_zeros(len(query), self.spec.num_heads * self.spec.head_size)
        for tile in self._tiles:
            output[tile.tokens] = self._attend_tile(layer, query, tile, tile.is_masked)
        return output

    def attend_bidirectional(self, layer: int, query: Tensor, key_ends: sdk.KeyEnds) -> Tensor:
        output = query.new_zeros(len(query), self.spec.num_heads * self.spec.head_size)
        for causal in self._tiles:
            tile = self._plan_tile(
                causal.tokens, causal.position_offset, causal.block_table, key_ends
            )
            output[tile.tokens] = self._attend_tile(layer, query, tile, tile.is_masked)
        return output

    def attend_sparse(self, layer: int, query: Tensor, spans: Tensor) -> Tensor:
        span = self.spec.sparse_span
        assert span is not None
        output = query.new_zeros(len(query), self.spec.num_heads * self.spec.head_size)
        for tile in self._tiles:
            num_spans = ceil_div(len(tile.key_positions), span)
            by_span = is_unselected(spans[tile.tokens], num_spans).transpose(0, 1)
            is_masked = tile.is_masked | by_span.index_select(2, tile.key_positions // span)
            output[tile.tokens] = self._attend_tile(layer, query, tile, is_masked[:, None])
        return output

    def _attend_tile(self, layer: int, query: Tensor, tile: QueryTile, is_masked: Tensor) -> Tensor:
        """`is_masked` broadcasts to `[kv_heads, heads per KV head, queries, keys]`."""
        spec = self.spec
        keys = self._gather(self._slots[layer, 0], tile)
        values = self._gather(self._slots[layer, 1], tile)
        grouped_query = query[tile.tokens].float().unflatten(1, (spec.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped_query, keys) * spec.scale
        if spec.soft_cap is not None:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        scores = scores.masked_fill(is_masked, -torch.inf)
        if spec.has_sinks:
            sinks = self._sinks[layer].expand(-1, -1, scores.shape[2], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        probs = scores.softmax(-1)[..., : len(keys)]
        return torch.einsum("hgqk,khd->qhgd", probs, values).flatten(1)
