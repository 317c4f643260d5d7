"""The token embedding and the LM head, sharded along the vocabulary over the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from manyrail.checkpoints.projection import Projection
from manyrail.layers.runtime.op_factory import Layer
from manyrail.layers.sharding import Vocabulary, slice_length
from manyrail.utils.numbers import ceil_div

if TYPE_CHECKING:
    from manyrail.layers.runtime.builder import LayerBuilder

_EMBEDDING = "embed_tokens"
_LM_HEAD = "lm_head"


class VocabParallelEmbedding:
    """Looks up the tokens in this rank's shard of the vocabulary, then all-reduces."""

    def __init__(self, builder: LayerBuilder, vocab_size: int, local_embedding: Layer) -> None:
        vocab_slice = Vocabulary(vocab_size).local(builder.shard)
        self._vocab_start = vocab_slice.start
        self._local_vocab_size = slice_length(vocab_slice)
        self._local_embedding = local_embedding
        self._tp_group = builder.tp_group

    def __call__(self, input_ids: Tensor) -> Tensor:
        local_ids = input_ids - self._vocab_start
        clamped_ids = local_ids.clamp(0, self._local_vocab_size - 1)
        embeddings = self._local_embedding(clamped_ids)
        on_other_rank = (clamped_ids != local_ids)[:, None]
        return self._tp_group.all_reduce(embeddings.masked_fill(on_other_rank, 0))


class ParallelLMHead:
    """Computes the logits of this rank's shard of the vocabulary, then all-gathers."""

    def __init__(self, builder: LayerBuilder, vocab_size: int, local_lm_head: Layer) -> None:
        padded_size = ceil_div(vocab_size, builder.shard.tp_size)
        self._num_padding = padded_size - slice_length(Vocabulary(vocab_size).local(builder.shard))
        self._last_shard_size = vocab_size % padded_size or padded_size
        self._local_lm_head = local_lm_head
        self._tp_group = builder.tp_group

    def __call__(self, hidden_states: Tensor) -> Tensor:
        logits = self._local_lm_head(hidden_states)
        if self._num_padding:
            logits = functional.pad(logits, (0, self._num_padding))
        *full_shards, last_shard = self._tp_group.all_gather(logits)
        return torch.cat([*full_shards, last_shard[:, : self._last_shard_size]], dim=1)


def load_embedding_and_lm_head(
    builder: LayerBuilder, vocab_size: int, hidden_size: int, tied: bool
) -> tuple[Layer | None, Layer | None]:
    embedding, lm_head = _load_local_shards(builder, vocab_size, hidden_size, tied)
    if embedding is None:
        builder.weights.skip(_EMBEDDING)
    elif builder.shard.tp_size > 1:
        embedding = VocabParallelEmbedding(builder, vocab_size, embedding)
    if lm_head is None:
        builder.weights.skip(_LM_HEAD)
    elif builder.shard.tp_size > 1:
        lm_head = ParallelLMHead(builder, vocab_size, lm_head)
    return embedding, lm_head


def _load_local_shards(
    builder: LayerBuilder, vocab_size: int, hidden_size: int, tied: bool
) -> tuple[Layer | None, Layer | None]:
    shard = builder.shard

    def load(path: str) -> Projection:
        rows = Vocabulary(vocab_size).local(shard)
        return builder.load_linear(path, vocab_size, hidden_size, rows=rows)

    embedding_path = _EMBEDDING
    lm_head_path = _LM_HEAD
    if tied:
        # Tied weights may be saved under either name, or under both.
        if not builder.weights.has(f"{_LM_HEAD}.weight"):
            lm_head_path = _EMBEDDING
        elif not builder.weights.has(f"{_EMBEDDING}.weight"):
            embedding_path = _LM_HEAD

    # A head saved with other values was trained separately, whatever the config says.
    may_share = tied and shard.num_stages == 1 and builder.with_lm_head
    saved_once = embedding_path == lm_head_path
    if may_share and (saved_once or load(embedding_path).equals(load(lm_head_path))):
        table = builder.ops.tied_embedding(load(embedding_path))
        return table.embed, table.project

    embedding = builder.ops.embedding(load(embedding_path)) if shard.is_first_stage else None
    has_lm_head = shard.is_last_stage and builder.with_lm_head
    lm_head = builder.ops.linear([load(lm_head_path)]) if has_lm_head else None
    return embedding, lm_head
