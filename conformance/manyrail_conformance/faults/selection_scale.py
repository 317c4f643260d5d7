"""Bugs in the indexers and in sparse attention, which show only in long or large selections."""

import torch
from torch import Tensor

from manyrail.reference.attention import Attention
from manyrail.reference.indexer import BlockIndexer, TokenIndexer
from manyrail.reference.latent_attention import LatentAttention
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


@caught_by("attention/sparse/large/top2048-span4/bfloat16")
class AtMost1024Spans(Attention):
    """Only a selection's first 1,024 spans are read."""

    def attend_sparse(self, layer: int, query: Tensor, spans: Tensor) -> Tensor:
        return super().attend_sparse(layer, query, spans[..., :1024])


@caught_by("attention/sparse_latent/large/context/1M/bfloat16")
class SelectionsOf16Bits(LatentAttention):
    """Selected positions have 16 bits."""

    features = frozenset({"sparse"})

    def attend_sparse(
        self, layer: int, query: Tensor, rope_query: Tensor, positions: Tensor
    ) -> Tensor:
        return super().attend_sparse(layer, query, rope_query, positions.fmod(2**16))


@caught_by("attention/sparse_latent/large/clusters/top2048/float32-bfloat16")
class FewSelectedKeysPerSplit(LatentAttention):
    """A selection is sorted into splits of 4,096 keys, each of which has room for 1,536."""

    features = frozenset({"sparse"})

    def attend_sparse(
        self, layer: int, query: Tensor, rope_query: Tensor, positions: Tensor
    ) -> Tensor:
        splits = positions // 4096
        kept = positions.clone()
        kept[:, 1536:].masked_fill_(splits[:, 1536:] == splits[:, :-1536], -1)
        return super().attend_sparse(layer, query, rope_query, kept)


@caught_by("attention/token_indexer/large/context/chunks/bfloat16")
class ScoresTheFirst65536(TokenIndexer):
    """Only a sequence's first 65,536 tokens are scored."""

    def _choose(self, scores: Tensor, last_choice: Tensor) -> Tensor:
        return super()._choose(scores[..., : 2**16], last_choice)


@caught_by("attention/token_indexer/large/context/chunks/bfloat16")
class LaterPartWinsTies(TokenIndexer):
    """When the best of each 8,192 tokens are merged, a tie goes to the later part."""

    def _choose(self, scores: Tensor, last_choice: Tensor) -> Tensor:
        parts = torch.arange(scores.shape[-1]) // 8192
        return super()._choose(scores.double() + 1e-12 * parts, last_choice)


@caught_by("attention/token_indexer/large/clusters/top2048/float32-bfloat16")
class FewCandidatesPerPart(TokenIndexer):
    """A long row is ranked in parts of 8,192 keys, each of which nominates only its best 1,024."""

    def _choose(self, scores: Tensor, last_choice: Tensor) -> Tensor:
        if scores.shape[-1] <= 8192 or self.spec.top_k <= 1024:
            return super()._choose(scores, last_choice)
        is_future = torch.arange(scores.shape[-1], device=scores.device) > last_choice
        scores = scores.masked_fill(is_future, -torch.inf)
        for part in scores.split(8192, dim=-1):
            cutoff = part.topk(min(1024, part.shape[-1])).values[:, -1:]
            part.masked_fill_(part < cutoff, torch.finfo(part.dtype).min)
        return super()._choose(scores, last_choice)


@caught_by("attention/block_indexer/large/clusters/top16/float32-bfloat16")
class FewSpansPerPart(BlockIndexer):
    """Each 64 spans of a long row nominate only their best 12."""

    def _choose(self, scores: Tensor, last_choice: Tensor) -> Tensor:
        scores = scores.clone()
        for part in scores.split(64, dim=-1) if scores.shape[-1] > 64 else ():
            cutoff = part.topk(min(12, part.shape[-1])).values[..., -1:]
            part.masked_fill_(part < cutoff, torch.finfo(part.dtype).min)
        return super()._choose(scores, last_choice)


@caught_by("attention/block_indexer/large/context/chunks/bfloat16")
class SpansOf8Bits(BlockIndexer):
    """Only a sequence's last 256 spans are scored."""

    def _choose(self, scores: Tensor, last_choice: Tensor) -> Tensor:
        is_old = torch.arange(scores.shape[-1]) <= last_choice - 256
        return super()._choose(scores.masked_fill(is_old, -1e30), last_choice)
