"""What the shared checks need to know about each op with a state cache."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.oracle import recurrent as oracle

_EXTREME_GATES = (-200.0, -30.0, 0.0, 30.0, 200.0)  # float32's `exp` overflows from 89 on
_FORGETFUL_GATE = 20.0  # even the slowest head decays by `exp(-3)`


@dataclass(frozen=True)
class StateConfig(ABC):
    """The kernel that a case builds: how to make its weights and inputs, and its formula."""

    contract: ClassVar[type[sdk.StateCache]]

    spec: sdk.StateSpec
    dtype: str

    @abstractmethod
    def input_shapes(self) -> list[tuple[int, ...]]:
        """One token's shape in each argument of the call."""

    @abstractmethod
    def output_size(self) -> int: ...

    @abstractmethod
    def make_weights(self, ctx: CaseContext) -> list[Tensor]:
        """The arguments of `load_weights`, each as `[layers, ...]`."""

    @abstractmethod
    def make_extreme(self, ctx: CaseContext, *inputs: Tensor) -> None:
        """Puts values that overflow or vanish into the inputs, each `[tokens, layers, ...]`."""

    @abstractmethod
    def formula(self, state: Tensor, *inputs_and_weights: Tensor) -> tuple[Tensor, Tensor]:
        """The oracle's next state, and its output for the token."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """By the axes of `sdk.Limits`."""

    def make_forgetful(self, *inputs: Tensor) -> None:  # noqa: B027 - a short memory needs nothing
        """Changes a few tokens' inputs, so that no trace of the state before them is left."""

    def build(self, ctx: CaseContext) -> Any:
        return ctx.build_kernel(torch_dtype(self.dtype), self.contract, self.spec)

    def make_state(self, ctx: CaseContext, *leading_shape: int) -> Tensor:
        """A block as some earlier tokens might have left it."""
        return ctx.randn(*leading_shape, *self.spec.block_shape, dtype=torch.float32)

    def make_nan(self, fused: Tensor) -> None:
        """Puts NaN into the inputs."""
        fused.fill_(torch.nan)

    def arguments(self, fused: Tensor, positions: Tensor) -> list[Tensor]:
        """What the call takes after the layer."""
        return self.split(fused)

    def make_inputs(self, ctx: CaseContext, num_tokens: int) -> Tensor:
        """All arguments, as one fused projection gives them: `[tokens, layers, features]`."""
        width = sum(math.prod(shape) for shape in self.input_shapes())
        x = ctx.randn(num_tokens, self.spec.num_layers, width, dtype=torch.float32) + 0.3
        return x.to(torch_dtype(self.dtype))

    def split(self, fused: Tensor) -> list[Tensor]:
        """Views of each argument in the last axis of `fused`."""
        shapes = self.input_shapes()
        parts = fused.split_with_sizes([math.prod(shape) for shape in shapes], dim=-1)
        return [x.view(*x.shape[:-1], *shape) for x, shape in zip(parts, shapes, strict=True)]

    def _uniform(self, ctx: CaseContext, low: float, high: float, *shape: int) -> Tensor:
        return torch.from_numpy(ctx.rng.uniform(low, high, (self.spec.num_layers, *shape))).float()

    def _decay_weights(self, ctx: CaseContext, num_heads: int, *decays: int) -> list[Tensor]:
        """`a_log` and `dt_bias` of heads that remember from one token to about a thousand."""
        a_log = self._uniform(ctx, -1.5, 1.5, num_heads)
        return [a_log, self._uniform(ctx, -6.0, 0.0, num_heads, *decays)]


def _saturate(ctx: CaseContext, gates: Tensor) -> None:
    """Leaves the first head alone, so that a state has a scale to measure errors by."""
    others = gates[:, :, 1:]
    others.copy_(torch.from_numpy(ctx.rng.choice(_EXTREME_GATES, others.shape)))


