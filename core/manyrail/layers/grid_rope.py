"""RoPE over the rows and columns of an image."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from manyrail import sdk
from manyrail.sdk.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.checkpoints.rope_config import MropeAxis
    from manyrail.layers.encoder import Rotate
    from manyrail.layers.runtime.builder import LayerBuilder
    from manyrail.layers.runtime.uploader import Uploader

MAX_GRID_SIDE = 4096


class GridRope:
    """Two `sdk.Rope` kernels, one for each axis, so it needs no op of its own.

    Each leaves the other's pairs exactly as they are. So does row or column 0, which text has.
    """

    def __init__(self, builder: LayerBuilder, tables: list[Tensor]) -> None:
        self._by_row, self._by_column = (builder.build_op(sdk.Rope, table) for table in tables)

    def __call__(
        self, rows: Tensor, columns: Tensor, query: Tensor, key: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._by_column(*self._by_row(query, key, rows), columns)


class AxialRope(sdk.Module):
    """A tower's RoPE: the first half of a head's pairs follows rows, and the second columns.

    Each axis has every second frequency of plain RoPE: the same ones, unless it is `staggered`.
    """

    def __init__(self, head_size: int, theta: float, staggered: bool = False) -> None:
        if head_size % 4:
            raise CheckpointError(f"RoPE over two axes cannot share a head of size {head_size}")
        self.head_size = head_size
        self.theta = theta
        self.staggered = staggered

    def load(self, builder: LayerBuilder, path: str) -> None:
        plain = [self.theta ** (-index / self.head_size) for index in range(0, self.head_size, 2)]
        by_row = plain[::2]
        by_column = plain[1::2] if self.staggered else by_row
        axes: list[MropeAxis] = ["row" for _ in by_row]
        axes += ["column" for _ in by_column]
        tables = builder.grid_tables(by_row + by_column, axes, self.head_size)
        self._rope = GridRope(builder, tables)

    def over(self, num_rows: int, num_columns: int, upload: Uploader) -> Rotate:
        """Rotates the patches of such a grid, which come row by row."""
        rows, columns = divmod(np.arange(num_rows * num_columns), num_columns)
        return partial(self._rope, upload.indices(rows), upload.indices(columns))
