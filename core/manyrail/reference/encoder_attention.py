"""An encoder's attention in plain torch."""

from itertools import pairwise

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.reference.paged_cache import MAX_QUERIES_PER_TILE


class EncoderAttention(sdk.EncoderAttention):
    """Attends in float32, one tile of one sequence's queries at a time."""

    def __init__(
        self,
        context: sdk.OpContext,
        spec: sdk.EncoderAttentionSpec,
        relative_bias: Tensor | None = None,
    ) -> None:
        self._spec = spec
        self._device = context.device
        self._bias = None if relative_bias is None else relative_bias.clone().to(context.device)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: sdk.PackedSequences
    ) -> Tensor:
        output = query.new_zeros(len(query), self._spec.num_heads * self._spec.head_size)
        for start, end in pairwise(sequences.host.tolist()):
            reach = end if self._spec.max_distance is None else self._spec.max_distance
            for first in range(start, end, MAX_QUERIES_PER_TILE):
                queries = slice(first, min(first + MAX_QUERIES_PER_TILE, end))
                keys = slice(max(start, first - reach), min(end, queries.stop + reach))
                scores = self._scores(query[queries], key[keys], keys.start - first)
                heads = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value[keys].float())
                output[queries] = heads.flatten(1)
        return output

    def _scores(self, query: Tensor, key: Tensor, first_distance: int) -> Tensor:
        """`first_distance` is from the first query to the first key."""
        spec = self._spec
        grouped_query = query.float().unflatten(1, (spec.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped_query, key.float()) * spec.scale
        key_positions = torch.arange(len(key), device=self._device) + first_distance
        distance = key_positions - torch.arange(len(query), device=self._device)[:, None]
        if self._bias is not None:
            reach = self._bias.shape[1] // 2
            entries = distance.clamp(-reach, reach).flatten() + reach
            scores = scores + self._bias.index_select(1, entries).view(scores.shape)
        if spec.max_distance is not None:
            scores = scores.masked_fill(distance.abs() > spec.max_distance, -torch.inf)
        return scores
