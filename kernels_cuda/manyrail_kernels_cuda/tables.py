"""Launch configs, by architecture. Chosen to compile without spills; not tuned."""

from dataclasses import replace

from manyrail_kernels_cuda.amd_tables import AMD_TABLES
from manyrail_kernels_triton.launch import LaunchConfig, LaunchTable

# 64 query rows are the fewest that `wgmma` takes. These fit the 99 KiB of consumer cards too.
_NVIDIA = LaunchTable(
    attention={
        (2, 64): LaunchConfig(64, 64, num_warps=4, num_stages=2, max_registers=255),
        (2, 128): LaunchConfig(64, 64, num_warps=8, num_stages=2, max_registers=255),
        (2, 256): LaunchConfig(64, 32, num_warps=8, num_stages=1, max_registers=255),
        (2, 512): LaunchConfig(16, 32, num_warps=8, max_registers=255),
        (4, 64): LaunchConfig(32, 64, num_warps=8, max_registers=255),
        (4, 128): LaunchConfig(16, 32, num_warps=8, max_registers=255),
        (4, 256): LaunchConfig(16, 32, num_warps=8, max_registers=255),
        (4, 512): LaunchConfig(16, 16, num_warps=8, max_registers=255),
    },
    encoder_attention={
        (2, 64): LaunchConfig(128, 64, num_warps=8, num_stages=2, max_registers=255),
        (2, 128): LaunchConfig(128, 64, num_warps=8, num_stages=2, max_registers=255),
        (4, 64): LaunchConfig(32, 32, num_warps=8, max_registers=255),  # leaves room for a bias
    },
    matmul={
        2: LaunchConfig(64, 64, num_warps=4, num_stages=4, block_k=64),
        4: LaunchConfig(64, 64, num_warps=8, num_stages=2, block_k=32),
    },
    quantized_matmul={
        2: LaunchConfig(64, 64, num_warps=4, num_stages=3, block_k=64, max_registers=255),
        # With 64 rows, Triton treats dequantized weights as low-precision, and uses TF32.
        4: LaunchConfig(32, 64, num_warps=8, block_k=32, max_registers=255),
    },
    latent_attention={
        2: LaunchConfig(32, 32, num_warps=8, num_stages=2, max_registers=255),
        4: LaunchConfig(16, 16, num_warps=8, max_registers=255),
    },
    indexer={
        2: LaunchConfig(64, 64, num_warps=4, num_stages=3, max_registers=255),
        4: LaunchConfig(32, 32, num_warps=8, max_registers=255),
    },
    # One warp sums a row without barriers, and few rows spread one prefill over many SMs.
    scan=LaunchConfig(8, 128, num_warps=1, max_registers=255),
    values_per_warp=256,
    sampler_warps=16,
    compute_units=132,
)

TABLES = {
    "sm_80": replace(
        _NVIDIA,
        attention={
            **_NVIDIA.attention,
            (2, 64): LaunchConfig(64, 64, num_warps=8, num_stages=2, max_registers=255),
        },
        compute_units=108,
    ),
    # Only `wgmma` leaves registers enough for 4 warps. With 8, two groups compute the same scores.
    "sm_90": replace(
        _NVIDIA,
        attention={
            **_NVIDIA.attention,
            (2, 128): LaunchConfig(64, 32, num_warps=4, num_stages=3, max_registers=255),
        },
    ),
    "sm_100": replace(_NVIDIA, compute_units=148),
    **AMD_TABLES,
}
