"""RMSNorm and LayerNorm: alone, fused with the residual add, or gated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self, get_args

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.sharding import Heads

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder

NormKind = Literal["rms", "layer"]
NormWeight = Literal["plain", "zero_centered", "none"]


@dataclass(frozen=True)
class NormConfig:
    """A norm's hyperparameters."""

    size: int
    eps: float
    kind: NormKind = "rms"
    weight: NormWeight = "plain"
    """A zero-centered norm scales by `1 + weight`."""
    bias: bool = True
    """Whether a LayerNorm has one. An RMSNorm never does."""

    def __post_init__(self) -> None:
        if self.kind not in get_args(NormKind):
            raise ValueError(f"a norm's kind is one of {get_args(NormKind)}, not {self.kind!r}")
        if self.weight not in get_args(NormWeight):
            raise ValueError(
                f"a norm's weight is one of {get_args(NormWeight)}, not {self.weight!r}"
            )

    @classmethod
    def read(cls, config: ConfigReader) -> Self:
        """The RMSNorm over the hidden dimension."""
        return cls(config.size("hidden_size"), config.number("rms_norm_eps", 1e-6))

    def over(self, size: int) -> Self:
        """The same norm over another dimension."""
        return replace(self, size=size)

    def load(
        self, builder: LayerBuilder, path: str, order: Sequence[int] | None = None
    ) -> sdk.NormWeights:
        """`order` lists the stored features, if the layer before has reordered them."""
        if self.weight == "none":
            return sdk.NormWeights(self.kind, self.eps, builder.host_tensor([1.0] * self.size))
        features = slice(None) if order is None else list(order)
        weight = builder.weights.load(f"{path}.weight", self.size)[features]
        if self.weight == "zero_centered":
            weight = weight.float() + 1  # 16 bits would round most of a small weight away
        bias = None
        if self.kind == "layer" and self.bias:
            bias = builder.weights.load(f"{path}.bias", self.size)[features]
        return sdk.NormWeights(self.kind, self.eps, weight, bias)


class Norm(sdk.Module):
    """Normalizes the last dimension. `order` is as in `NormConfig.load`."""

    def __init__(self, config: NormConfig, order: Sequence[int] | None = None) -> None:
        self.config = config
        self.order = order

    def load(self, builder: LayerBuilder, path: str) -> None:
        self._kernel = builder.build_op(sdk.Norm, self.config.load(builder, path, self.order))

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernel(x)


class AddNorm(sdk.Module):
    """A residual add and the norm that follows it."""

    def __init__(self, config: NormConfig) -> None:
        self.config = config

    def load(self, builder: LayerBuilder, path: str) -> None:
        self._kernel = builder.build_op(sdk.AddNorm, self.config.load(builder, path))

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `norm(x + residual), x + residual`. May overwrite both inputs."""
        return self._kernel(x, residual)


class GatedNorm(sdk.Module):
    """`sdk.GatedNorm` over this rank's heads, each of which is a group."""

    def __init__(
        self, spec: sdk.GatedNormSpec, heads: Heads, heads_share_weight: bool = False
    ) -> None:
        self.spec = spec
        self.heads = heads
        self.heads_share_weight = heads_share_weight
        self.activation_size = 2 * heads.size

    def load(self, builder: LayerBuilder, path: str) -> None:
        heads = self.heads
        if self.heads_share_weight:
            weight = builder.weights.load_float32(f"{path}.weight", heads.head_size)
            weight = weight.repeat(len(heads.local_heads(builder.shard)))
        else:
            weight = builder.load_float32(f"{path}.weight", heads)
        self._kernel = builder.build_op(sdk.GatedNorm, self.spec, weight)

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._kernel(x, gate)
