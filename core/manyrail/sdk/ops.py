"""The contracts that models are written against.

Activations are `[tokens, features]`, in the context's dtype and on its device. Each row is
contiguous, but the row stride may be larger. No op changes its inputs unless its contract says so.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from manyrail.sdk.op import Feature, Op, OpContext

if TYPE_CHECKING:
    from torch import Tensor

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]


@dataclass(frozen=True)
class ClampedSwiglu:
    """A gated activation: `gate * sigmoid(alpha * gate) * (up + up_offset)`.

    First `gate` is clamped to at most `limit`, and `up` to within `limit` of zero. NaN stays NaN.
    """

    alpha: float
    limit: float
    up_offset: float = 1.0
    """Any other value needs the feature `up_offset`."""


@dataclass(frozen=True)
class SquaredRelu:
    """`relu(x) ** 2`, which is never gated: with it, an MLP's `gate_up` is its up projection."""


ActivationSpec = ActivationKind | ClampedSwiglu | SquaredRelu


@dataclass(frozen=True)
class Ungated:
    """The activation of an MLP with no gate, `down(f(up(x)))`: its `gate_up` is its up projection.

    Only `GatedMlp` and `QuantizedGatedMlp` take it. It needs the feature `ungated`.
    """

    kind: ActivationKind


def activation_features(activation: ActivationSpec | Ungated) -> set[Feature]:
    if isinstance(activation, Ungated):
        return {"ungated", *activation_features(activation.kind)}
    if isinstance(activation, ClampedSwiglu):
        return {"clamped_swiglu"} if activation.up_offset == 1 else {"clamped_swiglu", "up_offset"}
    if isinstance(activation, SquaredRelu):
        return {"squared_relu"}
    return {"sigmoid"} if activation == "sigmoid" else set()


@dataclass(frozen=True)
class LinearWeights:
    """A dense linear layer's host tensors: `y = x @ weight.T + bias`.

    A kernel must keep its own copy, in any layout.
    """

    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None = None  # [out_features]


@dataclass(frozen=True)
class NormWeights:
    """The parameters of an RMSNorm (`kind="rms"`) or a LayerNorm (`kind="layer"`).

    `y = x / sqrt(mean(x * x) + eps) * weight + bias`. LayerNorm first subtracts `mean(x)`.
    """

    kind: Literal["rms", "layer"]
    eps: float
    weight: Tensor  # [features]
    bias: Tensor | None = None


class Embedding(Op):
    """Looks up `[tokens]` ids in a `[vocab_size, features]` table."""

    name = "embedding"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None: ...

    @abstractmethod
    def __call__(self, ids: Tensor) -> Tensor: ...


class Linear(Op):
    """A linear layer with dense weights, from `[tokens, in_features]` to its output features."""

    name = "linear"

    @abstractmethod
    def __init__(self, context: OpContext, weights: LinearWeights) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class Norm(Op):
    """Normalizes the last dimension of `[tokens, features]` or `[tokens, heads, features]`."""

    name = "norm"

    @abstractmethod
    def __init__(self, context: OpContext, weights: NormWeights) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class GatedNormSpec:
    """Describes an RMSNorm with a gate, which follows a recurrent layer."""

    group_size: int
    """Each run of so many features is normalized on its own."""
    eps: float
    activation: Literal["silu", "sigmoid"]
    norm_before_gate: bool
    """True is `norm(x) * weight * f(gate)`. False is `norm(x * f(gate)) * weight`."""


class GatedNorm(Op):
    """An RMSNorm and a gate, in float32. `weight` is `[features]`."""

    name = "gated_norm"

    @abstractmethod
    def __init__(self, context: OpContext, spec: GatedNormSpec, weight: Tensor) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        """Both, and the result, are `[tokens, features]`."""


class Activation(Op):
    """An activation function, `f(x)`.

    When `gated`, it computes `f(gate) * up`, where `gate` and `up` are the halves of each row.
    """

    name = "activation"

    @abstractmethod
    def __init__(self, context: OpContext, kind: ActivationSpec, gated: bool) -> None: ...

    @staticmethod
    def required_features(kind: ActivationSpec, gated: bool) -> set[Feature]:
        return activation_features(kind)

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class Rope(Op):
    """NeoX-style rotary position embedding: it rotates each head's pairs `(i, i + head_size / 2)`.

    `table` is the cos/sin cache: `[positions, head_size]` in float32, each row its cosines and then
    its sines. It is already on the device, since layers share it.
    """

    name = "rope"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None: ...

    @abstractmethod
    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns `[tokens, heads, head_size]`. May overwrite `query` and `key`."""


# Fused ops. Where no supplier has one, core composes it of the best kernels for its steps.


class AddNorm(Op):
    """A fused residual add and `Norm`."""

    name = "add_norm"

    @abstractmethod
    def __init__(self, context: OpContext, weights: NormWeights) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `norm(x + residual), x + residual`. May overwrite both inputs."""


class QkNormRope(Op):
    """`Norm` on each query and key head, then `Rope`."""

    name = "qk_norm_rope"

    @abstractmethod
    def __init__(
        self, context: OpContext, query_norm: NormWeights, key_norm: NormWeights, table: Tensor
    ) -> None: ...

    @abstractmethod
    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns `[tokens, heads, head_size]`. May overwrite `query` and `key`."""


class GatedMlp(Op):
    """A whole gated MLP, such as SwiGLU: `down(f(gate(x)) * up(x))`."""

    name = "gated_mlp"

    @abstractmethod
    def __init__(
        self,
        context: OpContext,
        gate_up: LinearWeights,
        down: LinearWeights,
        activation: ActivationSpec | Ungated,
    ) -> None:
        """`gate_up` holds the gate's rows, then the up projection's."""

    @staticmethod
    def required_features(
        gate_up: LinearWeights, down: LinearWeights, activation: ActivationSpec | Ungated
    ) -> set[Feature]:
        return activation_features(activation)

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class BatchedLinear(Op):
    """A `Linear` without bias for each head, as latent attention's up projections need.

    `weight` is `[heads, out_features, in_features]`. It maps `[tokens, heads, in_features]` to
    `[tokens, heads, out_features]`.
    """

    name = "batched_linear"

    @abstractmethod
    def __init__(self, context: OpContext, weight: Tensor) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class TiedEmbedding(Op):
    """An `Embedding` and an LM head over one table, so that a repacked table is held only once."""

    name = "tied_embedding"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None: ...

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """Looks up `[tokens]` ids, as `Embedding` does."""

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """Returns the logits, `x @ table.T`."""
