"""Launch configs, by architecture. A warp is a sub-group here. They are not tuned."""

from dataclasses import replace

from manyrail_kernels_triton.launch import LaunchConfig, LaunchTable

# A DPAS instruction takes 8 rows, so each sub-group gets 8. It also holds a whole tile of keys,
# which is therefore as short as can be. Intel's Triton cannot slice heads for DPAS.
_PVC = LaunchTable(
    attention={
        (2, 64): LaunchConfig(64, 16, num_warps=8),
        (2, 128): LaunchConfig(64, 16, num_warps=8),
        (2, 256): LaunchConfig(32, 16, num_warps=8),
        (2, 512): LaunchConfig(16, 16, num_warps=16),
        (4, 64): LaunchConfig(16, 16, num_warps=16),
        (4, 128): LaunchConfig(16, 16, num_warps=16),
        (4, 256): LaunchConfig(16, 16, num_warps=16),
        (4, 512): LaunchConfig(16, 16, num_warps=16),
    },
    matmul={
        2: LaunchConfig(64, 64, num_warps=8, num_stages=2, block_k=32),
        4: LaunchConfig(32, 64, num_warps=16, block_k=16),
    },
    quantized_matmul={
        2: LaunchConfig(64, 64, num_warps=8, block_k=32),
        4: LaunchConfig(32, 64, num_warps=16, block_k=16),
    },
    latent_attention={
        2: LaunchConfig(16, 16, num_warps=16),
        4: LaunchConfig(16, 16, num_warps=16),
    },
    indexer={
        2: LaunchConfig(64, 64, num_warps=8),
        4: LaunchConfig(16, 16, num_warps=16),
    },
    scan=LaunchConfig(16, 128, num_warps=4),
    values_per_warp=256,
    sampler_warps=16,
    compute_units=128,
)

# Registers are half as wide, and products are plain multiply-adds, whatever the dtype.
_DG2_ATTENTION = {
    64: LaunchConfig(16, 16, num_warps=32, block_k=16),
    128: LaunchConfig(16, 16, num_warps=32, block_k=16),
    256: LaunchConfig(16, 16, num_warps=32, block_k=16),
    512: LaunchConfig(16, 16, num_warps=32, block_k=64),
}
_DG2_MATMUL = LaunchConfig(32, 32, num_warps=32, block_k=16)
_DG2 = replace(
    _PVC,
    # In float32, no tile of 512-wide heads fits its 64 KiB of shared memory.
    attention={key: _DG2_ATTENTION[key[1]] for key in _PVC.attention if key != (4, 512)},
    matmul=dict.fromkeys(_PVC.matmul, _DG2_MATMUL),
    quantized_matmul=dict.fromkeys(_PVC.matmul, _DG2_MATMUL),
    latent_attention={2: _DG2_ATTENTION[512]},
    indexer=dict.fromkeys(_PVC.matmul, LaunchConfig(16, 16, num_warps=32)),
    scan=LaunchConfig(16, 128, num_warps=8),
    values_per_warp=64,
    compute_units=32,
)

TABLES = {"pvc": _PVC, "dg2": _DG2}
