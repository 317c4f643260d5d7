"""Llama 2 and 3: RMSNorm, grouped-query attention with RoPE, and SwiGLU."""

from dataclasses import replace

from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.attention import AttentionConfig, SelfAttention
from manyrail.layers.decoder import Decoder, DecoderLayer
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.norm import NormConfig


class Llama(Decoder):
    model_types = ("llama",)
    multimodal_types = ("idefics3", "smolvlm")
    architectures = (
        "LlamaForCausalLM",
        "Idefics3ForConditionalGeneration",
        "SmolVLMForConditionalGeneration",
    )

    def __init__(self, config: ConfigReader) -> None:
        config = config.with_defaults(max_position_embeddings=2048)
        norm = NormConfig.read(config)
        attention = AttentionConfig.read(config)
        mlp = replace(MlpConfig.read(config), bias=config.flag("mlp_bias"))
        layers = [
            DecoderLayer(SelfAttention(attention), Mlp(mlp), norm) for _ in range(config.num_layers)
        ]
        super().__init__(config, layers, norm)
