"""The contracts that models are written against.

A fused op that no supplier has is composed of the best kernels for its steps.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from manyrail.sdk.op import Feature, Op, OpContext

if TYPE_CHECKING:
    from torch import Tensor

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]
"""An elementwise function, `f(x)`.

- `silu`: `x * sigmoid(x)`
- `gelu`: `x / 2 * (1 + erf(x / sqrt(2)))`
- `gelu_tanh`: `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`
- `relu`: `max(x, 0)`
- `sigmoid`: `1 / (1 + exp(-x))`. It needs the feature of its name.
"""


@dataclass(frozen=True)
class ClampedSwiglu:
    """A gated activation: `gate * sigmoid(alpha * gate) * (up + up_offset)`.

    First `gate` is clamped to at most `limit`, and `up` to within `limit` of zero. NaN stays NaN.

    It is always gated, and needs the feature `clamped_swiglu`.
    """

    alpha: float
    """Multiplies the gate inside the sigmoid."""
    limit: float
    """The bound of both clamps."""
    up_offset: float = 1.0
    """Any other value needs the feature `up_offset`."""


@dataclass(frozen=True)
class SquaredRelu:
    """`relu(x) ** 2`, which is never gated: with it, an MLP's `gate_up` is its up projection.

    It needs the feature `squared_relu`.
    """


ActivationSpec = ActivationKind | ClampedSwiglu | SquaredRelu
"""Any activation function."""


@dataclass(frozen=True)
class Ungated:
    """The activation of an MLP with no gate, `down(f(up(x)))`: its `gate_up` is its up projection.

    Only `GatedMlp` and `QuantizedGatedMlp` take it. It needs the feature `ungated`.
    """

    kind: ActivationKind
    """The function `f`."""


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

    weight: Tensor
    """`[out_features, in_features]`, in a weight dtype."""
    bias: Tensor | None = None
    """`[out_features]`, in a weight dtype."""


@dataclass(frozen=True)
class NormWeights:
    """The parameters of an RMSNorm (`kind="rms"`) or a LayerNorm (`kind="layer"`).

    `y = x / sqrt(mean(x * x) + eps) * weight + bias`. LayerNorm first subtracts `mean(x)`.
    """

    kind: Literal["rms", "layer"]
    """Which of the two it is."""
    eps: float
    """Added to the mean square, under the root."""
    weight: Tensor
    """`[features]`, in a weight dtype. It is the whole factor, even if the checkpoint stores it
    less 1.
    """
    bias: Tensor | None = None
    """`[features]`, in a weight dtype."""


class Embedding(Op):
    """Looks up the rows of a table."""

    name = "embedding"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None:
        """Takes the table.

        Args:
            table: `[vocab_size, features]`, in a weight dtype.
        """

    @abstractmethod
    def __call__(self, ids: Tensor) -> Tensor:
        """Computes `table[ids]`.

        Args:
            ids: `[tokens]`, in the index dtype. Each is a row of the table.

        Returns:
            `[tokens, features]`, in the activation dtype.
        """


class Linear(Op):
    """A linear layer with dense weights. An untied LM head is one too."""

    name = "linear"

    @abstractmethod
    def __init__(self, context: OpContext, weights: LinearWeights) -> None:
        """Takes the weights, and packs its own copy."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Computes `x @ weight.T + bias`.

        Args:
            x: `[tokens, in_features]`, in the activation dtype.

        Returns:
            `[tokens, out_features]`, in the activation dtype.
        """


class Norm(Op):
    """An RMSNorm or a LayerNorm of the last dimension."""

    name = "norm"

    @abstractmethod
    def __init__(self, context: OpContext, weights: NormWeights) -> None:
        """Takes the parameters, which all heads share."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Computes the formula of `NormWeights`.

        Args:
            x: `[tokens, features]` or `[tokens, heads, features]`, in the activation dtype.

        Returns:
            The shape of `x`, in the activation dtype.
        """


@dataclass(frozen=True)
class GatedNormSpec:
    """Describes an RMSNorm with a gate, which follows a recurrent layer."""

    group_size: int
    """Each run of so many features is normalized on its own."""
    eps: float
    """Added to each group's mean square, under the root."""
    activation: Literal["silu", "sigmoid"]
    """The gate's function, `f`."""
    norm_before_gate: bool
    """True is `norm(x) * weight * f(gate)`. False is `norm(x * f(gate)) * weight`."""


class GatedNorm(Op):
    """An RMSNorm of each group of features, and a gate, computed in float32."""

    name = "gated_norm"

    @abstractmethod
    def __init__(self, context: OpContext, spec: GatedNormSpec, weight: Tensor) -> None:
        """Takes the parameters.

        Args:
            weight: `[features]`, in a weight dtype. `features` is a multiple of `group_size`.
        """

    @abstractmethod
    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        """Computes the formula that `GatedNormSpec.norm_before_gate` selects.

        Args:
            x: `[tokens, features]`, in the activation dtype.
            gate: `[tokens, features]`, in the activation dtype.

        Returns:
            `[tokens, features]`, in the activation dtype.
        """


