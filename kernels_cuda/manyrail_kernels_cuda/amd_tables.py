"""Launch configs for AMD's GPUs, by architecture. Chosen to compile without spills; not tuned."""

from dataclasses import replace

from manyrail_kernels_triton.launch import LaunchConfig, LaunchTable

# Waves of 64 lanes, MFMA, and 64 KiB of LDS.
_CDNA = LaunchTable(
    attention={
        (2, 64): LaunchConfig(64, 64, num_warps=4),
        (2, 128): LaunchConfig(64, 64, num_warps=4),
        (2, 256): LaunchConfig(64, 32, num_warps=4),
        (2, 512): LaunchConfig(16, 32, num_warps=4, block_k=64),
        (4, 64): LaunchConfig(64, 64, num_warps=4),
        (4, 128): LaunchConfig(32, 32, num_warps=4),
        (4, 256): LaunchConfig(16, 32, num_warps=4),
        (4, 512): LaunchConfig(16, 16, num_warps=4, block_k=64),
    },
    encoder_attention={
        (2, 64): LaunchConfig(128, 64, num_warps=4),
        (2, 128): LaunchConfig(128, 64, num_warps=4),
    },
    matmul={
        2: LaunchConfig(64, 64, num_warps=4, num_stages=2, block_k=64),
        4: LaunchConfig(64, 64, num_warps=4, num_stages=2, block_k=32),
    },
    quantized_matmul={
        2: LaunchConfig(64, 64, num_warps=4, block_k=64),
        4: LaunchConfig(64, 64, num_warps=4, block_k=32),
    },
    latent_attention={
        2: LaunchConfig(32, 32, num_warps=4, block_k=64),
        4: LaunchConfig(16, 16, num_warps=4, block_k=64),
    },
    indexer={
        2: LaunchConfig(64, 64, num_warps=4),
        4: LaunchConfig(32, 32, num_warps=4),
    },
    scan=LaunchConfig(16, 128, num_warps=1),
    values_per_warp=512,
    sampler_warps=8,
    compute_units=304,
    options={"matrix_instr_nonkdim": 16},
)

# Waves of 32 lanes with 256 registers each, and WMMA, whose operands every half-wave repeats.
_RDNA = LaunchTable(
    attention={
        (2, 64): LaunchConfig(64, 32, num_warps=4),
        (2, 128): LaunchConfig(64, 16, num_warps=8),
        (2, 256): LaunchConfig(16, 32, num_warps=8),
        (2, 512): LaunchConfig(16, 16, num_warps=8, block_k=64),
        (4, 64): LaunchConfig(32, 32, num_warps=16),
        (4, 128): LaunchConfig(16, 16, num_warps=16),
        (4, 256): LaunchConfig(16, 16, num_warps=8),
        (4, 512): LaunchConfig(16, 16, num_warps=8, block_k=64),
    },
    quantized_kv_attention={
        (2, 64): LaunchConfig(64, 16, num_warps=4),
        (2, 128): LaunchConfig(16, 16, num_warps=4),
    },
    matmul={
        2: LaunchConfig(64, 64, num_warps=4, num_stages=2, block_k=32),
        4: LaunchConfig(64, 64, num_warps=8, block_k=16),
    },
    quantized_matmul={
        2: LaunchConfig(64, 64, num_warps=4, block_k=32),
        4: LaunchConfig(64, 64, num_warps=8, block_k=16),
    },
    latent_attention={
        2: LaunchConfig(16, 16, num_warps=8, block_k=64),
        4: LaunchConfig(16, 16, num_warps=8, block_k=64),
    },
    indexer={
        2: LaunchConfig(32, 32, num_warps=8),
        4: LaunchConfig(16, 16, num_warps=16),
    },
    scan=LaunchConfig(8, 128, num_warps=1),
    values_per_warp=256,
    sampler_warps=16,
    compute_units=96,
)

AMD_TABLES = {
    "gfx942": _CDNA,
    "gfx950": replace(_CDNA, compute_units=256),
    "gfx1100": _RDNA,
}
