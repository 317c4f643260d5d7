"""Large matrices that are cheap to make and to check, since few of their rows differ."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.checkpoints.rows import select_rows, tensors_of
from manyrail_conformance.cases.ops.quant_formats import QuantFormat, exact_inputs
from manyrail_conformance.cases.ops.scale.sizes import (
    MAX_EDGES,
    edge_indices,
    has_own_memory,
    require_huge_copy,
)
from manyrail_conformance.cases.ops.variant import OpSetup, TensorFactory
from manyrail_conformance.harness.memory import sparse_zeros

_NUM_DISTINCT_ROWS = MAX_EDGES
_MAX_FILLED_ELEMENTS = 2**25
_HUGE_VOCAB_SIZE = 2**18 + 64
_HUGE_WIDTH = 2**13


class LargeMatrix:
    """Its rows are those of a small random layer, in random order.

    In a very large one, only the rows at `edge_indices` are, and the rest are zeros in no memory.
    """

    def __init__(
        self,
        factory: TensorFactory,
        quant: QuantFormat | None,
        num_rows: int,
        width: int,
        bias: bool = False,
    ) -> None:
        self._factory = factory
        self._quant = quant
        self._shape = (num_rows, width)
        self._edges = torch.tensor(edge_indices(num_rows))
        self._multiply: Callable[[Tensor], Tensor]
        small: sdk.LinearWeights | sdk.QuantizedWeights
        if quant is None:
            small = factory.linear_weights(_NUM_DISTINCT_ROWS, width, bias)
            self._values = small.weight
            self._multiply = partial(factory.linear_formula, weight=small.weight, bias=small.bias)
        else:
            layer = quant.random_layer(factory, _NUM_DISTINCT_ROWS, width)
            assert isinstance(layer.weights, sdk.QuantizedWeights)
            small = layer.weights
            self._values = layer.dequantized
            self._multiply = layer

        # Row `_filled[i]` is row `_sources[i]` of the small layer.
        if num_rows * width <= _MAX_FILLED_ELEMENTS:
            self._filled = torch.arange(num_rows)
            sources = factory.ctx.rng.integers(_NUM_DISTINCT_ROWS, size=num_rows)
            self._sources = torch.from_numpy(sources)
            self._weights = select_rows(small, self._sources)
        else:
            self._filled = self._edges
            self._sources = torch.arange(len(self._edges))
            tensors = {name: self._spread(rows) for name, rows in tensors_of(small).items()}
            self._weights = replace(small, **tensors)  # type: ignore[arg-type]

    def as_linear(self) -> OpSetup:
        return OpSetup([self._weights], self._activations, self._project)

    def as_lm_head(self) -> OpSetup:
        return OpSetup([self._table], self._activations, self._project, "project")

    def as_embedding(self, method: str) -> OpSetup:
        return OpSetup([self._table], self._token_ids, self._embed, method)

    @property
    def _table(self) -> Tensor | sdk.QuantizedWeights:
        weights = self._weights
        return weights.weight if isinstance(weights, sdk.LinearWeights) else weights

    def _spread(self, rows: Tensor) -> Tensor:
        spread = sparse_zeros((self._shape[0], *rows.shape[1:]), rows.dtype)
        spread[self._filled] = rows[self._sources]
        return spread

    def _activations(self, num_tokens: int) -> list[Tensor]:
        if self._quant:
            return [exact_inputs(self._factory, num_tokens, self._shape[1])]
        return [self._factory.activations(num_tokens, self._shape[1])]

    def _token_ids(self, num_tokens: int) -> list[Tensor]:
        ids = np.resize(self._edges.flip(0).numpy(), num_tokens)
        return [torch.from_numpy(ids).to(self._factory.ctx.index_dtype)]

    def _project(self, _: torch.dtype, x: Tensor) -> Tensor:
        y = x.new_zeros(len(x), self._shape[0])
        y[:, self._filled] = self._multiply(x)[:, self._sources]
        return y

    def _embed(self, dtype: torch.dtype, ids: Tensor) -> Tensor:
        sources = self._sources[torch.searchsorted(self._filled, ids.long())]
        return self._values[sources].to(dtype)


def huge_matrix(factory: TensorFactory) -> LargeMatrix:
    """Its last rows lie beyond 2 GiB and, on a device with its own memory, beyond 2^31 elements."""
    itemsize = factory.weight_dtype.itemsize
    width = _HUGE_WIDTH if has_own_memory(factory.ctx) else _HUGE_WIDTH // itemsize
    require_huge_copy(factory.ctx, _HUGE_VOCAB_SIZE * width, itemsize)
    return LargeMatrix(factory, None, _HUGE_VOCAB_SIZE, width)


def huge_int4_matrix(factory: TensorFactory) -> LargeMatrix:
    """Its last rows lie beyond 2^31 elements and, on a device with its own memory, beyond 2 GiB."""
    width = 2 * _HUGE_WIDTH if has_own_memory(factory.ctx) else _HUGE_WIDTH
    require_huge_copy(factory.ctx, _HUGE_VOCAB_SIZE * width // 2, itemsize=1)
    return LargeMatrix(factory, QuantFormat("int4", 128), _HUGE_VOCAB_SIZE, width)
