"""The layers between a pooled vector and a pooling model's output."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from manyrail import sdk
from manyrail.checkpoints.sentence_modules import DenseActivation
from manyrail.layers.activation import Activation
from manyrail.sdk.model import PoolingHead

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.decoder import Decoder
    from manyrail.layers.runtime.builder import LayerBuilder


class Dense(sdk.Module):
    """A linear layer and any activation, which every rank holds whole and unquantized."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        activation: DenseActivation = None,
    ) -> None:
        self.input_size = input_size
        self.output_size = output_size
        self.bias = bias
        self.activation = activation

    def load(self, builder: LayerBuilder, path: str) -> None:
        weight = builder.weights.load(f"{path}.weight", self.output_size, self.input_size)
        bias = builder.weights.load(f"{path}.bias", self.output_size) if self.bias else None
        self._linear = builder.dense_linear(weight, bias)
        self._activate: Callable[[Tensor], Tensor] = lambda x: x
        if self.activation == "tanh":
            soft_cap = builder.soft_cap
            self._activate = lambda x: soft_cap(x, 1.0).to(x.dtype)
        elif self.activation is not None:
            self._activate = act_fn = Activation(self.activation)
            act_fn.load(builder, path)

    def __call__(self, x: Tensor) -> Tensor:
        return self._activate(self._linear(x))


class LogitScore(sdk.Module):
    """A language model's logit for one token, less any other's: one row of a linear layer."""

    def __init__(self, decoder: Decoder, true_token_id: int, false_token_id: int | None) -> None:
        self.shape = (decoder.vocab_size, decoder.hidden_size)
        self.is_tied = decoder.tie_word_embeddings
        self.true_token_id = true_token_id
        self.false_token_id = false_token_id

    def load(self, builder: LayerBuilder, path: str) -> None:
        if self.is_tied and not builder.weights.has(f"{path}.weight"):
            path = "embed_tokens"
        table = builder.weights.load(f"{path}.weight", *self.shape)
        row = table[self.true_token_id].float().clone()  # a view would keep the table alive
        if self.false_token_id is not None:
            row -= table[self.false_token_id]
        self._linear = builder.dense_linear(row[None])

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x)


class Truncate(sdk.Module):
    """Keeps the first features, as a Matryoshka embedding allows."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(self, x: Tensor) -> Tensor:
        return x[:, : self.size].contiguous()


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
