"""Launches attention that works in segments: in one pass, or with split-KV."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.bound_kernel import BoundKernel
from manyrail_kernels_triton.launch import Launcher, ceil_div
from manyrail_kernels_triton.segments_kernels import reduce_segments
from manyrail_kernels_triton.tiles import Tiling, pad_head_size

_MAX_WORKSPACE_BYTES = 128 << 20
_REDUCE_EXTRAS = ("sinks", "prior_scores", "prior_values", "log_sums")


class _Plan(NamedTuple):
    """How to launch one step's attention, which is the same in every layer."""

    tiling: Tiling
    shapes: tuple[torch.Size, ...]
    """Of the queries, the sequences' lengths and the block tables."""
    grid: tuple[int, int]
    num_segments: int
    attend: BoundKernel
    num_splits: int = 1
    reduce: BoundKernel | None = None
    """Only with split-KV."""


class SegmentedAttention:
    """Uses split-KV when a batch has too few query tiles to fill the device.

    The kernel's leading arguments are followed by `out`, `segment_stats` and `num_segments`. With
    `segment_stats`, the grid's third axis strides over the segments, and `store_segment` gets each.
    """

    def __init__(
        self, launcher: Launcher, kernel: Any, segment_size: int, constants: dict[str, Any]
    ) -> None:
        self._launcher = launcher
        self._kernel = kernel
        self._segment_size = segment_size
        self._block_size = constants["BLOCK_SIZE"]
        self._tokens_per_key = constants.get("TOKENS_PER_KEY", 1)
        self._constants = constants | {"SEGMENT_SIZE": segment_size}
        self._plan: _Plan | None = None

    def __call__(
        self,
        batch: sdk.AttentionBatch[Tensor],
        tiling: Tiling,
        query: Tensor,
        arguments: tuple[object, ...],
        **extras: Tensor | None,
    ) -> Tensor:
        """Returns `[tokens, heads * head_size]`. `arguments` are the kernel's leading ones.

        `extras` go to whichever kernel finishes the softmax: this or `reduce_segments`. They must
        be in the order in which this one takes them, after `num_segments`.
        """
        shapes = (query.shape, batch.sequence_lengths.shape, batch.block_tables.shape)
        plan = self._plan
        if plan is None or plan.tiling is not tiling or plan.shapes != shapes:
            plan = self._plan = self._make_plan(tiling, shapes)

        (num_tokens, num_heads, head_size), (num_sequences,), _ = shapes
        out = query.new_empty(num_tokens, num_heads * head_size)
        num_segments = plan.num_segments
        if plan.reduce is None:
            plan.attend.launch(plan.grid, *arguments, out, None, num_segments, *extras.values())
            return out

        segment_outputs = query.new_empty(
            num_tokens, num_heads, num_segments, head_size, dtype=torch.float32
        )
        # Each segment's maximum score and sum of exponentials.
        segment_stats = segment_outputs.new_empty(num_tokens, num_heads, num_segments, 2)
        workspace = (segment_outputs, segment_stats, num_segments)
        no_extras = [None] * len(extras)
        plan.attend.launch((*plan.grid, plan.num_splits), *arguments, *workspace, *no_extras)
        plan.reduce.launch(
            plan.grid,
            *workspace,
            batch.query_starts,
            batch.sequence_lengths,
            num_sequences,
            tiling.key_ends,
            out,
            *map(extras.get, _REDUCE_EXTRAS),
        )
        return out

    def _make_plan(self, tiling: Tiling, shapes: tuple[torch.Size, ...]) -> _Plan:
        """From shapes alone, since a captured graph must be valid for any lengths."""
        query_shape, (num_sequences,), (_, table_width) = shapes
        num_tokens, _, head_size = query_shape
        grid = tiling.grid(num_tokens, num_sequences)
        max_keys = ceil_div(table_width * self._block_size, self._tokens_per_key)
        max_keys = min(max_keys, tiling.num_selected or max_keys)
        num_segments = ceil_div(max_keys, self._segment_size)
        constants = self._constants | tiling.constants()
        attend = self._launcher.bind(self._kernel, tiling.config, **constants)

        table = self._launcher.table
        underfills_device = grid[0] * grid[1] < 2 * table.compute_units
        workspace_bytes = torch.float32.itemsize * query_shape.numel() * num_segments
        if num_segments == 1 or not underfills_device or workspace_bytes > _MAX_WORKSPACE_BYTES:
            return _Plan(tiling, shapes, grid, num_segments, attend)

        reduce = self._launcher.bind(
            reduce_segments,
            tiling.config._replace(block_n=pad_head_size(head_size), num_stages=1),
            HEAD_SIZE=head_size,
            TOKENS_PER_KEY=self._tokens_per_key,
            SEGMENT_SIZE=self._segment_size,
            **tiling.constants(),
        )
        num_splits = table.num_splits(grid[0] * grid[1], num_segments)
        return _Plan(tiling, shapes, grid, num_segments, attend, num_splits, reduce)
