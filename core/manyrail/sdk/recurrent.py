"""The contracts for recurrent layers, which keep one state for a sequence, whatever its length.

A state is float32, and so is all arithmetic on it. An invariant kernel gives the same bits wherever
a sequence is cut into steps: storing a state and loading it again must change nothing.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple

from manyrail.sdk.cache import Array, Cache
from manyrail.sdk.op import OpContext

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

NO_STATE = -1
"""In a `StateBatch`, stands for no block."""


class StateBatch(NamedTuple, Generic[Array]):
    """One step's state metadata: where each sequence's state comes from, and where it goes.

    Several sequences may share a source. Targets are distinct, and a source is never a target,
    except that of its sequence's last token if no other sequence has that source.
    Padding is as in `AttentionBatch`, and has `NO_STATE`.
    """

    query_starts: Array
    """`[sequences + 1]`, in the index dtype, as in `AttentionBatch`."""
    sources: Array
    """`[sequences]`, in the index dtype: the block with the state before its first token.

    `NO_STATE` is a state of zeros.
    """
    targets: Array
    """`[tokens]`, in the index dtype: the block for the state after this token, or `NO_STATE`.

    Besides a sequence's last token, those of prefix cache snapshots and of drafts have one. A graph
    is captured with no targets, and replayed with any.
    """


@dataclass(frozen=True)
class StateSpec:
    """Describes one group of recurrent layers. Layers, heads and channels are this rank's alone."""

    num_layers: int
    """The layers in the group."""

    @property
    def cache_dtype(self) -> torch.dtype:
        """Always float32."""
        import torch

        return torch.float32

    @property
    def sliding_window(self) -> None:
        """Always None."""
        return None

    @property
    def block_shape(self) -> tuple[int, ...]:
        """An exported block: one sequence's state, in each of the layers."""
        raise NotImplementedError


class StateCache(Cache):
    """A cache whose block is a state. A step changes no block but its targets.

    Each layer's `load_weights` comes before the first `allocate`. In each step, core calls the
    kernel itself for each layer, which reads the sources and writes the targets.
    """

    spec: StateSpec

    @abstractmethod
    def plan(self, host: StateBatch[np.ndarray], device: StateBatch[Tensor]) -> None:
        """Prepares one step for all layers, on the terms of `PagedCache.plan`."""


