"""Launch configs for AMD's GPUs, by architecture. Chosen to compile without spills; not tuned."""

from dataclasses import replace
from functools import partial

import torch

from manyrail_kernels_triton.launch import LaunchConfig, LaunchTable

# A head's tiles can be as short as 16 rows, and a GEMM's must have its short tile's instruction.
_mfma16 = partial(LaunchConfig, mfma_size=16)
# Half as many instructions, for tall tiles whose loops have much else to issue.
_mfma32 = partial(LaunchConfig, mfma_size=32)

# Waves of 64 lanes, MFMA, and 64 KiB of LDS. A SIMD has 512 registers a lane, for two waves of
# up to 256. A second stage loads the next tile into registers during the products.
_CDNA = LaunchTable(
    attention={
        (2, 64): _mfma16(64, 64, num_warps=4, num_stages=2),
        (2, 128): _mfma16(64, 32, num_warps=4, num_stages=2),
        (2, 256): _mfma16(64, 32, num_warps=4, num_stages=2),
        (2, 512): _mfma16(16, 32, num_warps=4, block_k=64),
        (4, 64): _mfma16(64, 64, num_warps=4),
        (4, 128): _mfma16(32, 32, num_warps=4),
        (4, 256): _mfma16(16, 32, num_warps=4),
        (4, 512): _mfma16(16, 16, num_warps=4, block_k=64),
    },
    encoder_attention={
        (2, 64): _mfma32(128, 32, num_warps=4, waves_per_simd=2),
        (2, 128): _mfma32(128, 32, num_warps=4, waves_per_simd=2),
    },
    matmul={
        2: _mfma16(64, 64, num_warps=4, num_stages=2, block_k=128, kpack=2),
        4: _mfma16(64, 64, num_warps=4, num_stages=2, block_k=32, kpack=2),
    },
    quantized_matmul={
        2: _mfma32(64, 64, num_warps=4, num_stages=2, block_k=64, kpack=2),
        4: _mfma16(64, 64, num_warps=4, block_k=32),
    },
    short_tile=LaunchConfig(16, 32, num_warps=2),
    latent_attention={
        2: _mfma16(16, 32, num_warps=4, block_k=64),
        4: _mfma16(16, 16, num_warps=4, block_k=64),
    },
    indexer={
        2: _mfma16(64, 64, num_warps=4),
        4: _mfma16(32, 32, num_warps=4),
    },
    scan=LaunchConfig(16, 128, num_warps=1),
    values_per_warp=512,
    sampler_warps=8,
    compute_units=304,
    masks_every_tile=True,
)

# Waves of 32 lanes with 256 registers each, and WMMA, whose operands every half-wave repeats.
# Wide heads therefore go in slices. float32 has no matrix instruction, so its tiles can be shorter.
_RDNA = LaunchTable(
    attention={
        (2, 64): LaunchConfig(64, 32, num_warps=4),
        (2, 128): LaunchConfig(64, 16, num_warps=8),
        (2, 256): LaunchConfig(16, 16, num_warps=8, block_k=64),
        (2, 512): LaunchConfig(16, 16, num_warps=8, block_k=64),
        (4, 64): LaunchConfig(32, 32, num_warps=16),
        (4, 128): LaunchConfig(16, 16, num_warps=16),
        (4, 256): LaunchConfig(16, 16, num_warps=16, block_k=32),
        (4, 512): LaunchConfig(8, 16, num_warps=16, block_k=16),
    },
    quantized_kv_attention={
        (2, 64): LaunchConfig(64, 16, num_warps=4),
        (2, 128): LaunchConfig(16, 16, num_warps=4),
    },
    matmul={
        2: LaunchConfig(64, 64, num_warps=4, num_stages=2, block_k=64),
        4: LaunchConfig(64, 64, num_warps=8, block_k=16),
    },
    quantized_matmul={
        2: LaunchConfig(64, 64, num_warps=8, num_stages=2, block_k=64),
        4: LaunchConfig(64, 64, num_warps=8, block_k=16),
    },
    short_tile=LaunchConfig(16, 32, num_warps=2),
    latent_attention={
        2: LaunchConfig(16, 16, num_warps=16, block_k=32),
        4: LaunchConfig(8, 16, num_warps=16, block_k=16),
    },
    indexer={
        2: LaunchConfig(32, 32, num_warps=8),
        4: LaunchConfig(16, 16, num_warps=16, block_k=128),
    },
    scan=LaunchConfig(8, 128, num_warps=1),
    values_per_warp=256,
    sampler_warps=16,
    compute_units=96,
    masks_every_tile=True,
)

AMD_TABLES = {
    "gfx90a": replace(_CDNA, compute_units=104),
    "gfx942": replace(_CDNA, fp8_dtype=torch.float8_e4m3fnuz, num_dies=8),
    "gfx950": replace(
        _CDNA,
        # Its matrix instructions are twice as deep, and take no `kpack`.
        matmul={size: config._replace(kpack=None) for size, config in _CDNA.matmul.items()},
        quantized_matmul={
            **_CDNA.quantized_matmul,
            2: _mfma32(64, 64, num_warps=4, num_stages=2, block_k=64),
        },
        compute_units=256,
        fp8_dtype=torch.float8_e4m3fn,
        num_dies=8,
    ),
    "gfx1100": _RDNA,
    # It can convert FP8, but Triton 3.7 does so in software, with more instructions than ours.
    "gfx1201": replace(
        _RDNA,
        # Its WMMA repeats no operands, which leaves registers for a wave to have rows of its own.
        attention={**_RDNA.attention, (2, 128): LaunchConfig(64, 16, num_warps=4)},
        compute_units=64,
    ),
}
