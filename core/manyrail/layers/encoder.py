"""The layers of a bidirectional transformer, for text encoders and vision towers alike."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from manyrail import sdk
from manyrail.checkpoints.pooling_config import PoolingMode
from manyrail.layers.attention import AttentionConfig
from manyrail.layers.linear import ColumnParallelLinear, RowParallelLinear
from manyrail.layers.norm import AddNorm, NormConfig
from manyrail.layers.sharding import Heads, Shard
from manyrail.sdk.model import EncoderModel

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.decoder import FeedForward
    from manyrail.layers.runtime.builder import LayerBuilder

    Rotate = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # RoPE, at the batch's positions


def encoder_attention_spec(
    config: AttentionConfig, shard: Shard, max_distance: int | None = None
) -> sdk.EncoderAttentionSpec:
    return sdk.EncoderAttentionSpec(
        num_heads=len(config.query_heads.local_heads(shard)),
        num_kv_heads=len(config.key_heads.local_heads(shard)),
        head_size=config.head_size,
        scale=config.scale,
        max_distance=max_distance,
    )


class EncoderSelfAttention(sdk.Module):
    """Attention within each packed sequence. See `sdk.EncoderAttentionSpec` for `max_distance`."""

    def __init__(self, config: AttentionConfig, max_distance: int | None = None) -> None:
        self.config = config
        self.max_distance = max_distance
        self.qkv_proj = ColumnParallelLinear(
            config.hidden_size, config.projections, config.qkv_bias, config.stored_fused
        )
        heads = Heads(config.num_heads, config.head_size)
        self.o_proj = RowParallelLinear(heads, config.hidden_size, config.output_bias)

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        spec = encoder_attention_spec(self.config, builder.shard, self.max_distance)
        self._kernel = builder.build_op(sdk.EncoderAttention, spec, self.relative_bias(builder))

    def relative_bias(self, builder: LayerBuilder) -> Tensor | None:
        """That of this rank's heads, in a family that has one."""
        return None

    def __call__(
        self, hidden_states: Tensor, sequences: sdk.PackedSequences, rotate: Rotate | None = None
    ) -> Tensor:
        query, key, value = self.qkv_proj.parts(hidden_states)
        if rotate is not None:
            query, key = rotate(query, key)
        return self.o_proj(self._kernel(query, key, value, sequences))


class PreNormEncoderLayer(sdk.Module):
    """Like a `DecoderLayer`, it takes and returns the hidden states and the residual apart."""

    def __init__(self, self_attn: EncoderSelfAttention, mlp: FeedForward, norm: NormConfig) -> None:
        self.input_layernorm = AddNorm(norm)
        self.self_attn = self_attn
        self.post_attention_layernorm = AddNorm(norm)
        self.mlp = mlp

    def __call__(
        self,
        hidden_states: Tensor,
        residual: Tensor,
        sequences: sdk.PackedSequences,
        rotate: Rotate | None = None,
    ) -> tuple[Tensor, Tensor]:
        hidden_states, residual = self.input_layernorm(hidden_states, residual)
        hidden_states = self.self_attn(hidden_states, sequences, rotate)
        hidden_states, residual = self.post_attention_layernorm(hidden_states, residual)
        return self.mlp(hidden_states), residual


class PostNormEncoderLayer(sdk.Module):
    """The original transformer's layer, which normalizes the residual stream itself."""

    def __init__(self, self_attn: EncoderSelfAttention, mlp: FeedForward, norm: NormConfig) -> None:
        self.self_attn = self_attn
        self.post_attention_layernorm = AddNorm(norm)
        self.mlp = mlp
        self.post_feedforward_layernorm = AddNorm(norm)

    def __call__(self, hidden_states: Tensor, sequences: sdk.PackedSequences) -> Tensor:
        attended = self.self_attn(hidden_states, sequences)
        hidden_states, _ = self.post_attention_layernorm(attended, hidden_states)
        return self.post_feedforward_layernorm(self.mlp(hidden_states), hidden_states)[0]


class Encoder(EncoderModel):
    """A family of text encoders, and the head that its sequence classifiers have."""

    classifier_pooling: PoolingMode = "cls"
    unused_modules: Sequence[str] = ()
    """Paths that the checkpoint may have parameters under: buffers, and every kind of head."""

    @abstractmethod
    def classifier_layers(self, num_labels: int) -> dict[str, sdk.Module]:
        """What turns the pooled vector into logits, in order, by path."""

    def load(self, builder: LayerBuilder, path: str) -> None:
        for child_path, child in self.children():
            child.load(builder, child_path)
            if child in self.layers:
                builder.on_layer_loaded()
        for unused in self.unused_modules:
            builder.weights.skip(unused)


def run_pre_norm_layers(
    layers: Sequence[Any],
    hidden_states: Tensor,
    sequences: sdk.PackedSequences,
    rotate: Rotate | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the last layer's hidden states and residual, for a final norm to add."""
    residual = hidden_states.new_zeros(hidden_states.shape)
    for layer in layers:
        hidden_states, residual = layer(hidden_states, residual, sequences, rotate)
    return hidden_states, residual
