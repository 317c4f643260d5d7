"""The contracts of a mixture of experts. No token is dropped, and nothing waits for the device."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from manyrail.sdk.op import Op, OpContext
from manyrail.sdk.ops import ActivationKind, LinearWeights
from manyrail.sdk.quantized import QuantizedWeights

if TYPE_CHECKING:
    from torch import Tensor

Weights = TypeVar("Weights")


class Route(Op):
    """Chooses each token's `top_k` experts by their logits. Ties go to the lowest id.

    Their weights are the softmax over all experts or, with `renormalize`, over those chosen.
    """

    name = "route"

    @abstractmethod
    def __init__(self, context: OpContext, top_k: int, renormalize: bool) -> None: ...

    @abstractmethod
    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From `[tokens, experts]` to ids in the index dtype, and weights in float32.

        Both are `[tokens, top_k]`, in ascending order of id. Even a row with NaN gets ids that
        exist and are distinct.
        """


class Mixture(Op, Generic[Weights]):
    """One gated MLP for each expert, all of one shape and type, and without biases."""

    @abstractmethod
    def __init__(
        self,
        context: OpContext,
        gate_up: Sequence[Weights],
        down: Sequence[Weights],
        activation: ActivationKind,
    ) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Takes what `Route` returns. Sums each token's weighted experts in the order of `ids`."""


class Experts(Mixture[LinearWeights]):
    name = "experts"


class QuantizedExperts(Mixture[QuantizedWeights]):
    """`gate_up` and `down` may differ in layout and group size, but not from expert to expert."""

    name = "quantized_experts"