@dataclass(frozen=True)
class CausalConvSpec(StateSpec):
    """Describes depthwise convolutions over a sequence's tokens."""

    num_channels: int
    """The features, each of which has a filter of its own."""
    kernel_size: int
    """The taps of a filter. At least 2."""
    activation: Literal["silu"] | None = None
    """The function `f`. None is the identity."""
    dilation: int = 1
    """The tokens from one tap to the next."""

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, (kernel_size - 1) * dilation, num_channels)`: inputs, the oldest first."""
        return (self.num_layers, (self.kernel_size - 1) * self.dilation, self.num_channels)


class CausalConv(StateCache):
    """A depthwise convolution, whose state is the latest inputs. Summing over the taps `i`:

    y[t] = f(bias + sum(weight[:, i] * x[t - (kernel_size - 1 - i) * dilation]))
    """

    name = "causal_conv"
    spec: CausalConvSpec

    @abstractmethod
    def __init__(self, context: OpContext, spec: CausalConvSpec) -> None:
        """Takes the group's description."""
        self.spec = spec

    @abstractmethod
    def load_weights(self, layer: int, weight: Tensor, bias: Tensor) -> None:
        """Takes one layer's parameters.

        Args:
            weight: `[num_channels, kernel_size]`, in float32.
            bias: `[num_channels]`, in float32.
        """

    @abstractmethod
    def __call__(self, layer: int, x: Tensor) -> Tensor:
        """Runs one layer over the planned step.

        Args:
            x: `[tokens, num_channels]`, in the activation dtype.

        Returns:
            `[tokens, num_channels]`, in the activation dtype.
        """


@dataclass(frozen=True)
class GatedDeltaRuleSpec(StateSpec):
    """Describes Gated DeltaNet layers, or with `decays_by_channel`, KDA."""

    num_key_heads: int
    """The heads of queries and keys."""
    num_heads: int
    """Of values. Head `h` reads query and key head `h // (num_heads // num_key_heads)`."""
    key_size: int
    """The features of a query or key head."""
    value_size: int
    """The features of a value head."""
    decays_by_channel: bool = False
    """Whether each of a head's key features has a decay of its own."""
    min_log_decay: float | None = None
    """If set, `log_decay` is `min_log_decay * sigmoid(exp(a_log) * (a + dt_bias))` instead."""

    @property
    def num_decays(self) -> int:
        """Of one head: `key_size` with `decays_by_channel`, and otherwise 1."""
        return self.key_size if self.decays_by_channel else 1

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, num_heads, key_size, value_size)`."""
        return (self.num_layers, self.num_heads, self.key_size, self.value_size)


class GatedDeltaRule(StateCache):
    """Linear attention by the gated delta rule. For each head and token, in turn:

    q = query / sqrt(sum(query * query) + 1e-6)
    k = key / sqrt(sum(key * key) + 1e-6)
    log_decay = -exp(a_log) * softplus(a + dt_bias)
    state = exp(log_decay)[:, None] * state
    state = state + outer(k, sigmoid(b) * (value - k @ state))
    output = q @ state / sqrt(key_size)
    """

    name = "gated_delta_rule"
    spec: GatedDeltaRuleSpec

    @abstractmethod
    def __init__(self, context: OpContext, spec: GatedDeltaRuleSpec) -> None:
        """Takes the group's description."""
        self.spec = spec

    @abstractmethod
    def load_weights(self, layer: int, a_log: Tensor, dt_bias: Tensor) -> None:
        """Takes one layer's parameters.

        Args:
            a_log: `[num_heads]`, in float32.
            dt_bias: `[num_heads, num_decays]`, in float32.
        """

    @abstractmethod
    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, a: Tensor, b: Tensor
    ) -> Tensor:
        """Runs one layer over the planned step.

        Args:
            query: `[tokens, num_key_heads, key_size]`, in the activation dtype.
            key: `[tokens, num_key_heads, key_size]`, in the activation dtype.
            value: `[tokens, num_heads, value_size]`, in the activation dtype.
            a: `[tokens, num_heads, num_decays]`, in the activation dtype.
            b: `[tokens, num_heads]`, in the activation dtype.

        Returns:
            `[tokens, num_heads * value_size]`, in the activation dtype.
        """


@dataclass(frozen=True)
class Mamba2ScanSpec(StateSpec):
    """Describes Mamba2's state-space layers."""

    num_heads: int
    """The heads of `x`."""
    head_size: int
    """The features of each."""
    num_groups: int
    """Head `h` reads `b` and `c` of group `h // (num_heads // num_groups)`."""
    state_size: int
    """The state's values for each feature of `x`."""
    min_step: float = 0.0
    """The lower bound on `step`."""
    max_step: float = float("inf")
    """The upper bound on `step`."""

    @property
    def block_shape(self) -> tuple[int, ...]:
        """`(num_layers, num_heads, head_size, state_size)`."""
        return (self.num_layers, self.num_heads, self.head_size, self.state_size)


class Mamba2Scan(StateCache):
    """Mamba2's selective scan. For each head and token, in turn:

    step = clamp(softplus(dt + dt_bias), min_step, max_step)
    state = exp(-exp(a_log) * step) * state + outer(step * x, b)
    output = state @ c + d * x
    """

    name = "mamba2_scan"
    spec: Mamba2ScanSpec

    @abstractmethod
    def __init__(self, context: OpContext, spec: Mamba2ScanSpec) -> None:
        """Takes the group's description."""
        self.spec = spec

    @abstractmethod
    def load_weights(self, layer: int, a_log: Tensor, dt_bias: Tensor, d: Tensor) -> None:
        """Takes one layer's parameters.

        Args:
            a_log: `[num_heads]`, in float32.
            dt_bias: `[num_heads]`, in float32.
            d: `[num_heads]`, in float32.
        """

    @abstractmethod
    def __call__(self, layer: int, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Runs one layer over the planned step.

        Args:
            x: `[tokens, num_heads, head_size]`, in the activation dtype.
            dt: `[tokens, num_heads]`, in the activation dtype.
            b: `[tokens, num_groups, state_size]`, in the activation dtype.
            c: `[tokens, num_groups, state_size]`, in the activation dtype.

        Returns:
            `[tokens, num_heads * head_size]`, in the activation dtype.
        """
