"""How kernels are launched on one target.

A tile depends on the model and the target, never on the batch. That keeps each sum in one order,
and means that no kernel is compiled again as lengths change.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from manyrail.sdk import OpContext


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int = 1
    depth: int = 0
    registers: int | None = None
    """For each thread, on NVIDIA. Without a limit, ptxas spills to fit in more programs."""


@dataclass(frozen=True, kw_only=True)
class LaunchTable:
    attention: Mapping[tuple[int, int], Tile]
    """Queries by keys; by the bytes of a value and the head size, padded to 64, 128 or 256."""
    decoding_attention: Mapping[tuple[int, int], Tile] = field(default_factory=dict)
    """Those that must differ with an 8-bit cache, whose decoding takes registers."""
    matmul: Mapping[int, Tile]
    """By the bytes of a value."""
    decoding_matmul: Mapping[int, Tile]
    """The same for quantized weights."""
    values_per_warp: int
    """For kernels that work along rows."""
    sampler_warps: int
    """For those that walk a whole vocabulary."""
    compute_units: int
    """Fewer programs than this leave the device partly idle."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the compiler."""

    def whole_rows(self, width: int) -> Tile:
        """A tile that holds rows whole: several, if they are short."""
        columns = next_power_of_2(width)
        warps = min(max(4, columns // self.values_per_warp), 16)
        return Tile(max(1, warps * self.values_per_warp // columns), columns, warps)

    def along_rows(self, width: int, warps: int) -> Tile:
        """A tile that steps along long rows, or holds several short ones."""
        values = warps * self.values_per_warp
        columns = min(max(32, next_power_of_2(width)), values)
        return Tile(values // columns, columns, warps)


class Launcher:
    """What one engine's kernels share. Every launch goes through it."""

    def __init__(self, table: LaunchTable) -> None:
        self.table = table

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], tile: Tile, *args: object, **constants: object
    ) -> None:
        """Each kernel takes its tile's shape as `ROWS` and `COLUMNS`."""
        options = {"num_warps": tile.warps, "num_stages": tile.stages, **self.table.options}
        if tile.registers:
            options["maxnreg"] = tile.registers
        self.run(
            kernel, grid, args, {"ROWS": tile.rows, "COLUMNS": tile.columns} | constants | options
        )

    def run(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], keywords: dict[str, Any]
    ) -> None:
        kernel[grid](*args, **keywords)


def launcher_of(context: OpContext) -> Launcher:
    launcher: Launcher = context.shared
    return launcher


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
