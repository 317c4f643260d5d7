"""A layer's MLP: one for every token, or a mixture of experts."""

from torch import Tensor

from manyrail import sdk
from manyrail.checkpoints.description import Mixture
from manyrail.models.layers import Layer
from manyrail.models.parts import Parts


def dense_mlp(parts: Parts, prefix: str) -> Layer:
    model, width = parts.model, parts.model.intermediate_size
    widths = dict.fromkeys(["gate_proj", "up_proj"] if model.gated_mlp else ["up_proj"], width)
    up = parts.side_by_side(parts.out_of_hidden(prefix, widths, model.mlp_bias, "gate_up_proj"))
    down = parts.into_hidden(f"{prefix}.down_proj", width, model.mlp_bias)
    return parts.layers.mlp(up, down, model.activation, model.gated_mlp)


class SparseMlp:
    """Every rank routes alike, and holds its share of each expert's width."""

    def __init__(self, parts: Parts, prefix: str, mixture: Mixture) -> None:
        router = parts.projection(f"{prefix}.gate", mixture.count, parts.model.hidden_size)
        self.score = parts.layers.linear([router])
        self.route = parts.build(sdk.Route, mixture.top_k, mixture.renormalize)
        gate, up, down = mixture.projections
        widths = dict.fromkeys([gate, up], mixture.width)
        experts = [f"{prefix}.experts.{index}" for index in range(mixture.count)]
        self.experts = parts.layers.experts(
            [parts.side_by_side(parts.out_of_hidden(expert, widths)) for expert in experts],
            [parts.into_hidden(f"{expert}.{down}", mixture.width) for expert in experts],
            parts.model.activation,
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x, *self.route(self.score(x)))
