"""A cache's memory, in as few allocations as the device allows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from manyrail import sdk


class Slabs:
    """An uninitialized `[layer, block, ...]` array, cut between layers where it is too large.

    Most devices get one slab. With one for each layer, moving a block would take as many launches.
    """

    def __init__(self, context: sdk.OpContext, shape: Sequence[int], dtype: torch.dtype) -> None:
        num_layers, *layer_shape = shape
        layers_per_slab = num_layers
        if max_bytes := context.limits.cache_bytes:
            layers_per_slab = max(1, max_bytes // (math.prod(layer_shape) * dtype.itemsize))
        self._device = context.device
        self._sizes = [
            min(layers_per_slab, num_layers - first)
            for first in range(0, num_layers, layers_per_slab)
        ]
        self._slabs = [
            torch.empty(size, *layer_shape, dtype=dtype, device=self._device)
            for size in self._sizes
        ]
        self.layers: list[Tensor] = [layer for slab in self._slabs for layer in slab]

    def gather(self, blocks: Sequence[int]) -> Tensor:
        """Returns `[layer, len(blocks), ...]`."""
        index = self._index(blocks)
        parts = [slab.index_select(1, index) for slab in self._slabs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def scatter(self, blocks: Sequence[int], pages: Tensor) -> None:
        """Takes `[layer, len(blocks), ...]`."""
        index = self._index(blocks)
        for slab, part in zip(self._slabs, pages.split(self._sizes), strict=True):
            slab.index_copy_(1, index, part)

    def copy_block(self, source: int, target: int) -> None:
        for slab in self._slabs:
            slab[:, target] = slab[:, source]

    def _index(self, blocks: Sequence[int]) -> Tensor:
        index = torch.tensor(blocks, dtype=torch.int64, device="cpu")
        return index.to(self._device, non_blocking=True)
