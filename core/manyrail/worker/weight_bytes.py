"""Counts the bytes of the weights that a model's kernels are given."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from manyrail import sdk


class WeightByteCounter:
    """Wraps an `OpBuilder`, and adds up the weights that pass through it."""

    def __init__(self, build: sdk.OpBuilder) -> None:
        self._build = build
        self.total_bytes = 0

    def __call__(self, contract: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_rope = contract in (sdk.Rope, sdk.QkNormRope)  # its table is no parameter
        self.total_bytes += _weight_bytes(args[:-1] if is_rope else args)
        return self._build(contract, *args, **kwargs)


def _weight_bytes(value: object) -> int:
    match value:
        case Tensor():
            return value.nbytes
        case sdk.LinearWeights() | sdk.QuantizedWeights() | sdk.NormWeights():
            return sum(map(_weight_bytes, vars(value).values()))
        case sdk.StreamedWeights():
            return value.output_size * _weight_bytes(value.template) + _weight_bytes(value.bias)
        case list() | tuple():
            return sum(map(_weight_bytes, value))
    return 0
