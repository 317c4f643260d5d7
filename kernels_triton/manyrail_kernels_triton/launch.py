"""Launch configs, and the launcher that every kernel goes through.

A config depends on the model and the GPU, not on the batch. That keeps each sum in one order, and
means that no kernel is recompiled as lengths change. `short_matmul_config` is the one exception.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from manyrail.sdk import OpContext
from manyrail_kernels_triton.bound_kernel import BoundKernel, argument_names

COMPILER_OPTIONS = {
    "num_warps": "num_warps",
    "num_stages": "num_stages",
    "maxnreg": "max_registers",
    "matrix_instr_nonkdim": "mfma_size",
    "kpack": "kpack",
    "waves_per_eu": "waves_per_simd",
}
"""Triton's name for each option, and the field of `LaunchConfig` that sets it."""

_PROGRAMS_PER_COMPUTE_UNIT = 4


class LaunchConfig(NamedTuple):
    """A kernel's tile shape, and the options that Triton compiles it with."""

    block_m: int
    """Rows of a tile: tokens, or attention's queries."""
    block_n: int
    """Columns of a tile: features, or attention's keys."""
    num_warps: int
    num_stages: int = 1
    block_k: int = 0
    """A GEMM's step along the input features. In attention, a slice of a head, or 0 for all."""
    max_registers: int | None = None
    """For each thread, on NVIDIA. Without a limit, ptxas spills to raise occupancy."""
    mfma_size: int | None = None
    """The side of CDNA's matrix instruction, 16 or 32. Triton would take the largest that fits."""
    kpack: int | None = None
    """On CDNA 2 and 3, the matrix instructions that one read of shared memory feeds: 1 or 2."""
    waves_per_simd: int | None = None
    """On AMD, the waves that share a SIMD's registers. This is that compiler's register limit."""

    @property
    def tile_size(self) -> int:
        return self.block_m * self.block_n

    @property
    def compiler_options(self) -> dict[str, int]:
        """By Triton's names. Each backend refuses another's options, so unset ones are left out."""
        options = {name: getattr(self, source) for name, source in COMPILER_OPTIONS.items()}
        return {name: value for name, value in options.items() if value}


@dataclass(frozen=True, kw_only=True)
class LaunchTable:
    """The launch configs for one GPU architecture."""

    attention: Mapping[tuple[int, int], LaunchConfig]
    """Keyed by the element size in bytes, and the head size padded to 64, 128, 256 or 512."""
    quantized_kv_attention: Mapping[tuple[int, int], LaunchConfig] = field(default_factory=dict)
    """Overrides for an 8-bit KV cache, whose dequantization takes registers."""
    encoder_attention: Mapping[tuple[int, int], LaunchConfig] = field(default_factory=dict)
    """Overrides for an encoder, whose tiles can be taller since it has no decodes."""
    matmul: Mapping[int, LaunchConfig]
    """Keyed by the element size in bytes."""
    quantized_matmul: Mapping[int, LaunchConfig]
    """The same, for quantized weights."""
    short_tile: LaunchConfig | None = None
    """The tile and the warps of `short_matmul_config`."""
    latent_attention: Mapping[int, LaunchConfig]
    """The same, for latent vectors of up to 512."""
    indexer: Mapping[int, LaunchConfig]
    """The same, for the indexers' scores."""
    scan: LaunchConfig
    """The tile of a recurrent state that one program keeps in registers."""
    values_per_warp: int
    """Sets the tile size of row-wise kernels."""
    sampler_warps: int
    """For kernels that loop over a whole vocabulary."""
    compute_units: int
    """SMs, or their equivalent. Fewer programs than this leave the device partly idle."""
    fp8_dtype: torch.dtype = torch.uint8
    """The form of FP8 that Triton converts with this GPU's own instructions, or uint8 for none."""
    masks_every_tile: bool = False
    """Whether attention does without a branch between its products, which skips needless masks.

    With one, AMD's compiler lays the two out differently, and joins them through shared memory.
    """
    num_dies: int = 1
    """Dies with an L2 cache of their own (AMD's XCDs), to which programs are dealt in turn."""

    def num_splits(self, num_programs: int, num_segments: int) -> int:
        """The ways to divide each program's segments of keys, so as to fill the device.

        A captured graph has room for the longest context, so most of its segments are empty. Each
        split therefore loops over segments, and few are launched.
        """
        target_programs = _PROGRAMS_PER_COMPUTE_UNIT * self.compute_units
        return min(num_segments, ceil_div(target_programs, num_programs))

    def short_matmul_config(self, element_size: int) -> LaunchConfig:
        """`matmul`'s config with a smaller tile, which spreads a decode over more programs.

        The bits are the same, as each output is the same chain of the same matrix instructions.
        Not every GPU has those for float32, which therefore keeps its tile.
        """
        config = self.matmul[element_size]
        tile = self.short_tile
        if tile is None or element_size != 2:
            return config
        return config._replace(block_m=tile.block_m, block_n=tile.block_n, num_warps=tile.num_warps)

    def whole_row_config(self, width: int) -> LaunchConfig:
        """A config whose tile holds an entire row, or several if they are short."""
        block_n = next_power_of_2(width)
        num_warps = min(max(4, block_n // self.values_per_warp), 16)
        block_m = max(1, num_warps * self.values_per_warp // block_n)
        return LaunchConfig(block_m, block_n, num_warps)

    def chunked_row_config(self, width: int, num_warps: int) -> LaunchConfig:
        """A config whose tile holds one chunk of a long row, or several short rows."""
        tile_size = num_warps * self.values_per_warp
        block_n = min(max(32, next_power_of_2(width)), tile_size)
        return LaunchConfig(tile_size // block_n, block_n, num_warps)

    def scan_config(self, num_rows: int, width: int) -> LaunchConfig:
        """A config whose tile holds as many entire rows of a state as fit in `scan`'s."""
        block_n = next_power_of_2(width)
        block_m = min(ceil_div(self.scan.tile_size, block_n), next_power_of_2(num_rows))
        return self.scan._replace(block_m=block_m, block_n=block_n)


class Launcher:
    """Launches kernels with one architecture's configs. All of an engine's kernels share one.

    A kernel takes its run-time arguments first and then its constants, among which is the tile's
    shape, as `BLOCK_M` and `BLOCK_N`.
    """

    def __init__(self, table: LaunchTable) -> None:
        self.table = table
        self._bound_kernels: dict[object, BoundKernel] = {}

    def bind(self, kernel: Any, config: LaunchConfig, **constants: object) -> BoundKernel:
        """Fixes a kernel's config and constants. An op that keeps the result launches faster."""
        key = (kernel.fn, config, *constants.items())  # the kernel itself is slow to hash
        bound = self._bound_kernels.get(key)
        if bound is None:
            keywords = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, **constants}
            keywords |= config.compiler_options
            bound = self._bound_kernels[key] = BoundKernel(kernel, keywords, self.run)
        return bound

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        config: LaunchConfig,
        *args: object,
        **keywords: object,
    ) -> None:
        """Binds and launches. `keywords` has the constants, and any arguments after `args`."""
        for name in argument_names(kernel.fn)[len(args) :]:
            args += (keywords.pop(name),)
        self.bind(kernel, config, **keywords).launch(grid, *args)

    def run(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], keywords: dict[str, Any]
    ) -> Any:
        """A launch through Triton's JIT, which returns the binary for later launches to reuse.

        The emulator returns None, so it gets every launch. So does an override that records.
        """
        return kernel[grid](*args, **keywords)


def get_launcher(context: OpContext) -> Launcher:
    launcher: Launcher = context.shared
    return launcher


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size
