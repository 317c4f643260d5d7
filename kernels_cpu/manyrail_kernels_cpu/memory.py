"""Allocators on anonymous memory maps: pages are committed on first use, and freed on release."""

import ctypes
import math
import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from manyrail_kernels_cpu.arithmetic import round_up

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64
_LIBC = ctypes.CDLL(None)


def mmap_tensor(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """A tensor of zeros that costs nothing until it is written."""
    num_bytes = math.prod(shape) * dtype.itemsize
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    tensor = torch.frombuffer(memory, dtype=dtype).view(shape)
    if huge_pages:
        request_huge_pages(tensor)
    return tensor


def request_huge_pages(tensor: Tensor) -> None:
    """Asks for huge pages where a tensor's memory is not yet committed. It is only a hint."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        padding = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + padding)
        _LIBC.madvise(start, ctypes.c_size_t(max(tensor.nbytes - padding, 0)), mmap.MADV_HUGEPAGE)


class WeightArena:
    """A bump allocator for weights. It uses huge pages, since each step reads all of them."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def allocate(self, num_bytes: int) -> Tensor:
        num_bytes = round_up(num_bytes, _ALIGNMENT)
        if num_bytes > len(self._unused):
            self._unused = mmap_tensor((max(num_bytes, _SLAB_BYTES),), torch.uint8, huge_pages=True)
        allocated = self._unused[:num_bytes]
        self._unused = self._unused[num_bytes:]
        return allocated


class ActivationPool:
    """The allocator for one captured graph's activations.

    Freed buffers are reused, so each layer writes to memory that is still in the CPU's cache. Steps
    run one at a time, so all of an engine's graphs share the same `slabs`.
    """

    def __init__(self, slabs: list[Tensor]) -> None:
        self._slabs = slabs
        self._slab_index = 0
        self._slab_offset = 0
        self._free_by_size: dict[int, list[Tensor]] = defaultdict(list)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        num_bytes = shape.numel() * dtype.itemsize
        free = self._free_by_size[num_bytes]
        buffer = free.pop() if free else self._allocate(num_bytes)
        # Every view of the result keeps this array alive, so the buffer is freed after the last.
        owner = buffer.numpy()
        finalizer = weakref.finalize(owner, free.append, buffer)
        finalizer.atexit = False
        return torch.from_numpy(owner).view(dtype).view(shape)

    def owns(self, tensor: Tensor) -> bool:
        return any(0 <= tensor.data_ptr() - slab.data_ptr() < len(slab) for slab in self._slabs)

    def _allocate(self, num_bytes: int) -> Tensor:
        while self._slab_index < len(self._slabs) and self._slab_offset + num_bytes > len(
            self._slabs[self._slab_index]
        ):
            self._slab_index = self._slab_index + 1
            self._slab_offset = 0
        if self._slab_index == len(self._slabs):
            self._slabs.append(
                mmap_tensor((max(num_bytes, _SLAB_BYTES),), torch.uint8, huge_pages=True)
            )
        start = self._slab_offset
        self._slab_offset += round_up(num_bytes, _ALIGNMENT)
        return self._slabs[self._slab_index][start : start + num_bytes]
