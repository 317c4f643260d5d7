"""The CPU kernels store quantized weights in as few bits as they need."""

import pytest
import torch

from benchmarks.perplexity import packed_bytes
from manyrail import sdk
from manyrail.checkpoints.quantized.affine import to_affine
from manyrail_kernels_cpu.matrix import PackedMatrix
from tests.support.cpu_kernels import cpu_context

INPUTS = 256
IQ4_LIKE = [index**2 - 128 for index in range(16)]


@pytest.mark.parametrize(
    ("values", "group_size", "bits"),
    [
        (range(-128, 128), 32, 8),
        (range(-32, 32), 16, 6),
        (range(-32, 33), 16, 8),
        (range(-16, 16), 32, 5),
        (range(-17, 16), 32, 8),
        (IQ4_LIKE, 32, 4),
        ([*IQ4_LIKE, 127], 32, 8),
    ],
)
def test_bits_per_code(values, group_size, bits):
    # Each row is one code, so no row alone tells how many there are.
    codes = torch.tensor(values, dtype=torch.int8)[torch.linspace(0, len(values) - 1, 128).long()]
    codes = codes[:, None].repeat(1, INPUTS)
    scales = torch.ones(len(codes), INPUTS // group_size, dtype=torch.float16)
    matrix = PackedMatrix(cpu_context(), sdk.QuantizedWeights("int8", codes, group_size, scales))
    assert len(matrix._packed) == codes.numel() * bits // 8 + scales.nbytes
    assert torch.equal(
        matrix.embedding_lookup(torch.arange(len(codes), dtype=torch.int32)), codes.float()
    )


def test_factored_scales_are_kept_as_factors():
    codes = torch.full((128, INPUTS // 2), 0x31, dtype=torch.uint8)
    fine = torch.arange(-4, 4, dtype=torch.int8).repeat(128, 1)
    factors = sdk.SuperBlocks(torch.full((128, 1), 0.5, dtype=torch.float16), fine)
    scales = fine.half() / 2
    weights = sdk.QuantizedWeights("int4", codes, 32, scales, offsets=9 * scales)
    matrix = PackedMatrix(cpu_context(), weights.with_factors(factors, factors, code_shift=8))
    assert len(matrix._packed) * 8 == 4.625 * 128 * INPUTS
    (row,) = matrix.embedding_lookup(torch.tensor([77], dtype=torch.int32))
    assert row.tolist() == [(n + 1) * s / 2 for s in range(-4, 4) for n in [1, 3] * 16]


@pytest.mark.parametrize("bits", [4, 5])
def test_int4_takes_the_bytes_that_the_perplexity_benchmark_reports(bits):
    weights = to_affine(torch.randn(64, INPUTS, generator=torch.Generator().manual_seed(0)), bits)
    allocated = len(PackedMatrix(cpu_context(), weights)._packed)
    assert packed_bytes(weights) == allocated == 64 * INPUTS * (bits + 0.625) / 8


@pytest.mark.parametrize("group_size", [48, 96, 128, 384, 512, 1100])
@pytest.mark.parametrize("has_offsets", [False, True])
def test_groups_may_span_super_blocks(group_size, has_offsets):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(-128, 128, (40, 1100), dtype=torch.int8, generator=generator)
    groups = torch.arange(1100) // group_size
    scales = torch.randint(1, 99, (40, int(groups[-1]) + 1), generator=generator).float()
    offsets = scales + 1 if has_offsets else None
    weights = sdk.QuantizedWeights("int8", codes, group_size, scales, offsets)
    rows = PackedMatrix(cpu_context(), weights).embedding_lookup(torch.arange(40).int())
    assert torch.equal(rows, codes * scales[:, groups] + has_offsets * (scales + 1)[:, groups])


@pytest.mark.parametrize(
    ("layout", "group_size", "scale", "row_scales"),
    [
        ("mxfp4", 32, torch.tensor(127 - 2, dtype=torch.uint8), None),
        ("nvfp4", 16, torch.tensor(2.0).to(torch.float8_e4m3fn), torch.full((128,), 0.125)),
    ],
)
def test_four_bit_floats_keep_their_width(layout, group_size, scale, row_scales):
    codes = torch.full((128, INPUTS // 2), 0xF1, dtype=torch.uint8)  # 0.5, and then -6
    scales = scale.repeat(len(codes), INPUTS // group_size)
    weights = sdk.QuantizedWeights(layout, codes, group_size, scales, row_scales=row_scales)
    matrix = PackedMatrix(cpu_context(), weights)
    assert len(matrix._packed) == codes.nbytes + scales.nbytes
    (row,) = matrix.embedding_lookup(torch.tensor([77], dtype=torch.int32))
    assert row.tolist() == [0.5 / 4, -6 / 4] * (INPUTS // 2)
