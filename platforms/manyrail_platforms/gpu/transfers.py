"""Packs a step's many small arrays, so that they reach the device in one copy."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from manyrail_kernels_triton.launch import ceil_div

_ALIGNMENT = 16  # bytes; Triton recompiles a kernel for a pointer that is not so aligned


def upload_packed(arrays: Sequence[np.ndarray], device: torch.device, pinned: bool) -> list[Tensor]:
    """Copies the arrays to the device through one staging buffer, and returns views of the copy.

    If `pinned`, the copy is asynchronous: torch keeps pinned memory alive until it has finished.
    """
    starts = []
    num_bytes = 0
    for array in arrays:
        starts.append(num_bytes)
        num_bytes += ceil_div(array.nbytes, _ALIGNMENT) * _ALIGNMENT
    staging = host_buffer([num_bytes], torch.uint8, pinned)
    packed = staging.numpy()  # filled by numpy, whose calls cost a fraction of torch's
    for start, array in zip(starts, arrays, strict=True):
        np.ndarray(array.shape, array.dtype, packed, start)[...] = array
    buffer = staging.to(device, non_blocking=pinned)

    typed_buffers: dict[np.dtype, Tensor] = {}
    tensors = []
    for start, array in zip(starts, arrays, strict=True):
        if array.dtype not in typed_buffers:
            typed_buffers[array.dtype] = buffer.view(_torch_dtype(array.dtype))
        first = start // array.itemsize
        tensor = typed_buffers[array.dtype][first : first + array.size]
        tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))
    return tensors


def host_buffer(shape: Sequence[int], dtype: torch.dtype, pinned: bool) -> Tensor:
    """An uninitialized host tensor, even if torch's default device is the GPU."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
