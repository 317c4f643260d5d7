"""The layers between a pooled vector and a pooling model's output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from manyrail import sdk
from manyrail.layers.activation import Activation
from manyrail.sdk.model import PoolingHead

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder


class Dense(sdk.Module):
    """A linear layer and any activation, which every rank holds whole."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        activation: sdk.ActivationKind | Literal["tanh"] | None = None,
    ) -> None:
        self.input_size = input_size
        self.output_size = output_size
        self.bias = bias
        self.activation = activation

    def load(self, builder: LayerBuilder, path: str) -> None:
        weights = builder.load_linear(path, self.output_size, self.input_size, self.bias)
        self._linear = builder.ops.linear([weights])
        self._activate: Callable[[Tensor], Tensor] = lambda x: x
        if self.activation == "tanh":
            soft_cap = builder.soft_cap
            self._activate = lambda x: soft_cap(x, 1.0).to(x.dtype)
        elif self.activation is not None:
            self._activate = act_fn = Activation(self.activation)
            act_fn.load(builder, path)

    def __call__(self, x: Tensor) -> Tensor:
        return self._activate(self._linear(x))


class SequentialHead(PoolingHead):
    """Applies its layers in turn. Each is loaded from the path that it is given under."""

    def __init__(self, layers: Mapping[str, Any]) -> None:
        self._layers = layers

    def load(self, builder: LayerBuilder, path: str) -> None:
        for layer_path, layer in self._layers.items():
            layer.load(builder, layer_path)

    def forward(self, pooled: Tensor) -> Tensor:
        for layer in self._layers.values():
            pooled = layer(pooled)
        return pooled
