"""What a model is built from: its description, its parameters, and the platform's ops."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

import torch

from manyrail.checkpoints.description import ModelDescription
from manyrail.checkpoints.projection import Projection, stack
from manyrail.checkpoints.weights import Weights
from manyrail.models.layers import Layers
from manyrail.models.shard import Shard
from manyrail.sdk import NormWeights, OpBuilder, QuantizedWeights


@dataclass(frozen=True)
class Parts:
    model: ModelDescription
    weights: Weights
    build: OpBuilder
    device: torch.device
    shard: Shard = field(default_factory=Shard)
    round_inputs: bool = False
    """As in `QuantizedWeights`."""

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.build, self.device)

    def norm(self, name: str, width: int) -> NormWeights:
        model, weight = self.model, self.weights.take(f"{name}.weight", width)
        if model.norm_offset:  # 16 bits would round most of a small weight away
            weight = weight.float() + model.norm_offset
        bias = self.weights.take(f"{name}.bias", width) if model.norm == "layer" else None
        return NormWeights(model.norm, model.norm_eps, weight, bias)

    def out_of_hidden(
        self, prefix: str, widths: dict[str, int], bias: bool = False, fused: str | None = None
    ) -> list[Projection]:
        """Whole projections of the hidden state. Some families store them as one, named `fused`."""
        hidden = self.model.hidden_size
        if not (fused and self.model.fused_projections):
            return [self.projection(f"{prefix}.{x}", n, hidden, bias) for x, n in widths.items()]
        bounds = [0, *accumulate(widths.values())]
        whole = self.projection(f"{prefix}.{fused}", bounds[-1], hidden, bias)
        return [whole.outputs(slice(*pair)) for pair in pairwise(bounds)]

    def side_by_side(self, wholes: list[Projection]) -> list[Projection]:
        """This rank's share of each one's outputs, stacked into as few layers as can be."""
        return stack([self.shard.split_outputs(whole) for whole in wholes])

    def into_hidden(self, name: str, width: int, bias: bool = False) -> Projection:
        return self.shard.split_inputs(self.projection(name, self.model.hidden_size, width, bias))

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        taken = self.weights.take_projection(name, outputs, inputs)
        if isinstance(taken.weights, QuantizedWeights):
            taken = replace(taken, weights=replace(taken.weights, round_inputs=self.round_inputs))
        return taken.with_bias(self.weights.take(f"{name}.bias", outputs)) if bias else taken
