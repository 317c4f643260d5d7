"""Launch tables, by architecture. They are chosen to compile without spills, and are not tuned."""

from dataclasses import replace

from manyrail_kernels_triton.launch import LaunchTable, Tile

# 64 query rows are the fewest that `wgmma` takes. These fit the 99 KiB of consumer cards too.
_NVIDIA = LaunchTable(
    attention={
        (2, 64): Tile(64, 64, warps=4, stages=2, registers=255),
        (2, 128): Tile(64, 64, warps=8, stages=2, registers=255),
        (2, 256): Tile(64, 32, warps=8, stages=1, registers=255),
        (4, 64): Tile(32, 64, warps=8, registers=255),
        (4, 128): Tile(16, 32, warps=8, registers=255),
        (4, 256): Tile(16, 32, warps=8, registers=255),
    },
    matmul={
        2: Tile(64, 64, warps=4, stages=4, depth=64),
        4: Tile(64, 64, warps=8, stages=2, depth=32),
    },
    decoding_matmul={
        2: Tile(64, 64, warps=4, stages=3, depth=64, registers=255),
        # With 64 rows, Triton takes decoded weights for narrow ones, and gives `tcgen05` TF32.
        4: Tile(32, 64, warps=8, depth=32, registers=255),
    },
    values_per_warp=256,
    sampler_warps=16,
    compute_units=132,
)

# Waves of 64 lanes, MFMA, and 64 KiB of LDS.
_CDNA = LaunchTable(
    attention={
        (2, 64): Tile(64, 64, warps=4),
        (2, 128): Tile(64, 64, warps=4),
        (2, 256): Tile(64, 32, warps=4),
        (4, 64): Tile(64, 64, warps=4),
        (4, 128): Tile(32, 32, warps=4),
        (4, 256): Tile(16, 32, warps=4),
    },
    matmul={
        2: Tile(64, 64, warps=4, stages=2, depth=64),
        4: Tile(64, 64, warps=4, stages=2, depth=32),
    },
    decoding_matmul={2: Tile(64, 64, warps=4, depth=64), 4: Tile(64, 64, warps=4, depth=32)},
    values_per_warp=512,
    sampler_warps=8,
    compute_units=304,
    options={"matrix_instr_nonkdim": 16},
)

# Waves of 32 lanes with 256 registers each, and WMMA, whose operands every half-wave repeats.
_RDNA = LaunchTable(
    attention={
        (2, 64): Tile(64, 32, warps=4),
        (2, 128): Tile(64, 16, warps=8),
        (2, 256): Tile(16, 32, warps=8),
        (4, 64): Tile(32, 32, warps=16),
        (4, 128): Tile(16, 16, warps=16),
        (4, 256): Tile(16, 16, warps=8),
    },
    decoding_attention={(2, 64): Tile(64, 16, warps=4), (2, 128): Tile(16, 16, warps=4)},
    matmul={2: Tile(64, 64, warps=4, stages=2, depth=32), 4: Tile(64, 64, warps=8, depth=16)},
    decoding_matmul={2: Tile(64, 64, warps=4, depth=32), 4: Tile(64, 64, warps=8, depth=16)},
    values_per_warp=256,
    sampler_warps=16,
    compute_units=96,
)

TABLES = {
    "sm_80": replace(
        _NVIDIA,
        attention={**_NVIDIA.attention, (2, 64): Tile(64, 64, warps=8, stages=2, registers=255)},
        compute_units=108,
    ),
    # Only `wgmma` leaves registers enough for 4 warps. With 8, two groups compute the same scores.
    "sm_90": replace(
        _NVIDIA,
        attention={**_NVIDIA.attention, (2, 128): Tile(64, 32, warps=4, stages=3, registers=255)},
    ),
    "sm_100": replace(_NVIDIA, compute_units=148),
    "gfx942": _CDNA,
    "gfx950": replace(_CDNA, compute_units=256),
    "gfx1100": _RDNA,
}
