"""The MLP that takes a tower's features into the language model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.layers.activation import Activation
from manyrail.layers.linear import ColumnParallelLinear, RowParallelLinear
from manyrail.layers.mlp import MlpConfig
from manyrail.layers.sharding import Features

if TYPE_CHECKING:
    from torch import Tensor


class MlpProjector(sdk.Module):
    """`down(f(up(x)))`, with a row for each token."""

    def __init__(self, config: MlpConfig, output_size: int) -> None:
        intermediate = Features(config.intermediate_size)
        self.up_proj = ColumnParallelLinear(config.hidden_size, intermediate, config.bias)
        self.act_fn = Activation(config.activation)
        self.down_proj = RowParallelLinear(intermediate, output_size, config.bias)
        # It has fewer rows than a layer, and runs while none does, so it fits in a layer's room.
        self.up_proj.activation_size = 0

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.up_proj(x)))
