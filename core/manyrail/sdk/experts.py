"""The mixture-of-experts contracts. Kernels drop no token, and never synchronize the device."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from manyrail.sdk.op import Feature, Op, OpContext
from manyrail.sdk.ops import ActivationSpec, LinearWeights, activation_features
from manyrail.sdk.quantized import QuantizedWeights, layout_features

if TYPE_CHECKING:
    from torch import Tensor

WeightsT = TypeVar("WeightsT", LinearWeights, QuantizedWeights)


class Route(Op):
    """Selects each token's `top_k` experts by the router's logits. Ties go to the lowest id.

    Their weights are the softmax over all experts or, with `renormalize`, over those chosen.
    """

    name = "route"

    @abstractmethod
    def __init__(self, context: OpContext, top_k: int, renormalize: bool) -> None:
        """Takes the number of experts for each token, and how to weigh them."""

    @abstractmethod
    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Routes each token. Even a row with NaN gets ids that are valid and distinct.

        Args:
            logits: `[tokens, experts]`, in the activation dtype.

        Returns:
            The experts' ids in the index dtype, ascending, and their weights in float32. Both are
            contiguous `[tokens, top_k]`.
        """


@dataclass(frozen=True)
class GroupedRouteSpec:
    """How `GroupedRoute` selects and weighs experts."""

    top_k: int
    """The routed experts for each token."""
    num_groups: int = 1
    """The experts form this many groups of equal size and consecutive ids."""
    top_groups: int = 1
    """A token's experts come from this many groups, which hold at least `top_k` of them."""
    renormalize: bool = True
    """Whether a token's weights are divided by their sum."""
    scale: float = 1.0
    """Multiplies the routed experts' weights, last."""
    num_shared_experts: int = 0
    """Experts that every token uses, with a weight of 1. Their ids follow the routed ones."""
    score: Literal["sigmoid", "sqrt_softplus"] = "sigmoid"
    """The second, `sqrt(log(1 + exp(logit)))`, needs the feature of its name."""


class GroupedRoute(Op):
    """Routing with a selection bias, within each token's best groups of experts.

    An expert's score is `spec.score` of its logit, in float32. They rank by `score + bias`, and
    groups by the sum of their two best. Ties go to the lowest id. The weights are the selected
    scores, without the bias; with `renormalize`, divided by their sum plus 1e-20; times `scale`.
    """

    name = "grouped_route"

    @abstractmethod
    def __init__(self, context: OpContext, spec: GroupedRouteSpec, bias: Tensor) -> None:
        """Takes the selection bias.

        Args:
            bias: `[experts]`, in float32. It has no entry for a shared expert.
        """

    @staticmethod
    def required_features(spec: GroupedRouteSpec, bias: Tensor) -> set[Feature]:
        return set() if spec.score == "sigmoid" else {spec.score}

    @abstractmethod
    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Routes each token, on the terms of `Route`.

        Args:
            logits: `[tokens, experts]`, in the activation dtype.

        Returns:
            The experts' ids in the index dtype, ascending, and their weights in float32. Both are
            contiguous `[tokens, top_k + num_shared_experts]`.
        """


class ExpertsBase(Op, Generic[WeightsT]):
    """Fused experts: one `GatedMlp` for each."""

    @abstractmethod
    def __init__(
        self,
        context: OpContext,
        gate_up: Sequence[WeightsT],
        down: Sequence[WeightsT],
        activation: ActivationSpec,
    ) -> None:
        """Takes each expert's projections, by id. Their rows are as in `GatedMlp`.

        All experts have one shape and dtype. With the feature `expert_bias`, every `gate_up` may
        have a bias, and so may every `down`.
        """

    @staticmethod
    def required_features(
        gate_up: Sequence[WeightsT], down: Sequence[WeightsT], activation: ActivationSpec
    ) -> set[Feature]:
        features = activation_features(activation)
        for weights in (gate_up[0], down[0]):
            features |= layout_features(weights)
            if weights.bias is not None:
                features.add("expert_bias")
        return features

    @abstractmethod
    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Sums each token's experts' outputs, times their weights, in the order of `ids`.

        Args:
            x: `[tokens, features]`, in the activation dtype.
            ids: `[tokens, top_k]`, in the index dtype, from a router: distinct and ascending.
            weights: Contiguous `[tokens, top_k]`, in float32.

        Returns:
            `[tokens, features]`, in the activation dtype.
        """


class Experts(ExpertsBase[LinearWeights]):
    """Fused experts with dense weights: a `GatedMlp` for each."""

    name = "experts"


class QuantizedExperts(ExpertsBase[QuantizedWeights]):
    """Fused experts with quantized weights.

    `gate_up` and `down` may differ in layout and group size, but not from expert to expert. The
    experts of one projection all have factored scales, or none has.
    """

    name = "quantized_experts"
