"""Puts a vision tower's inputs on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk


@dataclass(frozen=True)
class Uploader:
    """`Platform.upload`, to the dtypes that kernels take."""

    platform: sdk.Platform
    dtype: torch.dtype

    def activations(self, values: np.ndarray) -> Tensor:
        (tensor,) = self.platform.upload([np.ascontiguousarray(values, np.float32)])
        return tensor.to(self.dtype)

    def indices(self, values: np.ndarray) -> Tensor:
        (tensor,) = self.platform.upload([self._as_indices(values)])
        return tensor

    def one_sequence(self, num_tokens: int) -> sdk.PackedSequences:
        return self.sequences(np.array([0, num_tokens]))

    def sequences(self, starts: np.ndarray) -> sdk.PackedSequences:
        starts = self._as_indices(starts)
        return sdk.PackedSequences(starts, self.indices(starts))

    def _as_indices(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, self.platform.capabilities.index_dtype)
