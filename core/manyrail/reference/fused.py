"""Fallbacks for the fused ops, composed of the best kernels for their unfused steps.

They add no rounding that could depend on the batch, so they declare themselves invariant and
capturable. Each kernel that they build makes its own declaration.
"""

import torch
from torch import Tensor

from manyrail import sdk


class AddNorm(sdk.AddNorm):
    """An add, then `Norm`."""

    invariant = True
    capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = context.build(sdk.Norm, weights)

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = x + residual
        return self._norm(residual), residual


class QkNormRope(sdk.QkNormRope):
    """Two `Norm` kernels, then `Rope`."""

    invariant = True
    capturable = True

    def __init__(
        self,
        context: sdk.OpContext,
        query_norm: sdk.NormWeights,
        key_norm: sdk.NormWeights,
        table: Tensor,
    ) -> None:
        self._query_norm = context.build(sdk.Norm, query_norm)
        self._key_norm = context.build(sdk.Norm, key_norm)
        self._rope = context.build(sdk.Rope, table)

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rope(self._query_norm(query), self._key_norm(key), positions)


class GatedMlp(sdk.GatedMlp):
    """`Linear`, `Activation`, `Linear`."""

    invariant = True
    capturable = True

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: sdk.LinearWeights,
        down: sdk.LinearWeights,
        activation: sdk.ActivationSpec | sdk.Ungated,
    ) -> None:
        self._gate_up = context.build(sdk.Linear, gate_up)
        self._activation = _build_activation(context, activation)
        self._down = context.build(sdk.Linear, down)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activation(self._gate_up(x)))


class QuantizedGatedMlp(sdk.QuantizedGatedMlp):
    """`QuantizedLinear`, `Activation`, `QuantizedLinear`."""

    invariant = True
    capturable = True

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: sdk.QuantizedWeights,
        down: sdk.QuantizedWeights,
        activation: sdk.ActivationSpec | sdk.Ungated,
    ) -> None:
        self._gate_up = context.build(sdk.QuantizedLinear, gate_up)
        self._activation = _build_activation(context, activation)
        self._down = context.build(sdk.QuantizedLinear, down)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activation(self._gate_up(x)))


class BatchedLinear(sdk.BatchedLinear):
    """A `Linear` for each head."""

    invariant = True
    capturable = True

    def __init__(self, context: sdk.OpContext, weight: Tensor) -> None:
        self._heads = [context.build(sdk.Linear, sdk.LinearWeights(head)) for head in weight]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.stack([linear(x[:, head]) for head, linear in enumerate(self._heads)], dim=1)


class TiedEmbedding(sdk.TiedEmbedding):
    """An `Embedding` and a `Linear`, each with its own copy of the table."""

    invariant = True
    capturable = True

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._embedding = context.build(sdk.Embedding, table)
        self._lm_head = context.build(sdk.Linear, sdk.LinearWeights(table))

    def embed(self, ids: Tensor) -> Tensor:
        return self._embedding(ids)

    def project(self, x: Tensor) -> Tensor:
        return self._lm_head(x)


def _build_activation(
    context: sdk.OpContext, activation: sdk.ActivationSpec | sdk.Ungated
) -> sdk.Activation:
    """The step between an MLP's two projections."""
    if isinstance(activation, sdk.Ungated):
        return context.build(sdk.Activation, activation.kind, gated=False)
    gated = not isinstance(activation, sdk.SquaredRelu)
    return context.build(sdk.Activation, activation, gated=gated)
