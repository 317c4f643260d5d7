"""Gemma 4: Gemma 3 with wider global heads, and by size with experts or per-layer embeddings.

The small models' last layers also share the keys and values of earlier ones.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.checkpoints.config_reader import FULL_ATTENTION, SLIDING_ATTENTION, ConfigReader
from manyrail.layers.activation import Activation
from manyrail.layers.attention import AttentionConfig, SelfAttention
from manyrail.layers.decoder import SandwichDecoderLayer, layer_types
from manyrail.layers.embedding import Embedding
from manyrail.layers.linear import ColumnParallelLinear, RowParallelLinear
from manyrail.layers.mlp import Mlp, MlpConfig
from manyrail.layers.moe import FusedExperts, MoeConfig, Router
from manyrail.layers.norm import Norm, NormConfig
from manyrail.layers.rope import RotaryEmbedding
from manyrail.layers.sharding import Replicated, Split
from manyrail.models.gemma2 import GEMMA_DEFAULTS, Gemma, read_geglu
from manyrail.sdk.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.decoder import Attention
    from manyrail.layers.runtime.builder import LayerBuilder


_DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "rope_parameters": {
        SLIDING_ATTENTION: {"rope_theta": 1e4},
        FULL_ATTENTION: {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}


class Gemma4Attention(SelfAttention):
    """Normalizes its values too. With `k_eq_v`, they are the keys before norm and rotation."""

    def __init__(self, config: AttentionConfig, k_eq_v: bool) -> None:
        self.k_eq_v = k_eq_v
        super().__init__(config)
        assert config.qk_norm is not None
        self.v_norm = Norm(replace(config.qk_norm, weight="none"))

    def projections(self) -> dict[str, Split]:
        projections = super().projections()
        if self.k_eq_v:
            del projections["v_proj"]
        return projections

    def attend(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        if self.k_eq_v:
            query, key = self.qkv_proj.parts(hidden_states)
            value = key
        else:
            query, key, value = self.qkv_proj.parts(hidden_states)
        value = self.v_norm(value)  # before RoPE, which may overwrite the key
        query, key = self.rotate(positions, query, key)
        return self.attn(query, key, value)


class KvSharingAttention(sdk.Module):
    """Attends with its own queries over the keys and values that an earlier layer has cached."""

    def __init__(self, owner: SelfAttention) -> None:
        config = owner.config
        assert config.qk_norm is not None and config.rope is not None
        self.q_proj = ColumnParallelLinear(config.hidden_size, config.query_heads, config.qkv_bias)
        self.q_norm = Norm(config.qk_norm)
        self.rotary_emb = RotaryEmbedding(config.rope)
        self.o_proj = RowParallelLinear(config.query_heads, config.hidden_size, config.output_bias)
        self._owner = owner
        owner.attn.is_shared = True

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        for unused in ("k_proj", "v_proj", "k_norm"):  # which checkpoints have all the same
            builder.weights.skip(f"{path}.{unused}")

    def __call__(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        (query,) = self.q_proj.parts(hidden_states)
        # `sdk.Rope` wants a key, and may overwrite it. The norm has copied the query.
        query, _ = self.rotary_emb(positions, self.q_norm(query), query[:, :1])
        return self.o_proj(self._owner.attn.attend(query))


class Gemma4Router(sdk.Module):
    """A softmax router with a norm before it, and a learned scale for each expert after it."""

    def __init__(self, config: MoeConfig, norm: NormConfig) -> None:
        self.norm_config = norm
        self.gate = Router(config)

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        norm = self.norm_config
        weight = builder.weights.load_float32(f"{path}.scale", norm.size) * norm.size**-0.5
        self._norm = builder.build_op(sdk.Norm, sdk.NormWeights("rms", norm.eps, weight))
        num_experts = self.gate.config.num_experts
        scales = builder.weights.load_float32(f"{path}.per_expert_scale", num_experts)
        self._expert_scales = scales.clone().to(builder.device)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ids, weights = self.gate(self._norm(x))
        scales = self._expert_scales.index_select(0, ids.flatten()).view(ids.shape)
        return ids, weights * scales


class PerLayerEmbeddings(sdk.Module):
    """A small input of its own for each layer: a token's row of a table, plus its embedding's."""

    def __init__(self, config: ConfigReader, size: int, norm: NormConfig) -> None:
        self.size = size
        vocab_size = config.size("vocab_size_per_layer_input", 262_144)
        if vocab_size < config.size("vocab_size"):
            raise CheckpointError("vocab_size_per_layer_input must be at least vocab_size")
        self.pad_token_id = config.count("pad_token_id", 0)
        if self.pad_token_id >= vocab_size:
            raise CheckpointError(f"pad_token_id must be below {vocab_size}")
        self.table = Embedding(vocab_size, config.num_layers * size)
        self.projection = ColumnParallelLinear(norm.size, Replicated(config.num_layers * size))
        self.norm = Norm(norm.over(size))

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        self._step_images = builder.step_images

    def compute(self, input_ids: Tensor, embeddings: Tensor) -> None:
        """Sets `inputs`, `[tokens, layers, size]`, for this step's layers to read."""
        if images := self._step_images.tokens:
            input_ids = input_ids.masked_fill(images.is_image, self.pad_token_id)
        looked_up = self.table(input_ids) * self.size**0.5
        projected = self.projection(embeddings) * embeddings.shape[1] ** -0.5
        projected = self.norm(projected.unflatten(1, (-1, self.size)))
        self.inputs = (projected + looked_up.view(projected.shape)) * 2**-0.5


