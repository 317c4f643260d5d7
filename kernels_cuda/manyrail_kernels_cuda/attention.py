"""Paged attention for NVIDIA and AMD."""

from torch import Tensor

from manyrail import sdk
from manyrail_kernels_cuda.attention_kernels import attend
from manyrail_kernels_triton.cache import PagedAttention
from manyrail_kernels_triton.segments import SegmentedAttention
from manyrail_kernels_triton.tiles import Tiling

_SEGMENT_SIZE = 512  # keys


class Attention(PagedAttention):
    """Attends in segments, so that a long decode can use split-KV."""

    def __init__(self, context: sdk.OpContext, spec: sdk.AttentionSpec) -> None:
        super().__init__(context, spec)
        constants = self.constants | {"MASK_EVERY_TILE": self.launcher.table.masks_every_tile}
        self._segmented = SegmentedAttention(self.launcher, attend, _SEGMENT_SIZE, constants)

    def launch(
        self, tiling: Tiling, query: Tensor, arguments: tuple[object, ...], sinks: Tensor | None
    ) -> Tensor:
        arguments = (*arguments, tiling.key_ends)
        return self._segmented(self.batch, tiling, query, arguments, sinks=sinks)
