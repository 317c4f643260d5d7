"""Gemma 3: Gemma 2 with QK norm for the soft cap, and five local layers to each global one."""

from dataclasses import replace

from manyrail.checkpoints.config_reader import FULL_ATTENTION, SLIDING_ATTENTION, ConfigReader
from manyrail.checkpoints.rope_config import rope_parameters
from manyrail.layers.attention import AttentionConfig, SelfAttention
from manyrail.layers.decoder import SandwichDecoderLayer, layer_types
from manyrail.layers.mlp import Mlp
from manyrail.layers.norm import NormConfig
from manyrail.models.gemma2 import GEMMA_DEFAULTS, Gemma, read_geglu


class Gemma3(Gemma):
    model_types = ("gemma3_text",)
    multimodal_types = ("gemma3",)
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")

    def __init__(self, config: ConfigReader) -> None:
        config.expect("use_bidirectional_attention", False)
        config.expect("attn_logit_softcapping")  # transformers would ignore it
        config = config.with_defaults(
            **GEMMA_DEFAULTS, vocab_size=262_208, max_position_embeddings=131_072, rope_theta=1e6
        )
        norm = replace(NormConfig.read(config), weight="zero_centered")
        scale = config.number("query_pre_attn_scalar") ** -0.5
        window = config.size("sliding_window")
        period = config.size("sliding_window_pattern", 6)
        mlp = read_geglu(config)
        layers = []
        for layer_type in layer_types(config, lambda index: (index + 1) % period > 0):
            attention = AttentionConfig.read(_with_rope_of(config, layer_type)).with_qk_norm(norm)
            attention = replace(attention, scale=scale, bidirectional_images=True)
            if layer_type == SLIDING_ATTENTION:
                attention = attention.with_window(window)
            layers.append(SandwichDecoderLayer(SelfAttention(attention), Mlp(mlp), norm, norm))
        super().__init__(config, layers, norm)


def _with_rope_of(config: ConfigReader, layer_type: str) -> ConfigReader:
    """Published configs give the global layers' RoPE as the model's, and the local base apart."""
    rope = rope_parameters(config, layer_type).values
    if layer_type == FULL_ATTENTION:
        rope = rope | config.section("rope_scaling").values
    else:
        rope = {"rope_theta": config.number("rope_local_base_freq", 10_000.0)} | rope
    return config.with_values(rope_scaling=rope, rope_parameters=None)
