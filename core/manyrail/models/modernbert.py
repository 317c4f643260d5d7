"""ModernBERT: pre-norm, GeGLU and RoPE, with local attention in two layers of three."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.checkpoints.config_reader import FULL_ATTENTION, SLIDING_ATTENTION, ConfigReader
from manyrail.checkpoints.rope_config import RopeConfig
from manyrail.layers.attention import AttentionConfig
from manyrail.layers.decoder import layer_types
from manyrail.layers.embedding import Embedding
from manyrail.layers.encoder import Encoder, EncoderSelfAttention, PreNormEncoderLayer
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.norm import AddNorm, Norm, NormConfig
from manyrail.layers.pooling_head import Dense
from manyrail.layers.rope import RotaryEmbedding
from manyrail.sdk.model import EncoderInputs

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder


class AddOnly(AddNorm):
    """The first layer has no norm of its own, as the embeddings have just had theirs."""

    def load(self, builder: LayerBuilder, path: str) -> None:
        pass

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return total, total


class ModernBert(Encoder):
    model_types = ("modernbert",)
    architectures = (
        "ModernBertModel",
        "ModernBertForMaskedLM",
        "ModernBertForSequenceClassification",
    )
    renames = (
        (r"\bembeddings\.tok_embeddings\.", "embed_tokens."),
        (r"\bembeddings\.norm\.", "embed_norm."),
        (r"\.attn_norm\.", ".input_layernorm."),
        (r"\.attn\.Wqkv\.", ".self_attn.qkv_proj."),
        (r"\.attn\.Wo\.", ".self_attn.o_proj."),
        (r"\.mlp_norm\.", ".post_attention_layernorm."),
        (r"\.mlp\.Wi\.", ".mlp.gate_up_proj."),
        (r"\.mlp\.Wo\.", ".mlp.down_proj."),
        (r"\bfinal_norm\.", "norm."),
    )
    unused_modules = ("head", "decoder", "classifier")
    layers: list[PreNormEncoderLayer]

    def __init__(self, config: ConfigReader) -> None:
        config.expect("is_causal", False)
        config.expect("rope_scaling")
        config.expect("classifier_pooling", "cls", "mean")
        config = config.with_defaults(max_position_embeddings=8192, local_rope_theta=10_000)
        self._config = config
        self.classifier_pooling = config.get("classifier_pooling", "cls")
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = hidden_size = config.size("hidden_size")
        self.max_position_embeddings = config.size("max_position_embeddings")
        self.default_max_model_len = self.max_position_embeddings

        eps = config.number("norm_eps", 1e-5)
        norm = NormConfig(hidden_size, eps, kind="layer", bias=config.flag("norm_bias"))
        attention = replace(
            AttentionConfig.multi_head(hidden_size, config.size("num_attention_heads")),
            qkv_bias=config.flag("attention_bias"),
            output_bias=config.flag("attention_bias"),
            stored_fused=True,
        )
        mlp = MlpConfig(
            hidden_size,
            config.size("intermediate_size"),
            config.activation("hidden_activation", "gelu"),
            bias=config.flag("mlp_bias"),
            stored_fused=True,
        )
        period = config.size("global_attn_every_n_layers", 3)
        self._layer_types = layer_types(config, lambda index: index % period != 0)
        max_distances = {SLIDING_ATTENTION: config.size("local_attention", 128) // 2}

        self.embed_tokens = Embedding(self.vocab_size, hidden_size)
        self.embed_norm = Norm(norm)
        self.ropes = {
            kind: RotaryEmbedding(_read_rope(config, attention.head_size, kind))
            for kind in dict.fromkeys(self._layer_types)
        }
        attentions = [
            EncoderSelfAttention(attention, max_distances.get(kind)) for kind in self._layer_types
        ]
        self.layers = [PreNormEncoderLayer(each, Mlp(mlp), norm) for each in attentions]
        self.layers[0].input_layernorm = AddOnly(norm)
        self.norm = AddNorm(norm)

    def classifier_layers(self, num_labels: int) -> dict[str, sdk.Module]:
        bias = self._config.flag("classifier_bias")
        activation = self._config.activation("classifier_activation", "gelu")
        return {
            "head.dense": Dense(self.hidden_size, self.hidden_size, bias, activation),
            "head.norm": Norm(self.norm.config),
            "classifier": Dense(self.hidden_size, num_labels),
        }

    def encode(self, inputs: EncoderInputs) -> Tensor:
        hidden_states = self.embed_norm(self.embed_tokens(inputs.token_ids))
        residual = hidden_states.new_zeros(hidden_states.shape)
        for layer, kind in zip(self.layers, self._layer_types, strict=True):
            rotate = partial(self.ropes[kind], inputs.positions)
            hidden_states, residual = layer(hidden_states, residual, inputs.sequences, rotate)
        return self.norm(hidden_states, residual)[0]


def _read_rope(config: ConfigReader, head_size: int, layer_type: str) -> RopeConfig:
    """Older configs have a key for each base, in place of `rope_parameters`."""
    theta = config.number("global_rope_theta", 160_000)
    if layer_type != FULL_ATTENTION:
        theta = config.number("local_rope_theta", theta)
    return RopeConfig.read(config.with_values(rope_theta=theta), head_size, layer_type)
