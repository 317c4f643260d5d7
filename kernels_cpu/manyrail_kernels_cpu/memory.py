"""Memory mapped straight from the system: committed as it is touched, returned when dropped."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64


def map_tensor(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """A tensor of zeros that costs nothing until it is written."""
    size = math.prod(shape) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # only a hint, which some kernels are built without
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class WeightArena:
    """Lays weights end to end on huge pages, since each step streams through all of them."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        size += -size % _ALIGNMENT
        if size > len(self._spare):
            self._spare = map_tensor((max(size, _SLAB_BYTES),), torch.uint8, huge_pages=True)
        taken, self._spare = self._spare[:size], self._spare[size:]
        return taken


class StepMemory:
    """Activations for one recording. Each layer reuses the last one's, which are still in cache.

    Steps run one at a time, so all of an engine's recordings lie in the same `slabs`.
    """

    def __init__(self, slabs: list[Tensor]) -> None:
        self._slabs, self._slab, self._used = slabs, 0, 0
        self._free: dict[int, list[Tensor]] = defaultdict(list)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size = shape.numel() * dtype.itemsize
        free = self._free[size]
        piece = free.pop() if free else self._take(size)
        lease = piece.numpy()  # which lives for as long as any view of the result
        weakref.finalize(lease, free.append, piece).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)

    def holds(self, tensor: Tensor) -> bool:
        return any(0 <= tensor.data_ptr() - slab.data_ptr() < len(slab) for slab in self._slabs)

    def _take(self, size: int) -> Tensor:
        while self._slab < len(self._slabs) and self._used + size > len(self._slabs[self._slab]):
            self._slab, self._used = self._slab + 1, 0
        if self._slab == len(self._slabs):
            self._slabs.append(map_tensor((max(size, _SLAB_BYTES),), torch.uint8, huge_pages=True))
        start, self._used = self._used, self._used + size + -size % _ALIGNMENT
        return self._slabs[self._slab][start : start + size]