class PerLayerInput(sdk.Module):
    """Gates a layer's own input by the hidden states, and projects it up to them."""

    def __init__(
        self,
        embeddings: PerLayerEmbeddings,
        layer_index: int,
        activation: sdk.ActivationSpec,
        norm: NormConfig,
    ) -> None:
        self.gate_proj = ColumnParallelLinear(norm.size, Replicated(embeddings.size))
        self.act_fn = Activation(activation)
        self.up_proj = ColumnParallelLinear(embeddings.size, Replicated(norm.size))
        self.norm = Norm(norm)
        self._embeddings = embeddings
        self._layer_index = layer_index

    def __call__(self, x: Tensor) -> Tensor:
        gated = self.act_fn(self.gate_proj(x)) * self._embeddings.inputs[:, self._layer_index]
        return self.norm(self.up_proj(gated))


class Gemma4Layer(SandwichDecoderLayer):
    """Ends by adding any per-layer input, and by scaling the whole residual stream."""

    per_layer_input: PerLayerInput | None = None

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        self._scalar = builder.weights.load_float32(f"{path}.layer_scalar", 1).item()

    def __call__(
        self, positions: Tensor, hidden_states: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden_states, residual = super().__call__(positions, hidden_states, residual)
        if self.per_layer_input is not None:
            residual = residual + hidden_states
            hidden_states = self.per_layer_input(residual)
        return hidden_states * self._scalar, residual * self._scalar


class Gemma4MoeLayer(Gemma4Layer):
    """Runs experts beside the dense MLP, each with norms of its own."""

    def __init__(self, self_attn: Attention, mlp: Mlp, moe: MoeConfig, norm: NormConfig) -> None:
        super().__init__(self_attn, mlp, norm, norm)
        self.post_feedforward_layernorm_1 = Norm(norm)
        self.router = Gemma4Router(moe, norm)
        self.pre_feedforward_layernorm_2 = Norm(norm)
        self.experts = FusedExperts(moe)
        self.post_feedforward_layernorm_2 = Norm(norm)

    def feed_forward(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        dense = self.post_feedforward_layernorm_1(self.mlp(hidden_states))
        ids, weights = self.router(residual)
        routed = self.experts(self.pre_feedforward_layernorm_2(residual), ids, weights)
        return dense + self.post_feedforward_layernorm_2(routed)


class Gemma4(Gemma):
    model_types = ("gemma4_text", "gemma4_unified_text")
    multimodal_types = ("gemma4", "gemma4_unified")
    architectures = (
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForCausalLM",
        "Gemma4UnifiedForConditionalGeneration",
    )
    renames = (
        (r"\.router\.proj\.", ".router.gate."),
        (r"\bembed_tokens_per_layer\.", "per_layer_embeddings.table."),
        (r"\bper_layer_model_projection\.", "per_layer_embeddings.projection."),
        (r"\bper_layer_projection_norm\.", "per_layer_embeddings.norm."),
        (r"\.per_layer_input_gate\.", ".per_layer_input.gate_proj."),
        (r"\.per_layer_projection\.", ".per_layer_input.up_proj."),
        (r"\.post_per_layer_input_norm\.", ".per_layer_input.norm."),
    )

    def __init__(self, config: ConfigReader) -> None:
        config.expect("use_bidirectional_attention", False, "vision")
        config = config.with_defaults(**_DEFAULTS)
        is_unified = config.get("model_type") == "gemma4_unified_text"
        if is_unified:
            config = config.with_defaults(use_bidirectional_attention="vision")
        norm = NormConfig.read(config)
        mlp = read_geglu(config)
        layers = [_layer(config, self_attn, mlp, norm) for self_attn in _attentions(config, norm)]
        super().__init__(config, layers, norm)

        self.per_layer_embeddings = None
        input_size = config.count("hidden_size_per_layer_input", 0 if is_unified else 256)
        if input_size:
            self.per_layer_embeddings = PerLayerEmbeddings(config, input_size, norm)
            for index, layer in enumerate(layers):
                layer.per_layer_input = PerLayerInput(
                    self.per_layer_embeddings, index, mlp.activation, norm
                )
        if input_size or config.get("num_kv_shared_layers"):
            self.unsupported = {"pipeline_parallel": "its later layers read from earlier ones"}

    def embed(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        embeddings = super().embed(input_ids, positions)
        if self.per_layer_embeddings is not None:
            self.per_layer_embeddings.compute(input_ids, embeddings)
        return embeddings


def _layer(
    config: ConfigReader, self_attn: Attention, mlp: MlpConfig, norm: NormConfig
) -> Gemma4Layer:
    if isinstance(self_attn, KvSharingAttention) and config.flag("use_double_wide_mlp"):
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    if not config.flag("enable_moe_block"):
        return Gemma4Layer(self_attn, Mlp(mlp), norm, norm)
    expert = replace(mlp, intermediate_size=config.size("moe_intermediate_size"))
    moe = MoeConfig(
        expert=expert, num_experts=config.size("num_experts"), top_k=config.size("top_k_experts")
    )
    return Gemma4MoeLayer(self_attn, Mlp(mlp), moe, norm)


def _attentions(config: ConfigReader, norm: NormConfig) -> list[Attention]:
    """Each layer's attention. The last few share the latest cache of their own type."""
    types = layer_types(config, lambda index: (index + 1) % 6 > 0)
    types[-1] = FULL_ATTENTION  # whatever the config says, as in transformers
    first_sharing_layer = config.num_layers - config.count("num_kv_shared_layers", 0)
    attentions: list[Attention] = []
    latest_by_type: dict[str, SelfAttention] = {}
    for index, layer_type in enumerate(types):
        if index >= first_sharing_layer:
            if layer_type not in latest_by_type:
                raise CheckpointError(f"num_kv_shared_layers leaves no {layer_type} to share from")
            attentions.append(KvSharingAttention(latest_by_type[layer_type]))
            continue
        is_global = layer_type == FULL_ATTENTION
        attention = AttentionConfig.read(_layer_config(config, index, is_global), layer_type)
        window = None if is_global else config.size("sliding_window")
        attention = replace(attention.with_qk_norm(norm), scale=1.0, sliding_window=window)
        if not is_global and config.get("use_bidirectional_attention") == "vision":
            attention = replace(attention, bidirectional_images=True)
        k_eq_v = is_global and config.flag("attention_k_eq_v")
        latest_by_type[layer_type] = Gemma4Attention(attention, k_eq_v)
        attentions.append(latest_by_type[layer_type])
    return attentions


def _layer_config(config: ConfigReader, index: int, is_global: bool) -> ConfigReader:
    """The config with one layer's heads: as transformers saves them, or else as published."""
    if config.get("per_layer_config") is not None:
        by_layer = config.section("per_layer_config")
        for key in by_layer.values:  # a layer's index, padded with zeros
            if key == str(index).zfill(len(key)):
                return config.with_values(**by_layer.section(key).values)
        return config
    if not is_global:
        return config
    config = config.with_values(head_dim=config.size("global_head_dim", 512))
    num_kv_heads = config.size_or_none("num_global_key_value_heads")
    if num_kv_heads is not None and config.flag("attention_k_eq_v"):
        config = config.with_values(num_key_value_heads=num_kv_heads)
    return config
