"""A cache of one tensor a layer, as latent attention, the indexers and recurrent layers keep."""

from collections.abc import Sequence

from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import get_launcher
from manyrail_kernels_triton.quantization import storage_dtype
from manyrail_kernels_triton.slabs import Slabs


class LayeredCache(sdk.Cache):
    """`cache[layer]` is `[block, ...]`, without padding."""

    invariant = capturable = True

    def __init__(self, context: sdk.OpContext) -> None:
        self.launcher = get_launcher(context)
        self._context = context
        self._storage_dtype = storage_dtype(self.spec.cache_dtype)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Of one block of one layer."""
        return self.spec.block_shape[1:]

    def allocate(self, num_blocks: int) -> None:
        shape = (self.spec.num_layers, num_blocks, *self.stored_shape)
        self._slabs = Slabs(self._context, shape, self._storage_dtype)
        self.cache = self._slabs.layers

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        pages = self._slabs.gather(blocks).transpose(0, 1)
        return pages.contiguous().cpu().view(self.spec.cache_dtype)

    def import_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        pages = contents.view(self._storage_dtype).to(self._context.device)
        self._slabs.scatter(blocks, pages.transpose(0, 1))

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._slabs.scatter(targets, self._slabs.gather(sources))
