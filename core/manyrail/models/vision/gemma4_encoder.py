"""Gemma 4's vision transformer: its language model's layers, with RoPE over rows and columns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.activation import Activation
from manyrail.layers.attention import AttentionConfig, read_head_size
from manyrail.layers.encoder import encoder_attention_spec, run_pre_norm_layers
from manyrail.layers.grid_rope import AxialRope
from manyrail.layers.linear import ColumnParallelLinear, RowParallelLinear
from manyrail.layers.mlp import MlpConfig
from manyrail.layers.norm import AddNorm, Norm, NormConfig
from manyrail.layers.sharding import Features, Heads, KvHeads
from manyrail.models.gemma2 import read_geglu
from manyrail.models.vision.config import read_axial_theta

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.encoder import Rotate
    from manyrail.layers.runtime.builder import LayerBuilder
    from manyrail.layers.runtime.uploader import Uploader

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
}


class ClippedLinear(sdk.Module):
    """A linear layer whose inputs and outputs may be clamped, to bounds that it stores."""

    def __init__(self, linear: ColumnParallelLinear | RowParallelLinear, clips: bool) -> None:
        self.linear = linear
        self.clips = clips

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        if self.clips:
            self._input_bounds = _load_bounds(builder, f"{path}.input")
            self._output_bounds = _load_bounds(builder, f"{path}.output")

    def __call__(self, x: Tensor) -> Tensor:
        if not self.clips:
            return self.linear(x)
        return self.linear(x.clamp(*self._input_bounds)).clamp_(*self._output_bounds)


def _load_bounds(builder: LayerBuilder, prefix: str) -> tuple[float, float]:
    load = builder.weights.load_float32
    return load(f"{prefix}_min").item(), load(f"{prefix}_max").item()


class VisionAttention(sdk.Module):
    """Normalizes each head of its queries, keys and values.

    Every projection has bounds of its own, so they do not run as one.
    """

    def __init__(self, config: AttentionConfig, eps: float, clips: bool) -> None:
        def projection(heads: Heads) -> ClippedLinear:
            return ClippedLinear(ColumnParallelLinear(config.hidden_size, heads), clips)

        self.config = config
        head_size = config.head_size
        order = _rotary_order(head_size)
        self.q_proj = projection(Heads(config.num_heads, head_size, (order,)))
        self.k_proj = projection(KvHeads(config.num_kv_heads, head_size, (order,)))
        self.v_proj = projection(config.value_heads)
        self.q_norm = Norm(NormConfig(head_size, eps), order)
        self.k_norm = Norm(NormConfig(head_size, eps), order)
        self.v_norm = Norm(NormConfig(head_size, eps, weight="none"))
        self.o_proj = ClippedLinear(
            RowParallelLinear(config.query_heads, config.hidden_size), clips
        )

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        spec = encoder_attention_spec(self.config, builder.shard)
        self._kernel = builder.build_op(sdk.EncoderAttention, spec)

    def __call__(self, x: Tensor, sequences: sdk.PackedSequences, rotate: Rotate) -> Tensor:
        by_head = (len(x), -1, self.config.head_size)
        query = self.q_norm(self.q_proj(x).view(by_head))
        key = self.k_norm(self.k_proj(x).view(by_head))
        value = self.v_norm(self.v_proj(x).view(by_head))
        query, key = rotate(query, key)
        return self.o_proj(self._kernel(query, key, value, sequences))


def _rotary_order(head_size: int) -> tuple[int, ...]:
    """Puts pairs half a head apart, rows first. As stored, columns have one half, then rows."""
    size = head_size // 4
    return tuple(quarter * size + index for quarter in (2, 0, 3, 1) for index in range(size))


class VisionMlp(sdk.Module):
    def __init__(self, config: MlpConfig, clips: bool) -> None:
        hidden_size = config.hidden_size
        intermediate = Features(config.intermediate_size)
        self.gate_proj = ClippedLinear(ColumnParallelLinear(hidden_size, intermediate), clips)
        self.up_proj = ClippedLinear(ColumnParallelLinear(hidden_size, intermediate), clips)
        self.act_fn = Activation(config.activation)
        self.down_proj = ClippedLinear(RowParallelLinear(intermediate, hidden_size), clips)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class VisionLayer(sdk.Module):
    """A `PreNormEncoderLayer` that also normalizes attention's and the MLP's outputs."""

    def __init__(self, self_attn: VisionAttention, mlp: VisionMlp, norm: NormConfig) -> None:
        self.input_layernorm = AddNorm(norm)
        self.self_attn = self_attn
        self.post_attention_layernorm = Norm(norm)
        self.pre_feedforward_layernorm = AddNorm(norm)
        self.mlp = mlp
        self.post_feedforward_layernorm = Norm(norm)

    def __call__(
        self, x: Tensor, residual: Tensor, sequences: sdk.PackedSequences, rotate: Rotate
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, sequences, rotate))
        x, residual = self.pre_feedforward_layernorm(x, residual)
        return self.post_feedforward_layernorm(self.mlp(x)), residual


class Gemma4Encoder(sdk.Module):
    """It takes one image's patches, so it needs none of the padding that transformers masks."""

    def __init__(self, config: ConfigReader) -> None:
        config = config.with_defaults(**_DEFAULTS)
        config.expect("attention_bias", False)
        self.norm_config = NormConfig.read(config)
        head_size = read_head_size(config, "head_dim")
        self.rope = AxialRope(head_size, read_axial_theta(config, default=100.0))

        norm = self.norm_config
        attention = AttentionConfig(
            hidden_size=norm.size,
            num_heads=config.size("num_attention_heads"),
            num_kv_heads=config.size("num_key_value_heads"),
            head_size=head_size,
            scale=1.0,
            rope=None,
        )
        mlp = read_geglu(config)
        clips = config.flag("use_clipped_linears")
        self.layers = [
            VisionLayer(VisionAttention(attention, norm.eps, clips), VisionMlp(mlp, clips), norm)
            for _ in range(config.num_layers)
        ]
        self.activation_size = 4 * norm.size

    def __call__(self, embeddings: Tensor, num_columns: int, upload: Uploader) -> Tensor:
        """Takes a grid's patches, row by row."""
        num_patches = len(embeddings)
        sequences = upload.one_sequence(num_patches)
        rotate = self.rope.over(num_patches // num_columns, num_columns, upload)
        hidden_states, residual = run_pre_norm_layers(self.layers, embeddings, sequences, rotate)
        return hidden_states + residual
