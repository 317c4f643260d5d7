"""Launch configs, by architecture. Chosen to pipeline and not to spill; not tuned.

A kernel that reads a paged cache needs 5 stages to stay one tile ahead of its products, since the
block table's loads take half of them. The others need 3.
"""

from dataclasses import replace
from functools import partial

import torch

from manyrail_kernels_cuda.amd_tables import AMD_TABLES
from manyrail_kernels_triton.launch import LaunchConfig, LaunchTable

_config = partial(LaunchConfig, max_registers=255)

# These fit the 99 KiB of shared memory that sm_86, sm_89 and sm_120 give a program.
_AMPERE = LaunchTable(
    attention={
        (2, 64): _config(64, 64, num_warps=8, num_stages=5),
        (2, 128): _config(64, 64, num_warps=8, num_stages=5),
        (2, 256): _config(32, 32, num_warps=8, num_stages=5),
        (2, 512): _config(16, 16, num_warps=8, num_stages=5),
        (4, 64): _config(32, 64, num_warps=8),
        (4, 128): _config(16, 32, num_warps=8),
        (4, 256): _config(16, 32, num_warps=8),
        (4, 512): _config(16, 16, num_warps=8),
    },
    quantized_kv_attention={(2, 128): _config(64, 32, num_warps=8, num_stages=5)},
    encoder_attention={
        (2, 64): _config(128, 64, num_warps=8, num_stages=3),
        (2, 128): _config(128, 32, num_warps=8, num_stages=3),
        (2, 256): _config(32, 32, num_warps=8, num_stages=3),
        (2, 512): _config(16, 16, num_warps=8, num_stages=3),
        (4, 64): _config(32, 32, num_warps=8),  # leaves room for a bias
    },
    matmul={
        2: _config(64, 64, num_warps=4, num_stages=4, block_k=64),
        4: LaunchConfig(64, 64, num_warps=8, num_stages=2, block_k=32),
    },
    quantized_matmul={
        2: _config(64, 64, num_warps=4, num_stages=3, block_k=64),
        # With 64 rows, Triton treats dequantized weights as low-precision, and uses TF32.
        4: _config(32, 64, num_warps=8, block_k=32),
    },
    latent_attention={
        2: _config(16, 32, num_warps=8, num_stages=5),
        4: _config(16, 16, num_warps=8),
    },
    indexer={
        2: _config(64, 64, num_warps=4, num_stages=5),
        4: _config(32, 32, num_warps=8),
    },
    # One warp sums a row without barriers, and few rows spread one prefill over many SMs.
    scan=_config(8, 128, num_warps=1),
    values_per_warp=256,
    sampler_warps=16,
    compute_units=108,
)

# `wgmma` takes 64 rows, and leaves registers enough for 4 warps. With 8, two groups compute the
# same scores. Up to heads of 128, two programs fit one SM.
_HOPPER = replace(
    _AMPERE,
    attention={
        **_AMPERE.attention,
        (2, 64): _config(64, 64, num_warps=4, num_stages=5),
        (2, 128): _config(64, 64, num_warps=4, num_stages=5),
        (2, 256): _config(64, 32, num_warps=8, num_stages=5),
        (2, 512): _config(16, 32, num_warps=8, num_stages=5),
    },
    quantized_kv_attention={(2, 128): _config(64, 32, num_warps=4, num_stages=5)},
    encoder_attention={
        **_AMPERE.encoder_attention,
        (2, 128): _config(128, 64, num_warps=8, num_stages=3),
    },
    compute_units=132,
    fp8_dtype=torch.float8_e4m3fn,
)

_BLACKWELL = replace(
    _HOPPER,
    attention={
        **_HOPPER.attention,
        (2, 128): _AMPERE.attention[2, 128],
        (2, 256): _AMPERE.attention[2, 256],
    },
    quantized_kv_attention={},
    compute_units=148,
)

TABLES = {"sm_80": _AMPERE, "sm_90": _HOPPER, "sm_100": _BLACKWELL, **AMD_TABLES}
