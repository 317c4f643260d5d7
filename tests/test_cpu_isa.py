"""The CPU kernels' feature checks agree with Linux."""

from pathlib import Path

import pytest

from manyrail_kernels_cpu import _portable


@pytest.mark.parametrize(
    ("isa", "flags"),
    [
        ("avx2", "avx2 fma"),
        ("avx512", "avx512bw avx512dq avx512vl avx512_vnni"),
        ("avx512_bf16", "avx512_vnni avx512_bf16"),
        ("amx", "avx512_bf16 amx_tile amx_bf16 amx_int8"),
        ("neon", "asimddp"),
    ],
)
def test_a_set_runs_where_the_processor_has_its_flags(isa, flags):
    listed = set(Path("/proc/cpuinfo").read_text().split())
    assert bool(getattr(_portable, f"runs_{isa}")()) == listed.issuperset(flags.split())
