"""Grouped-query self-attention: the QKV projection, RoPE, paged attention and the output."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.checkpoints.rope_config import RopeConfig
from manyrail.layers.activation import Activation
from manyrail.layers.cache import CacheLayer
from manyrail.layers.linear import ColumnParallelLinear, RowParallelLinear, sibling
from manyrail.layers.norm import Norm, NormConfig
from manyrail.layers.rope import RotaryEmbedding
from manyrail.layers.sharding import Heads, KvHeads, Split
from manyrail.sdk.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder

_MAX_HEAD_SIZE = 16_384


def read_head_size(config: ConfigReader, key: str, default: int | None = None) -> int:
    """Reads a number of features in a head. It is bounded, as layers list them one by one."""
    return config.size(key, default, at_most=_MAX_HEAD_SIZE)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """One attention layer's hyperparameters. See `sdk.AttentionSpec` for those that it shares."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rope: RopeConfig | None
    sliding_window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    bidirectional_images: bool = False
    """Whether an image's tokens also see the later ones of that image."""
    qk_norm: NormConfig | None = None
    """Normalizes each query and key head before RoPE."""
    qkv_bias: bool = False
    output_bias: bool = False
    stored_fused: bool = False
    """Whether the checkpoint has one `qkv_proj`."""

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads or (self.rope and self.head_size % 2):
            raise CheckpointError(
                f"{self.num_heads} heads of size {self.head_size} "
                f"over {self.num_kv_heads} KV heads are not supported"
            )

    @classmethod
    def read(
        cls, config: ConfigReader, layer_type: str | None = None, partial_rope: bool = False
    ) -> Self:
        """Reads the usual keys. The other arguments are as in `RopeConfig.read`."""
        hidden_size = config.size("hidden_size")
        num_heads = config.size("num_attention_heads")
        head_size = read_head_size(config, "head_dim", hidden_size // num_heads)
        return cls(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=config.size("num_key_value_heads", num_heads),
            head_size=head_size,
            scale=head_size**-0.5,
            rope=RopeConfig.read(config, head_size, layer_type, partial_rope),
            qkv_bias=config.flag("attention_bias"),
            output_bias=config.flag("attention_bias"),
        )

    @classmethod
    def multi_head(cls, hidden_size: int, num_heads: int) -> Self:
        """The original transformer's: a KV head for each head, biases, and no RoPE."""
        if hidden_size % num_heads:
            raise CheckpointError(f"{num_heads} heads do not divide a hidden size of {hidden_size}")
        head_size = hidden_size // num_heads
        return cls(
            hidden_size=hidden_size,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            rope=None,
            qkv_bias=True,
            output_bias=True,
        )

    def with_qk_norm(self, norm: NormConfig) -> Self:
        return replace(self, qk_norm=norm.over(self.head_size))

    def with_window(self, sliding_window: int | None) -> Self:
        return replace(self, sliding_window=sliding_window)

    @property
    def query_heads(self) -> Heads:
        return Heads(self.num_heads, self.head_size, self._rotary_parts)

    @property
    def key_heads(self) -> Heads:
        return KvHeads(self.num_kv_heads, self.head_size, self._rotary_parts)

    @property
    def value_heads(self) -> Heads:
        return KvHeads(self.num_kv_heads, self.head_size)

    @property
    def projections(self) -> dict[str, Split]:
        return {"q_proj": self.query_heads, "k_proj": self.key_heads, "v_proj": self.value_heads}

    @property
    def _rotary_parts(self) -> tuple[tuple[int, ...], ...]:
        return self.rope.head_parts if self.rope else ()


class PagedAttention(CacheLayer[sdk.Attention]):
    """Caches a step's keys and values, and attends.

    An FP8 cache holds them divided by the checkpoint's scales, if it has any.
    """

    contract = sdk.Attention
    is_shared = False
    """Whether later layers attend over this one's cache too."""

    def __init__(self, config: AttentionConfig, sparse_span: int | None = None) -> None:
        self.config = config
        self.sparse_span = sparse_span
        self.is_bidirectional = config.bidirectional_images
        self.reads_every_token = config.sliding_window is None and sparse_span is None

    def spec(self, builder: LayerBuilder, num_layers: int) -> sdk.AttentionSpec:
        config = self.config
        return sdk.AttentionSpec(
            num_layers=num_layers,
            num_heads=len(config.query_heads.local_heads(builder.shard)),
            num_kv_heads=len(config.key_heads.local_heads(builder.shard)),
            head_size=config.head_size,
            scale=config.scale,
            block_size=builder.block_size,
            cache_dtype=builder.cache_dtype,
            sliding_window=config.sliding_window,
            soft_cap=config.soft_cap,
            has_sinks=config.has_sinks,
            sparse_span=self.sparse_span,
            is_shared=self.is_shared,
        )

    def load(self, builder: LayerBuilder, path: str) -> None:
        self._step_images = builder.step_images
        self._scales = builder.load_cache_scales(path.rpartition(".")[0])
        if self.config.has_sinks:
            heads = self.config.query_heads.local_heads(builder.shard)
            sinks = builder.weights.load_float32(sibling(path, "sinks"), self.config.num_heads)
            self.kernel.load_sinks(self.index, sinks[heads.start : heads.stop])

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Tensor | None = None
    ) -> Tensor:
        if self._scales is not None:
            key = key / self._scales.key
            value = value / self._scales.value
        self.kernel.write(self.index, key, value)
        return self.attend(query, spans)

    def attend(self, query: Tensor, spans: Tensor | None = None) -> Tensor:
        """Attends over what this layer has cached. `spans` is for sparse attention."""
        scales = self._scales
        if scales is not None:
            query = query * scales.key
        images = self._step_images.tokens
        if spans is not None:
            output = self.kernel.attend_sparse(self.index, query, spans)
        elif images and self.is_bidirectional:
            output = self.kernel.attend_bidirectional(self.index, query, images.key_ends)
        else:
            output = self.kernel.attend(self.index, query)
        return output if scales is None else output * scales.value


