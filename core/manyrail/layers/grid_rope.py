"""RoPE over the rows and columns of an image."""

from __future__ import annotations

from typing import TYPE_CHECKING

from manyrail import sdk

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder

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
