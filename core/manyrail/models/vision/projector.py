"""The MLP that takes a tower's features into the language model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from manyrail import sdk
from manyrail.layers.activation import Activation
from manyrail.layers.linear import ColumnParallelLinear, RowParallelLinear
from manyrail.layers.mlp import MlpConfig
from manyrail.layers.sharding import Features
from manyrail.utils.numbers import ceil_div

if TYPE_CHECKING:
    from torch import Tensor


class MlpProjector(sdk.Module):
    """`down(f(up(x)))`, with a row for each token."""

    def __init__(self, config: MlpConfig, output_size: int, patches_per_token: int) -> None:
        intermediate = Features(config.intermediate_size)
        self.up_proj = ColumnParallelLinear(config.hidden_size, intermediate, config.bias)
        self.act_fn = Activation(config.activation)
        self.down_proj = RowParallelLinear(intermediate, output_size, config.bias)
        # A tower's activations are counted by the patch.
        self.up_proj.activation_size = ceil_div(self.up_proj.activation_size, patches_per_token)
        self.activation_size = ceil_div(config.hidden_size + 2 * output_size, patches_per_token)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.up_proj(x)))
