"""BERT: learned positions and token types, and a LayerNorm after each residual add."""

from __future__ import annotations

from typing import TYPE_CHECKING

from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.attention import AttentionConfig
from manyrail.layers.embedding import Embedding
from manyrail.layers.encoder import EncoderSelfAttention, PostNormEncoderLayer
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.norm import Norm, NormConfig
from manyrail.sdk.model import EncoderInputs, EncoderModel

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder


class Bert(EncoderModel):
    model_types = ("bert",)
    architectures = ("BertModel",)
    renames = (
        (r"^bert\.", ""),
        (r"^embeddings\.word_embeddings\.", "embed_tokens."),
        (r"^embeddings\.position_embeddings\.", "embed_positions."),
        (r"^embeddings\.token_type_embeddings\.", "embed_token_types."),
        (r"^embeddings\.LayerNorm\.", "norm."),
        (r"^encoder\.layer\.", "layers."),
        (r"\.attention\.self\.(q|k|v)(?:uery|ey|alue)\.", r".self_attn.\1_proj."),
        (r"\.attention\.output\.dense\.", ".self_attn.o_proj."),
        (r"\.attention\.output\.LayerNorm\.", ".post_attention_layernorm."),
        (r"\.intermediate\.dense\.", ".mlp.up_proj."),
        (r"\.output\.dense\.", ".mlp.down_proj."),
        (r"\.output\.LayerNorm\.", ".post_feedforward_layernorm."),
    )
    layers: list[PostNormEncoderLayer]

    def __init__(self, config: ConfigReader) -> None:
        config.expect("position_embedding_type", "absolute")
        config.expect("is_decoder", False)
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = hidden_size = config.size("hidden_size")
        self.max_position_embeddings = config.size("max_position_embeddings", 512)
        self.default_max_model_len = self.max_position_embeddings
        self.num_token_types = config.size("type_vocab_size", 2)

        norm = NormConfig(hidden_size, config.number("layer_norm_eps", 1e-12), kind="layer")
        attention = AttentionConfig.multi_head(hidden_size, config.size("num_attention_heads"))
        activation = config.activation("hidden_act", "gelu")
        mlp = MlpConfig(
            hidden_size, config.size("intermediate_size"), activation, gated=False, bias=True
        )
        self.embed_tokens = Embedding(self.vocab_size, hidden_size)
        self.embed_positions = Embedding(self.max_position_embeddings, hidden_size)
        self.embed_token_types = Embedding(self.num_token_types, hidden_size)
        self.norm = Norm(norm)
        self.layers = [
            PostNormEncoderLayer(EncoderSelfAttention(attention), Mlp(mlp), norm)
            for _ in range(config.num_layers)
        ]

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        for unused in ("embeddings", "pooler", "cls"):  # buffers, and the heads of pretraining
            builder.weights.skip(unused)

    def encode(self, inputs: EncoderInputs) -> Tensor:
        embeddings = self.embed_tokens(inputs.token_ids) + self.embed_token_types(
            inputs.token_types
        )
        hidden_states = self.norm(embeddings + self.embed_positions(inputs.positions))
        for layer in self.layers:
            hidden_states = layer(hidden_states, inputs.sequences)
        return hidden_states
