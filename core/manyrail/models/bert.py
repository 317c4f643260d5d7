"""BERT: learned positions and token types, and a LayerNorm after each residual add."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.attention import AttentionConfig
from manyrail.layers.embedding import Embedding
from manyrail.layers.encoder import Encoder, EncoderSelfAttention, PostNormEncoderLayer
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.norm import Norm, NormConfig
from manyrail.layers.pooling_head import Dense
from manyrail.sdk.model import EncoderInputs

if TYPE_CHECKING:
    from torch import Tensor


class Bert(Encoder):
    model_types: ClassVar[Sequence[str]] = ("bert",)
    architectures: ClassVar[Sequence[str]] = (
        "BertModel",
        "BertForMaskedLM",
        "BertForPreTraining",
        "BertForSequenceClassification",
    )
    renames: ClassVar[Sequence[tuple[str, str]]] = (
        (r"^bert\.", ""),
        (r"\.LayerNorm\.gamma$", ".LayerNorm.weight"),  # TensorFlow's names
        (r"\.LayerNorm\.beta$", ".LayerNorm.bias"),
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
    unused_modules: Sequence[str] = ("embeddings", "pooler", "cls", "classifier")
    has_token_types: ClassVar[bool] = True
    attention_class: ClassVar[type[EncoderSelfAttention]] = EncoderSelfAttention
    layers: list[PostNormEncoderLayer]

    def __init__(self, config: ConfigReader) -> None:
        config.expect("position_embedding_type", "absolute")
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = hidden_size = config.size("hidden_size")
        self.max_position_embeddings = config.size("max_position_embeddings", 512)
        self.default_max_model_len = self.max_position_embeddings

        norm = NormConfig(hidden_size, config.number("layer_norm_eps", 1e-12), kind="layer")
        attention = AttentionConfig.multi_head(hidden_size, config.size("num_attention_heads"))
        activation = config.activation("hidden_act", "gelu")
        mlp = MlpConfig(
            hidden_size, config.size("intermediate_size"), activation, gated=False, bias=True
        )
        self.embed_tokens = Embedding(self.vocab_size, hidden_size)
        self.embed_positions = Embedding(self.max_position_embeddings, hidden_size)
        if self.has_token_types:
            self.num_token_types = config.size("type_vocab_size", 2)
            self.embed_token_types = Embedding(self.num_token_types, hidden_size)
        self.norm = Norm(norm)
        self.layers = [
            PostNormEncoderLayer(self.attention_class(attention), Mlp(mlp), norm)
            for _ in range(config.num_layers)
        ]

    def classifier_layers(self, num_labels: int) -> dict[str, sdk.Module]:
        return {
            "pooler.dense": Dense(self.hidden_size, self.hidden_size, activation="tanh"),
            "classifier": Dense(self.hidden_size, num_labels),
        }

    def encode(self, inputs: EncoderInputs) -> Tensor:
        embeddings = self.embed_tokens(inputs.token_ids)
        if self.has_token_types:
            embeddings = embeddings + self.embed_token_types(inputs.token_types)
        hidden_states = self.norm(embeddings + self.embed_positions(inputs.positions))
        for layer in self.layers:
            hidden_states = layer(hidden_states, inputs.sequences)
        return hidden_states
