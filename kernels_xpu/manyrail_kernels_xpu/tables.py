"""Launch tables, by architecture. A warp is a sub-group here. They are not tuned."""

from dataclasses import replace

from manyrail_kernels_triton.launch import LaunchTable, Tile

# A DPAS instruction takes 8 rows, and a sub-group's registers hold about one such strip of
# queries, scores and sums. So each sub-group gets 8 rows, and wider heads get fewer keys.
_PVC = LaunchTable(
    attention={
        (2, 64): Tile(64, 64, warps=8),
        (2, 128): Tile(64, 32, warps=8),
        (2, 256): Tile(32, 16, warps=8),
        (4, 64): Tile(32, 64, warps=8),
        (4, 128): Tile(16, 32, warps=8),
        (4, 256): Tile(16, 16, warps=8),
    },
    matmul={2: Tile(64, 64, warps=8, stages=2, depth=32), 4: Tile(32, 64, warps=8, depth=32)},
    decoding_matmul={2: Tile(64, 64, warps=8, depth=32), 4: Tile(32, 64, warps=8, depth=32)},
    values_per_warp=256,
    sampler_warps=16,
    compute_units=128,
)

# Registers are half as wide, and products are plain multiply-adds, whatever the dtype.
_DG2_ATTENTION = {64: Tile(16, 32, 16), 128: Tile(16, 16, 16), 256: Tile(16, 16, 32)}
_DG2 = replace(
    _PVC,
    attention={(size, head): _DG2_ATTENTION[head] for size, head in _PVC.attention},
    matmul=dict.fromkeys(_PVC.matmul, Tile(32, 32, warps=8, depth=16)),
    decoding_matmul=dict.fromkeys(_PVC.matmul, Tile(32, 32, warps=8, depth=16)),
    compute_units=32,
)

TABLES = {"pvc": _PVC, "dg2": _DG2}
