"""Weights that have their shapes and formats but no values, to size a model without loading it."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.rows import tensors_of
from manyrail.checkpoints.weights import Weights

_EXPERT_INDEX = re.compile(r"(?<=experts\.)\d+")


class WeightShapes(Weights):
    """Every projection is on torch's meta device. The few other parameters are `dummy`'s."""

    def __init__(self, dummy: Weights) -> None:
        self._dummy = dummy
        self._sample_rows: dict[tuple[str, int], Projection] = {}
        self.dtype = dummy.dtype
        self.quantization = dummy.quantization

    def has(self, name: str) -> bool:
        return self._dummy.has(name)

    def load(self, name: str, *shape: int) -> Tensor:
        return self._dummy.load(name, *shape)

    def load_integers(self, name: str, *shape: int, limit: int) -> Tensor:
        return self._dummy.load_integers(name, *shape, limit=limit)

    def load_projection(self, module: str, output_size: int, input_size: int) -> Projection:
        """One row shows the format, and a layer's experts all have the same."""
        key = (_EXPERT_INDEX.sub("", module), input_size)
        if key not in self._sample_rows:
            self._sample_rows[key] = self._dummy.load_projection(module, 1, input_size)
        row = self._sample_rows[key].read()
        tensors = {
            name: torch.empty(output_size, *tensor.shape[1:], dtype=tensor.dtype, device="meta")
            for name, tensor in tensors_of(row).items()
        }
        return Projection(replace(row, **tensors))  # type: ignore[arg-type]
