"""Mamba2's mixer: a selective state-space scan, after a short convolution."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.linear import ColumnParallelLinear, Parts, RowParallelLinear
from manyrail.layers.norm import GatedNorm, NormConfig
from manyrail.layers.recurrent import CausalConv, Mamba2Scan, ScanConfig
from manyrail.layers.sharding import Concatenated, FlatHeads, Heads
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.model import EngineFeature

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder

_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True, kw_only=True)
class Mamba2Keys:
    """What a family's `config.json` calls each hyperparameter. A size comes with its default."""

    activation: str
    num_heads: tuple[str, int]
    head_size: tuple[str, int | None]
    num_groups: tuple[str, int]
    state_size: tuple[str, int]
    kernel_size: tuple[str, int]
    bias: str
    conv_bias: str


_HYBRID_KEYS = Mamba2Keys(
    activation="hidden_act",
    num_heads=("mamba_n_heads", 128),
    head_size=("mamba_d_head", None),
    num_groups=("mamba_n_groups", 1),
    state_size=("mamba_d_state", 256),
    kernel_size=("mamba_d_conv", 4),
    bias="mamba_proj_bias",
    conv_bias="mamba_conv_bias",
)


@dataclass(frozen=True, kw_only=True)
class Mamba2Config:
    """One Mamba2 layer's hyperparameters."""

    hidden_size: int
    scan: ScanConfig
    kernel_size: int
    eps: float
    bias: bool = False
    conv_bias: bool = True

    @classmethod
    def read(cls, config: ConfigReader) -> Mamba2Config:
        """Reads the keys that hybrids have, which start with `mamba_`."""
        norm = NormConfig.read(config)
        if config.get("mamba_d_head", "auto") == "auto":
            num_heads = config.size(*_HYBRID_KEYS.num_heads)
            head_size = config.size("mamba_expand", 2) * norm.size // num_heads
            config = config.with_values(mamba_d_head=head_size)
        return read_mamba2(config, _HYBRID_KEYS, norm)

    @property
    def xbc(self) -> Concatenated:
        """The convolution's channels."""
        return Concatenated((self.scan.heads, self.scan.groups, self.scan.groups))

    @property
    def norm_groups(self) -> Heads:
        """A rank holds whole groups, as the norm sums over each."""
        return FlatHeads(self.scan.num_groups, self.scan.heads.size // self.scan.num_groups)

    @property
    def unsupported(self) -> dict[EngineFeature, str]:
        """For `Model.unsupported`."""
        if self.scan.num_groups > 1:
            return {}
        return {"tensor_parallel": "the gated norm of its Mamba2 layers spans all their heads"}


def read_mamba2(config: ConfigReader, keys: Mamba2Keys, norm: NormConfig) -> Mamba2Config:
    """Reads a layer by a family's keys. The model's `norm` gives its width and epsilon."""
    config.expect(keys.activation, "silu", "swish")
    scan = ScanConfig(
        num_heads=config.size(*keys.num_heads),
        head_size=config.size(*keys.head_size),
        num_groups=config.size(*keys.num_groups),
        state_size=config.size(*keys.state_size),
        step_limits=_read_step_limits(config),
    )
    return Mamba2Config(
        hidden_size=norm.size,
        scan=scan,
        kernel_size=config.size(*keys.kernel_size),
        eps=norm.eps,
        bias=config.flag(keys.bias),
        conv_bias=config.flag(keys.conv_bias, True),
    )


def _read_step_limits(config: ConfigReader) -> tuple[float, float]:
    """Reads `time_step_limit`, in which transformers writes infinity as an object.

    Others write a huge number, as JSON has no infinity.
    """
    limits = config.get("time_step_limit", [0, math.inf])
    match limits:
        case [int() | float() as low, {"__float__": "Infinity"}] if 0 <= low < _FLOAT32_MAX:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low < _FLOAT32_MAX <= high:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low < high < _FLOAT32_MAX:
            return float(low), float(high)
    raise CheckpointError(f"time_step_limit must be a lower and an upper limit, not {limits!r}")


class Mamba2Mixer(sdk.Module):
    """Takes attention's place in a layer."""

    def __init__(self, config: Mamba2Config) -> None:
        self.config = config
        groups = config.norm_groups
        parts = (groups, config.xbc, config.scan.steps)
        norm = sdk.GatedNormSpec(groups.head_size, config.eps, "silu", norm_before_gate=False)
        self.in_proj = ColumnParallelLinear(
            config.hidden_size, Concatenated(parts), config.bias, parts=parts
        )
        self.conv1d = CausalConv(config.xbc, config.kernel_size, "silu", config.conv_bias)
        self.scan = Mamba2Scan(config.scan)
        self.norm = GatedNorm(norm, groups)
        self.out_proj = RowParallelLinear(groups, config.hidden_size, config.bias)

    def load(self, builder: LayerBuilder, path: str) -> None:
        super().load(builder, path)
        self._split_xbc = Parts.of(self.config.xbc.splits, builder.shard)

    def __call__(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        gate, xbc, dt = self.in_proj.parts(hidden_states)
        x, b, c = self._split_xbc(self.conv1d(xbc))
        return self.out_proj(self.norm(self.scan(x, dt, b, c), gate))