class Activation(Op):
    """An activation function, with or without a gate."""

    name = "activation"

    @abstractmethod
    def __init__(self, context: OpContext, kind: ActivationSpec, gated: bool) -> None:
        """Takes the function, `f`, and whether it is gated."""

    @staticmethod
    def required_features(kind: ActivationSpec, gated: bool) -> set[Feature]:
        return activation_features(kind)

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Computes `f(x)`, or if gated `f(gate) * up`.

        Args:
            x: `[tokens, features]`, in the activation dtype. If gated it is
                `[tokens, 2 * features]`, and each row is `gate` and then `up`.

        Returns:
            `[tokens, features]`, in the activation dtype.
        """


class Rope(Op):
    """NeoX-style rotary position embedding. With `x1` and `x2` as the halves of a head:

        y1 = x1 * cos - x2 * sin
        y2 = x2 * cos + x1 * sin

    Core reduces scaled, partial and interleaved RoPE to this, by the table's values and the order
    of a head's features.
    """

    name = "rope"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None:
        """Takes the cos/sin cache.

        Args:
            table: `[positions, head_size]`, in float32: each position's cosines, and then its
                sines. It is already on the device. Layers share it, so keep it without a copy.
        """

    @abstractmethod
    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates each head by the table's row for its token. May overwrite `query` and `key`.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.
            key: `[tokens, num_kv_heads, head_size]`, in the activation dtype.
            positions: `[tokens]`, in the index dtype, in any order.

        Returns:
            The rotated query and key, each in the shape of its input and the activation dtype.
        """


# Fused ops. Where no supplier has one, core composes it of the best kernels for its steps.


class AddNorm(Op):
    """A fused residual add and `Norm`."""

    name = "add_norm"

    @abstractmethod
    def __init__(self, context: OpContext, weights: NormWeights) -> None:
        """Takes the parameters of the `Norm`."""

    @abstractmethod
    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Computes `norm(x + residual), x + residual`. May overwrite both inputs.

        Args:
            x: `[tokens, features]`, in the activation dtype.
            residual: `[tokens, features]`, in the activation dtype.

        Returns:
            The norm and the sum, each `[tokens, features]` in the activation dtype.
        """


class QkNormRope(Op):
    """A fused `Norm` on each query and key head, and then `Rope`."""

    name = "qk_norm_rope"

    @abstractmethod
    def __init__(
        self, context: OpContext, query_norm: NormWeights, key_norm: NormWeights, table: Tensor
    ) -> None:
        """Takes two norms of `head_size` features, and the table of `Rope`.

        Args:
            table: `[positions, head_size]`, in float32 and already on the device.
        """

    @abstractmethod
    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Normalizes and rotates each head. May overwrite `query` and `key`.

        Args:
            query: `[tokens, num_heads, head_size]`, in the activation dtype.
            key: `[tokens, num_kv_heads, head_size]`, in the activation dtype.
            positions: `[tokens]`, in the index dtype.

        Returns:
            The new query and key, each in the shape of its input and the activation dtype.
        """


class GatedMlp(Op):
    """A fused gated MLP, such as SwiGLU."""

    name = "gated_mlp"

    @abstractmethod
    def __init__(
        self,
        context: OpContext,
        gate_up: LinearWeights,
        down: LinearWeights,
        activation: ActivationSpec | Ungated,
    ) -> None:
        """Takes both projections, either of which may have a bias.

        Args:
            gate_up: `[2 * intermediate_size, features]`: the gate's rows, then the up projection's.
                With `Ungated` or `SquaredRelu` it has only the second half.
            down: `[features, intermediate_size]`.
        """

    @staticmethod
    def required_features(
        gate_up: LinearWeights, down: LinearWeights, activation: ActivationSpec | Ungated
    ) -> set[Feature]:
        return activation_features(activation)

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Computes `down(f(gate(x)) * up(x))`, or without a gate `down(f(up(x)))`.

        Args:
            x: `[tokens, features]`, in the activation dtype.

        Returns:
            `[tokens, features]`, in the activation dtype.
        """


class BatchedLinear(Op):
    """A `Linear` without bias for each head, as latent attention's up projections need."""

    name = "batched_linear"

    @abstractmethod
    def __init__(self, context: OpContext, weight: Tensor) -> None:
        """Takes each head's matrix.

        Args:
            weight: `[heads, out_features, in_features]`, in a weight dtype.
        """

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """Computes `x[:, h] @ weight[h].T` for each head `h`.

        Args:
            x: `[tokens, heads, in_features]`, in the activation dtype.

        Returns:
            `[tokens, heads, out_features]`, in the activation dtype.
        """


class TiedEmbedding(Op):
    """An `Embedding` and an LM head over one table, so that a repacked table is held only once."""

    name = "tied_embedding"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None:
        """Takes the table.

        Args:
            table: `[vocab_size, features]`, in a weight dtype.
        """

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor:
        """Computes `table[ids]`.

        Args:
            ids: `[tokens]`, in the index dtype.

        Returns:
            `[tokens, features]`, in the activation dtype.
        """

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """Computes the logits, `x @ table.T`.

        Args:
            x: `[tokens, features]`, in the activation dtype.

        Returns:
            `[tokens, vocab_size]`, in the activation dtype.
        """
