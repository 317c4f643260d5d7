"""Launches attention that works in segments: in one pass, or with split-KV."""

from typing import Any

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import Launcher, ceil_div
from manyrail_kernels_triton.segments_kernels import reduce_segments
from manyrail_kernels_triton.tiles import Tiling, pad_head_size

_MAX_WORKSPACE_BYTES = 128 << 20
_NO_EXTRAS = dict.fromkeys(("sinks", "prior_scores", "prior_values", "log_sums"))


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

    def __call__(
        self,
        batch: sdk.AttentionBatch[Tensor],
        tiling: Tiling,
        query: Tensor,
        arguments: tuple[object, ...],
        **extras: Tensor | None,
    ) -> Tensor:
        """Returns a tensor like `query`. `arguments` are the kernel's leading ones.

        `extras` go by name to whichever kernel finishes the softmax: this or `reduce_segments`.
        """
        out = query.new_empty(query.shape)
        num_tokens, num_heads, head_size = query.shape
        # From shapes alone, since a captured graph must be valid for any lengths.
        grid = tiling.grid(num_tokens, len(batch.sequence_lengths))
        max_keys = ceil_div(batch.block_tables.shape[1] * self._block_size, self._tokens_per_key)
        max_keys = min(max_keys, tiling.num_selected or max_keys)
        num_segments = ceil_div(max_keys, self._segment_size)

        table = self._launcher.table
        underfills_device = grid[0] * grid[1] < 2 * table.compute_units
        workspace_bytes = torch.float32.itemsize * out.numel() * num_segments
        if num_segments == 1 or not underfills_device or workspace_bytes > _MAX_WORKSPACE_BYTES:
            self._launch(grid, tiling, *arguments, out, None, num_segments, **extras)
            return out

        segment_outputs = query.new_empty(
            (num_tokens, num_heads, num_segments, head_size), dtype=torch.float32
        )
        # Each segment's maximum score and sum of exponentials.
        segment_stats = segment_outputs.new_empty(num_tokens, num_heads, num_segments, 2)
        workspace = (segment_outputs, segment_stats, num_segments)
        num_splits = table.num_splits(grid[0] * grid[1], num_segments)
        self._launch((*grid, num_splits), tiling, *arguments, *workspace, **dict.fromkeys(extras))
        self._launcher.launch(
            reduce_segments,
            grid,
            tiling.config._replace(block_n=pad_head_size(head_size), num_stages=1),
            *workspace,
            batch.query_starts,
            batch.sequence_lengths,
            len(batch.sequence_lengths),
            tiling.key_ends,
            out,
            **_NO_EXTRAS | extras,
            HEAD_SIZE=head_size,
            TOKENS_PER_KEY=self._tokens_per_key,
            SEGMENT_SIZE=self._segment_size,
            **tiling.constants(),
        )
        return out

    def _launch(
        self, grid: tuple[int, ...], tiling: Tiling, *arguments: object, **extras: object
    ) -> None:
        keywords = extras | self._constants | tiling.constants()
        self._launcher.launch(self._kernel, grid, tiling.config, *arguments, **keywords)
