"""The model's ops in plain torch.

torch picks its summation order by shape, so only those that sum nothing are invariant.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from manyrail import sdk
from manyrail.reference.matmul import linear

_ACTIVATIONS: dict[sdk.ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def _place(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A dense copy on the device: the original may be a view of a mapped file."""
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).to(device)


class Embedding(sdk.Embedding):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._table = _place(table, context.device, table.dtype)
        self._dtype = context.dtype

    def __call__(self, ids: Tensor) -> Tensor:
        return self._table.index_select(0, ids).to(self._dtype)


class Linear(sdk.Linear):
    capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        place = partial(_place, device=context.device, dtype=context.dtype)
        self._weight = place(weights.weight)
        self._bias = None if weights.bias is None else place(weights.bias)

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)


class Norm(sdk.Norm):
    capturable = True

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        place = partial(_place, device=context.device, dtype=torch.float32)
        self._centred, self._eps = weights.kind == "layer", weights.eps
        self._weight = place(weights.weight)
        self._bias = None if weights.bias is None else place(weights.bias)

    def __call__(self, x: Tensor) -> Tensor:
        y = x.float()
        if self._centred:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self._eps) * self._weight
        return (y if self._bias is None else y + self._bias).to(x.dtype)


class Activation(sdk.Activation):
    capturable = True

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationKind, gated: bool) -> None:
        self._function, self._gated = _ACTIVATIONS[kind], gated

    def __call__(self, x: Tensor) -> Tensor:
        if not self._gated:
            return self._function(x)
        gate, up = x.chunk(2, dim=-1)
        return self._function(gate) * up


class Rope(sdk.Rope):
    invariant = capturable = True

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._table = table

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self._table.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.float().chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

        return rotate(query), rotate(key)
