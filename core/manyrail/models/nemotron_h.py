"""Nemotron-H and Nemotron 3: each layer is Mamba2, attention without RoPE, an MLP or experts."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.checkpoints.config_reader import FULL_ATTENTION, LINEAR_ATTENTION, ConfigReader
from manyrail.layers.attention import AttentionConfig, SelfAttention
from manyrail.layers.decoder import Decoder, FeedForwardLayer, MixerLayer
from manyrail.layers.linear import ColumnParallelLinear
from manyrail.layers.mamba2 import Mamba2Mixer, read_mamba2
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.moe import FusedExperts, GroupedMoE, GroupedMoeConfig, GroupedRouter
from manyrail.layers.mtp import MtpDecoder, MtpPaths
from manyrail.layers.sharding import Replicated
from manyrail.models.mamba2 import BACKBONE_NAMES, MAMBA2_KEYS, read_norm
from manyrail.sdk.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = {"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128}
_MAMBA_KEYS = replace(
    MAMBA2_KEYS,
    activation="mamba_hidden_act",
    num_heads=("mamba_num_heads", 128),
    head_size=("mamba_head_dim", 64),
    state_size=("ssm_state_size", 128),
)
_OLDER_KEYS = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}
_SYMBOLS = {
    "mamba": "M",
    LINEAR_ATTENTION: "M",
    "attention": "*",
    FULL_ATTENTION: "*",
    "mlp": "-",
    "moe": "E",
}


class LatentMoE(sdk.Module):
    """Routed experts that work in a narrower space, beside a shared one that does not."""

    def __init__(self, config: GroupedMoeConfig, latent_size: int) -> None:
        expert = config.expert
        self.gate = GroupedRouter(config)
        self.fc1_latent_proj = ColumnParallelLinear(expert.hidden_size, Replicated(latent_size))
        self.experts = FusedExperts(
            replace(config, expert=replace(expert, hidden_size=latent_size))
        )
        self.fc2_latent_proj = ColumnParallelLinear(latent_size, Replicated(expert.hidden_size))
        self.shared_experts = Mlp(replace(expert, intermediate_size=config.shared_size))

    def __call__(self, x: Tensor) -> Tensor:
        latent = self.experts(self.fc1_latent_proj(x), *self.gate(x))
        return self.fc2_latent_proj(latent) + self.shared_experts(x)


class NemotronH(Decoder):
    model_types = ("nemotron_h",)
    architectures = ("NemotronHForCausalLM",)
    renames = BACKBONE_NAMES

    def __init__(self, config: ConfigReader) -> None:
        config = config.with_defaults(**_DEFAULTS).with_aliases(**_OLDER_KEYS)
        config.expect("attention_bias", False)
        config.expect("sliding_window")
        norm = read_norm(config)
        mamba = read_mamba2(config, _MAMBA_KEYS, norm)
        attention = replace(AttentionConfig.read(config), rope=None)

        def new_layer(symbol: str) -> sdk.Module:
            if symbol == "M":
                return MixerLayer(Mamba2Mixer(mamba), norm)
            if symbol == "*":
                return MixerLayer(SelfAttention(attention), norm)
            if symbol == "E":
                return FeedForwardLayer(_new_moe(config), norm)
            return FeedForwardLayer(Mlp(_read_mlp(config, "intermediate_size")), norm)

        super().__init__(config, [new_layer(symbol) for symbol in _layer_pattern(config)], norm)
        self.unsupported = mamba.unsupported
        self._config = config
        self._new_layer = new_layer

    def new_mtp_head(self) -> sdk.MtpHead:
        config = self._config
        if not config.count("num_nextn_predict_layers", 0):
            raise sdk.Unsupported("its config.json has no num_nextn_predict_layers")
        config.expect("mtp_hybrid_override_pattern", "*E")
        config.expect("mtp_layers_block_type", ["attention", "moe"], [FULL_ATTENTION, "moe"])
        layers = {"mtp.layers.0": self._new_layer("*"), "mtp.layers.1": self._new_layer("E")}
        paths = MtpPaths.under("mtp.layers.0", "mtp.layers.1.final_layernorm")
        return MtpDecoder(self, layers, paths)


def _layer_pattern(config: ConfigReader) -> list[str]:
    """A symbol for each layer. transformers saves names instead, and no number of layers."""
    names = config.get("layers_block_type")
    if isinstance(names, list) and names:
        config = config.with_values(num_hidden_layers=len(names))
        return [_SYMBOLS[name] for name in config.per_layer("layers_block_type", [*_SYMBOLS], [])]
    key = "hybrid_override_pattern"
    pattern = config.get(key)
    if not isinstance(pattern, str):
        raise CheckpointError(f"{key} must be a string, not {pattern!r}")
    return config.with_values(**{key: list(pattern)}).per_layer(key, list("M*-E"), [])


def _read_mlp(config: ConfigReader, size_key: str) -> MlpConfig:
    config.expect("mlp_hidden_act", "relu2")
    sizes = config.size("hidden_size"), config.size(size_key)
    return MlpConfig(*sizes, sdk.SquaredRelu(), gated=False, bias=config.flag("mlp_bias"))


def _new_moe(config: ConfigReader) -> GroupedMoE | LatentMoE:
    config.expect("mlp_bias", False)
    config.expect("n_shared_experts", 1)
    moe = GroupedMoeConfig.read(config, _read_mlp(config, "moe_intermediate_size"))
    moe = replace(moe, shared_size=config.size("moe_shared_expert_intermediate_size"))
    latent_size = config.size_or_none("moe_latent_size")
    return GroupedMoE(moe) if latent_size is None else LatentMoE(moe, latent_size)
