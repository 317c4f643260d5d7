"""Packs a step's many small arrays, so that they reach the device in one copy."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is aligned otherwise


def upload_packed(arrays: Sequence[np.ndarray], device: torch.device, pinned: bool) -> list[Tensor]:
    """Returns at once if `pinned`: torch keeps pinned memory until its copy has finished."""
    starts = [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]
    staging = host_buffer([starts.pop()], torch.uint8, pinned)
    packed = staging.numpy()  # filled by numpy, whose calls cost a fraction of torch's
    for start, array in zip(starts, arrays, strict=True):
        np.ndarray(array.shape, array.dtype, packed, start)[...] = array
    buffer = staging.to(device, non_blocking=pinned)
    return [
        buffer[start : start + array.nbytes].view(_torch_dtype(array.dtype)).view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]


def host_buffer(shape: Sequence[int], dtype: torch.dtype, pinned: bool) -> Tensor:
    """On the host even where the user has made the GPU torch's default device."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
