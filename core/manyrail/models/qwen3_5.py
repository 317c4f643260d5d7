"""Qwen3.5 and later: Gated DeltaNet in three layers of four, and gated attention in the fourth."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from manyrail import sdk
from manyrail.checkpoints.config_reader import FULL_ATTENTION, LINEAR_ATTENTION, ConfigReader
from manyrail.checkpoints.rope_config import with_mrope
from manyrail.layers.attention import AttentionConfig, GatedAttention
from manyrail.layers.decoder import Decoder, DecoderLayer
from manyrail.layers.gated_delta_net import GatedDeltaNet, GatedDeltaNetConfig
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.moe import GatedSharedMoE, MoeConfig
from manyrail.layers.mtp import MtpDecoder, MtpPaths
from manyrail.layers.norm import NormConfig
from manyrail.models.translation import TEXT_MODEL_NAMES

_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
}
_MOE_DEFAULTS = {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_MROPE_SECTION = [11, 11, 10]
_MTP_PATHS = MtpPaths("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


def hybrid_layer_types(config: ConfigReader, *aliases: str) -> list[str]:
    """Each layer's kind of attention: by `layer_types`, or else by `full_attention_interval`.

    `aliases` are a family's other names for the layers that are not linear.
    """
    interval = config.size("full_attention_interval", 4)
    numbers = range(1, config.num_layers + 1)
    default = [LINEAR_ATTENTION if number % interval else FULL_ATTENTION for number in numbers]
    return config.per_layer("layer_types", (LINEAR_ATTENTION, FULL_ATTENTION, *aliases), default)


def read_moe(config: ConfigReader) -> GatedSharedMoE:
    moe = MoeConfig.read(config, MlpConfig.read(config, "moe_intermediate_size"))
    moe = replace(moe, renormalize=config.flag("norm_topk_prob", True))
    return GatedSharedMoE(moe, MlpConfig.read(config, "shared_expert_intermediate_size"))


class Qwen35(Decoder):
    model_types = ("qwen3_5_text",)
    multimodal_types: ClassVar[Sequence[str]] = ("qwen3_5",)
    architectures: ClassVar[Sequence[str]] = (
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5ForCausalLM",
    )
    renames = TEXT_MODEL_NAMES
    delta_net: ClassVar[type[GatedDeltaNet]] = GatedDeltaNet

    def __init__(self, config: ConfigReader) -> None:
        config = config.with_defaults(**_DEFAULTS)
        config.expect("attn_output_gate", True)
        if self.multimodal_types:
            config = with_mrope(config, _MROPE_SECTION)
        norm = replace(NormConfig.read(config), weight="zero_centered")
        attention = AttentionConfig.read(config, partial_rope=True).with_qk_norm(norm)
        delta_net = GatedDeltaNetConfig.read(config)
        layers = [
            DecoderLayer(GatedAttention(attention), mlp, norm)
            if kind == FULL_ATTENTION
            else DecoderLayer(self.delta_net(delta_net), mlp, norm, "linear_attn")
            for kind, mlp in zip(hybrid_layer_types(config), self.mlps(config), strict=True)
        ]
        super().__init__(config, layers, norm)
        self._config = config
        self._attention = attention

    def new_mtp_head(self) -> sdk.MtpHead:
        mlp = self.mlps(self._config)[0]
        layer = DecoderLayer(GatedAttention(self._attention), mlp, self.norm.config)
        return MtpDecoder(self, {"mtp.layers.0": layer}, _MTP_PATHS)

    def mlps(self, config: ConfigReader) -> list[Mlp | GatedSharedMoE]:
        """One for each layer."""
        return [Mlp(MlpConfig.read(config)) for _ in range(config.num_layers)]


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe_text",)
    multimodal_types = ("qwen3_5_moe",)
    architectures = ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM")

    def __init__(self, config: ConfigReader) -> None:
        config.expect("norm_topk_prob", True)
        super().__init__(config.with_defaults(**_MOE_DEFAULTS))

    def mlps(self, config: ConfigReader) -> list[Mlp | GatedSharedMoE]:
        return [read_moe(config) for _ in range(config.num_layers)]
