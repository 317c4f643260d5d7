"""The contracts that models are written against.

Activations are `[tokens, features]`, in the context's dtype and on its device. Rows are dense, but
may be a view into wider rows. No op changes its inputs unless its contract says so.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from manyrail.sdk.op import Op, OpContext

if TYPE_CHECKING:
    from torch import Tensor

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class LinearWeights:
    """`y = x @ weight.T + bias`. Kernels keep a copy, in any layout that they like."""

    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None = None  # [out_features]


@dataclass(frozen=True)
class NormWeights:
    """`y = x / sqrt(mean(x * x) + eps) * weight + bias`; `layer` first subtracts `mean(x)`."""

    kind: Literal["rms", "layer"]
    eps: float
    weight: Tensor  # [features]
    bias: Tensor | None = None


class Embedding(Op):
    """Looks up rows of a `[vocab_size, features]` table."""

    name = "embedding"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None: ...

    @abstractmethod
    def __call__(self, ids: Tensor) -> Tensor: ...


class Linear(Op):
    """A dense layer."""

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


class Activation(Op):
    """`f(x)`; when `gated`, `f(gate) * up`, where those are the two halves of each row."""

    name = "activation"

    @abstractmethod
    def __init__(self, context: OpContext, kind: ActivationKind, gated: bool) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class Rope(Op):
    """Rotates each head's pairs `(i, i + head_size / 2)` by the angles of the token's position.

    `table` is `[positions, head_size]` in float32, each row its cosines and then its sines. It is
    already on the device, since every layer shares it.
    """

    name = "rope"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None: ...

    @abstractmethod
    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns `[tokens, heads, head_size]`. May overwrite `query` and `key`."""


# Fused ops. Where no supplier has one, it is put together from the best kernels for its parts.


class AddNorm(Op):
    """Adds to the residual stream, then applies `Norm`."""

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
        """As `Rope`."""


class GatedMlp(Op):
    """`down(f(gate(x)) * up(x))`."""

    name = "gated_mlp"

    @abstractmethod
    def __init__(
        self,
        context: OpContext,
        gate_up: LinearWeights,
        down: LinearWeights,
        activation: ActivationKind,
    ) -> None:
        """`gate_up` holds the gate's rows, then the up projection's."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...


class TiedEmbedding(Op):
    """An `Embedding` and a `Linear` over one table, so that a packed table is held only once."""

    name = "tied_embedding"

    @abstractmethod
    def __init__(self, context: OpContext, table: Tensor) -> None: ...

    @abstractmethod
    def embed(self, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def project(self, x: Tensor) -> Tensor: ...