class SelfAttention(sdk.Module):
    """One layer's attention. A family that differs overrides `attend`."""

    q_norm: Callable[[Tensor], Tensor]
    k_norm: Callable[[Tensor], Tensor]

    def __init__(self, config: AttentionConfig) -> None:
        self.config = config
        self.qkv_proj = ColumnParallelLinear(
            config.hidden_size, self.projections(), config.qkv_bias, config.stored_fused
        )
        self.rotary_emb = RotaryEmbedding(config.rope, config.qk_norm) if config.rope else None
        if config.qk_norm and not config.rope:  # otherwise they are fused with RoPE
            self.q_norm = Norm(config.qk_norm)
            self.k_norm = Norm(config.qk_norm)
        self.attn = PagedAttention(config)
        heads = Heads(config.num_heads, config.head_size)
        self.o_proj = RowParallelLinear(heads, config.hidden_size, config.output_bias)

    def projections(self) -> dict[str, Split]:
        """The projections in `qkv_proj`."""
        return self.config.projections

    def __call__(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return self.o_proj(self.attend(positions, hidden_states))

    def attend(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        """Returns the heads' outputs, `[tokens, heads * head_size]`."""
        query, key, value = self.qkv_proj.parts(hidden_states)
        query, key = self.rotate(positions, query, key)
        return self.attn(query, key, value)

    def rotate(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Applies whichever the layer has of QK norm and RoPE."""
        if self.rotary_emb is not None:
            return self.rotary_emb(positions, query, key)
        if self.config.qk_norm is not None:
            return self.q_norm(query), self.k_norm(key)
        return query, key


class GatedAttention(SelfAttention):
    """Gates each output by a sigmoid. In `q_proj`, a head's gate follows its query."""

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__(config)
        self.sigmoid = Activation("sigmoid")

    def projections(self) -> dict[str, Split]:
        heads = self.config.query_heads
        size = heads.head_size
        (query,) = heads.parts or (range(size),)
        gated_heads = Heads(heads.num_heads, 2 * size, (query, range(size, 2 * size)))
        return super().projections() | {"q_proj": gated_heads}

    def attend(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        query, gate, key, value = self.qkv_proj.parts(hidden_states)
        query, key = self.rotate(positions, query, key)
        return self.attn(query, key, value) * self.sigmoid(gate.flatten(1))