@dataclass(frozen=True)
class ConvConfig(StateConfig):
    """A causal convolution."""

    contract = sdk.CausalConv
    spec: sdk.CausalConvSpec

    def input_shapes(self) -> list[tuple[int, ...]]:
        return [(self.spec.num_channels,)]

    def output_size(self) -> int:
        return self.spec.num_channels

    def sizes(self) -> dict[str, int]:
        return {"in_features": self.spec.num_channels}

    def make_weights(self, ctx: CaseContext) -> list[Tensor]:
        weight = self._uniform(ctx, -1.0, 1.0, self.spec.num_channels, self.spec.kernel_size)
        return [weight, self._uniform(ctx, -1.0, 1.0, self.spec.num_channels)]

    def make_extreme(self, ctx: CaseContext, *inputs: Tensor) -> None:
        _saturate(ctx, *inputs)

    def formula(self, state: Tensor, *inputs_and_weights: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        return oracle.causal_conv(
            state, *inputs_and_weights, kind=spec.activation, dilation=spec.dilation
        )


@dataclass(frozen=True)
class DeltaRuleConfig(StateConfig):
    """The gated delta rule."""

    contract = sdk.GatedDeltaRule
    spec: sdk.GatedDeltaRuleSpec

    def input_shapes(self) -> list[tuple[int, ...]]:
        spec = self.spec
        key = (spec.num_key_heads, spec.key_size)
        value = (spec.num_heads, spec.value_size)
        return [key, key, value, (spec.num_heads, spec.num_decays), (spec.num_heads,)]

    def output_size(self) -> int:
        return self.spec.num_heads * self.spec.value_size

    def sizes(self) -> dict[str, int]:
        spec = self.spec
        return {"num_heads": spec.num_heads, "head_size": max(spec.key_size, spec.value_size)}

    def make_forgetful(self, *inputs: Tensor) -> None:
        _, _, _, a, _ = inputs
        a.fill_(_FORGETFUL_GATE)

    def make_weights(self, ctx: CaseContext) -> list[Tensor]:
        return self._decay_weights(ctx, self.spec.num_heads, self.spec.num_decays)

    def make_extreme(self, ctx: CaseContext, *inputs: Tensor) -> None:
        query, key, _, a, b = inputs
        _saturate(ctx, a)
        _saturate(ctx, b)
        # Norms of zero, so small that epsilon matters, and whose squares overflow float16.
        for index, scale in enumerate((0.0, 2e-4, 300.0), start=1):
            query[index::5] *= scale
            key[index::7] *= scale

    def formula(self, state: Tensor, *inputs_and_weights: Tensor) -> tuple[Tensor, Tensor]:
        min_log_decay = self.spec.min_log_decay
        return oracle.gated_delta_rule(state, *inputs_and_weights, min_log_decay=min_log_decay)


@dataclass(frozen=True)
class ScanConfig(StateConfig):
    """Mamba2's scan."""

    contract = sdk.Mamba2Scan
    spec: sdk.Mamba2ScanSpec

    def input_shapes(self) -> list[tuple[int, ...]]:
        spec = self.spec
        groups = (spec.num_groups, spec.state_size)
        return [(spec.num_heads, spec.head_size), (spec.num_heads,), groups, groups]

    def output_size(self) -> int:
        return self.spec.num_heads * self.spec.head_size

    def sizes(self) -> dict[str, int]:
        return {"num_heads": self.spec.num_heads, "head_size": self.spec.head_size}

    def make_forgetful(self, *inputs: Tensor) -> None:
        x, dt, _, _ = inputs
        x.zero_()
        dt.fill_(_FORGETFUL_GATE)

    def make_weights(self, ctx: CaseContext) -> list[Tensor]:
        num_heads = self.spec.num_heads
        return [*self._decay_weights(ctx, num_heads), self._uniform(ctx, -1.0, 1.0, num_heads)]

    def make_extreme(self, ctx: CaseContext, *inputs: Tensor) -> None:
        _, dt, _, _ = inputs
        _saturate(ctx, dt)

    def formula(self, state: Tensor, *inputs_and_weights: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        return oracle.mamba2_scan(
            state, *inputs_and_weights, min_step=spec.min_step, max_step=spec.max_step
        )


@dataclass(frozen=True)
class PoolConfig(StateConfig):
    """The gated pooling of spans."""

    contract = sdk.GatedPool
    spec: sdk.GatedPoolSpec

    def input_shapes(self) -> list[tuple[int, ...]]:
        return [(self.spec.input_size,)] * 2

    def output_size(self) -> int:
        return self.spec.size

    def make_weights(self, ctx: CaseContext) -> list[Tensor]:
        return [self._uniform(ctx, -2.0, 2.0, self.spec.span, self.spec.input_size)]

    def sizes(self) -> dict[str, int]:
        return {"in_features": self.spec.input_size}

    def make_state(self, ctx: CaseContext, *leading_shape: int) -> Tensor:
        state = super().make_state(ctx, *leading_shape)
        state[..., 1, :] = 1 + state[..., 1, :].abs()  # a total counts its peak as 1
        return state

    def make_extreme(self, ctx: CaseContext, *inputs: Tensor) -> None:
        _, gate = inputs
        _saturate(ctx, gate)

    def make_nan(self, fused: Tensor) -> None:
        x, _ = self.split(fused)  # not the gates, since a peak may keep a NaN or drop it
        x.fill_(torch.nan)

    def arguments(self, fused: Tensor, positions: Tensor) -> list[Tensor]:
        return [*self.split(fused), positions]

    def formula(self, state: Tensor, *inputs_and_weights: Tensor) -> tuple[Tensor, Tensor]:
        return oracle.gated_pool(state, *inputs_and_weights, size=self.spec.size)
