"""Chooses how a step's attention is spread over the device."""

import torch
from torch import Tensor

from manyrail_kernels_cuda import attention_kernels as kernels
from manyrail_kernels_triton.cache import PagedAttention
from manyrail_kernels_triton.launch import ceil_div

_SEGMENT = 512
_PROGRAMS_PER_UNIT = 4
_MAX_PART_BYTES = 128 << 20


class Attention(PagedAttention):
    def attend(self, layer: int, query: Tensor) -> Tensor:
        out, grid = query.new_empty(len(query), query[0].numel()), self.grid(query)
        # From shapes alone, since a captured step must hold for any lengths.
        num_segments = ceil_div(self.batch.block_tables.shape[1] * self.spec.block_size, _SEGMENT)
        has_room = grid[0] * grid[1] < 2 * self.launch.table.compute_units
        if num_segments > 1 and has_room and 4 * out.numel() * num_segments <= _MAX_PART_BYTES:
            self._attend_by_segment(layer, query, out, num_segments)
        else:
            self._launch_attend(grid, *self.arguments(layer, query), out, None, num_segments)
        return out

    def _attend_by_segment(self, layer: int, query: Tensor, out: Tensor, num_segments: int) -> None:
        tokens, heads, head_size = query.shape
        parts = query.new_empty((tokens, heads, num_segments, head_size), dtype=torch.float32)
        partial = (parts, parts.new_empty(tokens, heads, num_segments, 2), num_segments)
        grid, (starts, lengths, *_) = self.grid(query), self.batch
        # A captured step has room for the longest context, so most of its segments are empty.
        wanted = _PROGRAMS_PER_UNIT * self.launch.table.compute_units
        ways = min(num_segments, ceil_div(wanted, grid[0] * grid[1]))
        self._launch_attend((*grid, ways), *self.arguments(layer, query), *partial)
        self.launch(
            kernels.fold_segments,
            grid,
            self.tile._replace(columns=self.constants["FEATURES"], stages=1),
            *(*partial, starts, lengths, len(lengths), out),
            **{name: self.constants[name] for name in ("KV_HEADS", "GROUP", "HEAD_SIZE", "WINDOW")},
            SEGMENT=_SEGMENT,
        )

    def _launch_attend(self, grid: tuple[int, ...], *arguments: object) -> None:
        self.launch(kernels.attend, grid, self.tile, *arguments, **self.constants, SEGMENT=_SEGMENT)
