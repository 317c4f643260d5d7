"""The one pre-norm transformer decoder, of which every family is a variation."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.weights import EMBEDDING, HEAD
from manyrail.models.attention import SelfAttention
from manyrail.models.layers import Layer
from manyrail.models.mlp import SparseMlp, dense_mlp
from manyrail.models.parts import Parts
from manyrail.models.rope import rope_table
from manyrail.models.soft_cap import soft_cap


class Block:
    """Each sublayer's output joins the residual stream inside the norm that follows it."""

    def __init__(self, parts: Parts, index: int, attention: SelfAttention) -> None:
        prefix, experts = f"layers.{index}", parts.model.experts
        # With sandwich norms, "post attention" names the one on attention's output instead.
        before_mlp = "pre_feedforward" if parts.model.sandwich_norms else "post_attention"
        self.attention_norm = _add_norm(parts, f"{prefix}.input_layernorm")
        self.attention = attention
        self.finish_attention = _finish(parts, f"{prefix}.post_attention_layernorm")
        self.mlp_norm = _add_norm(parts, f"{prefix}.{before_mlp}_layernorm")
        self.mlp: Layer
        if experts is not None and index in experts.layers:
            self.mlp = SparseMlp(parts, f"{prefix}.{experts.module}", experts)
        else:
            self.mlp = dense_mlp(parts, f"{prefix}.mlp")
        self.finish_mlp = _finish(parts, f"{prefix}.post_feedforward_layernorm")

    def __call__(self, x: Tensor, residual: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        x = self.finish_attention(self.attention(x, positions))
        x, residual = self.mlp_norm(x, residual)
        return self.finish_mlp(self.mlp(x)), residual


class Decoder:
    """`caches` holds one `Attention` for each of the model's cache groups, by its window."""

    def __init__(
        self,
        parts: Parts,
        caches: Mapping[int | None, sdk.Attention],
        max_length: int,
        on_layer_built: Callable[[], object] = lambda: None,
    ) -> None:
        model = parts.model
        # The largest tensors come first, while there is room to hold one twice.
        self.embed, self.head = _embedding_and_head(parts)
        self.embedding_scale, self.logit_cap = model.embedding_scale, model.logit_cap
        self.embed_positions = None
        if model.rope_theta is None:
            table = parts.weights.take(
                "embed_positions.weight", model.max_positions, model.hidden_size
            )
            self.embed_positions = parts.build(sdk.Embedding, table)
        ropes = _rope_tables(parts, max_length)
        self.blocks = []
        for index, window in enumerate(model.windows):
            prefix, cache_layer = f"layers.{index}.self_attn", model.windows[:index].count(window)
            attention = SelfAttention(parts, prefix, caches[window], cache_layer, ropes.get(window))
            self.blocks.append(Block(parts, index, attention))
            on_layer_built()
        self.final_norm = _add_norm(parts, "norm")
        self._ends_in_window = model.windows[-1] is not None
        parts.weights.check_all_taken()

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """`[tokens]` to hidden states, `[tokens, hidden_size]`, for `logits` to project."""
        x = self.embed(token_ids)
        if self.embedding_scale is not None:
            x = x * self.embedding_scale
        residual = self.embed_positions(positions) if self.embed_positions else torch.zeros_like(x)
        for block in self.blocks:
            x, residual = block(x, residual, positions)
        return self.final_norm(x, residual)[0]

    def last_of_chunks(self, hidden: Tensor, last_tokens: Tensor) -> Tensor:
        """The hidden state of each chunk's last token: NaN, unless all in the chunk are finite."""
        last = hidden.index_select(0, last_tokens)
        if not self._ends_in_window:  # the last layer has shown it every token before it
            return last
        spoilt = hidden.isfinite().all(1).logical_not().cumsum(0, dtype=torch.int32)
        so_far = spoilt.index_select(0, last_tokens)
        in_chunk = so_far.diff(prepend=so_far.new_zeros(1))
        return last.masked_fill(in_chunk[:, None] > 0, torch.nan)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(hidden)
        return logits if self.logit_cap is None else soft_cap(logits, self.logit_cap)


def _add_norm(parts: Parts, name: str) -> sdk.AddNorm:
    return parts.build(sdk.AddNorm, parts.norm(name, parts.model.hidden_size))


def _finish(parts: Parts, sandwich_norm: str) -> Layer:
    """From one rank's share of a sublayer's output to what joins the residual stream."""
    sum_over_ranks = parts.shard.sum_over_ranks
    if not parts.model.sandwich_norms:
        return sum_over_ranks
    norm = parts.build(sdk.Norm, parts.norm(sandwich_norm, parts.model.hidden_size))
    return lambda x: norm(sum_over_ranks(x))


def _rope_tables(parts: Parts, length: int) -> dict[int | None, Tensor]:
    """By window. Layers that rotate alike share one."""
    model = parts.model
    rotations = {window: r for window in model.cache_groups if (r := model.rotation(window))}
    tables = {
        r: rope_table(length, model.head_size, r, model.unrotated_size).to(parts.device)
        for r in set(rotations.values())
    }
    return {window: tables[rotation] for window, rotation in rotations.items()}


def _embedding_and_head(parts: Parts) -> tuple[Layer, Layer]:
    model, layers = parts.model, parts.layers

    def table(name: str) -> Projection:
        return parts.projection(name.removesuffix(".weight"), model.vocab_size, model.hidden_size)

    saved = [name for name in (EMBEDDING, HEAD) if parts.weights.has(name)] or [EMBEDDING]
    # A tied head may be saved under either name, or both. One that was saved with other values
    # has been trained apart, whatever the config says.
    if model.tied_head and (len(saved) == 1 or table(EMBEDDING).equals(table(HEAD))):
        tied = layers.tied_embedding(table(saved[0]))
        return tied.embed, tied.project
    return layers.embedding(table(EMBEDDING)), layers.linear([table(HEAD)])
