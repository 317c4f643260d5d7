"""The CPU's GEMM on random formats, shapes and thread counts, with each instruction set."""

import random
from dataclasses import replace

import pytest
import torch

from manyrail import sdk
from manyrail_conformance.oracle.quantized import dequantize, multiply_factors
from manyrail_kernels_cpu import usable_isas
from manyrail_kernels_cpu.arithmetic import ceil_div, round_up
from manyrail_kernels_cpu.matrix import PackedMatrix
from tests.support.cpu_kernels import cpu_context

NUM_SEEDS = 60
DENSE_DTYPES = [torch.float32, torch.float16, torch.bfloat16]
INT8_CODES = [range(-128, 128), range(-32, 32), range(-16, 16), range(-128, 128, 17)]


def random_size(rng, limit):
    """Half of them lie beside a multiple of a power of two, where a loop's last turn changes."""
    if rng.random() < 0.5:
        return rng.randint(1, limit)
    return min(limit, 2 ** rng.randrange(1, limit.bit_length()) + rng.randint(-1, 1))


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape).to(torch.uint8)


def exact_inputs(rows, depth):
    """Rounding to bfloat16, or to int8 in blocks of 16 or 32, loses nothing of these."""
    codes = torch.randint(-127, 128, (rows, depth))
    codes[:, ::16] = 127
    scales = 2.0 ** torch.randint(-9, -5, (rows, ceil_div(depth, 32)))
    return codes * scales[:, torch.arange(depth) // 32]


def dense_weights(rng, outputs, depth):
    weight = torch.randn(outputs, depth).to(rng.choice(DENSE_DTYPES))
    return sdk.LinearWeights(weight), weight.double()


def with_matrix(weights):
    arrays = (weights.codes, weights.group_size, weights.scales, weights.offsets)
    return weights, dequantize(weights.layout, *arrays, weights.row_scales)


def fp4_weights(rng, outputs, depth):
    layout, group_size = rng.choice([("mxfp4", 32), ("nvfp4", 16)])
    groups = ceil_div(depth, group_size)
    codes = random_bytes(0, 256, outputs, groups * group_size // 2)
    scales = random_bytes(118, 127, outputs, groups)
    row_scales = None
    if layout == "nvfp4":
        scales, row_scales = scales.view(torch.float8_e4m3fn), torch.rand(outputs) / 256
    return with_matrix(
        sdk.QuantizedWeights(layout, codes, group_size, scales, row_scales=row_scales)
    )


def random_codes(rng, layout, outputs, depth):
    if layout == "int4":
        return random_bytes(0, 256, outputs, depth // 2)
    if layout == "fp8":
        return torch.randn(outputs, depth).to(torch.float8_e4m3fn)
    values = torch.tensor(rng.choice(INT8_CODES), dtype=torch.int8)
    return values[torch.randint(len(values), (outputs, depth))]


def grouped_weights(rng, outputs, depth):
    layout = rng.choice(["int4", "int8", "int8", "fp8"])
    depth = round_up(depth, 2) if layout == "int4" else depth
    group_size = rng.choice([16, 16, 32, 32, 48, 64, 128, 256, 384, depth, depth])
    shape = (2, outputs, ceil_div(depth, group_size))
    scales, offsets = torch.randn(shape).to(rng.choice([torch.float16, torch.float32]))
    offsets = rng.choice([None, offsets]) if layout != "fp8" else None
    codes = random_codes(rng, layout, outputs, depth)
    return with_matrix(sdk.QuantizedWeights(layout, codes, group_size, scales, offsets))


def factored_weights(rng, outputs, depth):
    layout = rng.choice(["int4", "int8"])
    depth = round_up(depth, 2)
    group_size = rng.choice([16, 32])

    def random_factors():
        coarse = torch.randn(outputs, ceil_div(depth, sdk.SuperBlocks.SIZE)).half()
        fine = torch.randint(-128, 128, (outputs, ceil_div(depth, group_size)), dtype=torch.int8)
        return sdk.SuperBlocks(coarse, fine), multiply_factors(coarse, fine, group_size).float()

    scale_factors, scales = random_factors()
    offset_factors, offsets, code_shift = None, None, 0
    if rng.random() < 0.5:
        (offset_factors, offsets), code_shift = random_factors(), 8
        offsets += code_shift * scales
    codes = random_codes(rng, layout, outputs, depth)
    weights = sdk.QuantizedWeights(layout, codes, group_size, scales, offsets, round_inputs=True)
    return with_matrix(weights.with_factors(scale_factors, offset_factors, code_shift))


def random_weights(rng, outputs, depth):
    """Returns weights in some format, and the matrix that they stand for in float64."""
    make = rng.choice([dense_weights, fp4_weights, factored_weights, *3 * [grouped_weights]])
    weights, matrix = make(rng, outputs, depth)
    if make in (fp4_weights, grouped_weights):
        weights = replace(weights, round_inputs=rng.random() < 0.8)
    return weights, matrix


@pytest.mark.parametrize("isa", usable_isas())
def test_products_match_float64_with_the_same_bits_in_any_batch(isa):
    for seed in range(NUM_SEEDS):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        weights, matrix = random_weights(rng, random_size(rng, 150), random_size(rng, 1100))
        context = cpu_context(isa, num_threads=2, allow_bfloat16=rng.random() < 0.5)
        packed = PackedMatrix(context, weights)
        x = exact_inputs(random_size(rng, 300), matrix.shape[1])
        output = packed.multiply(x)

        error = (output - x.double() @ matrix.T).abs()
        bound = 2e-6 * x.abs().sum(1, keepdim=True) * matrix.abs().amax()
        assert (error <= bound).all(), f"seed {seed}"
        for rows in (1, 2, rng.randint(3, 30), len(x)):
            context.shared.num_threads = rng.choice([1, 3, 9])
            assert torch.equal(packed.multiply(x[-rows:]), output[-rows:]), f"seed {seed}"


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize(("bits", "group_size"), [(5, 32), (6, 16), (8, 32)])
@pytest.mark.parametrize("rows", [2, 40])
def test_the_largest_products_do_not_overflow(isa, bits, group_size, rows):
    """Each output has one code throughout, and each token only 127 or only -127."""
    limit = 2 ** (bits - 1)
    codes = torch.arange(-limit, limit, dtype=torch.int8)[:, None].repeat(1, 64)
    scales = torch.ones(len(codes), 64 // group_size)
    weights = sdk.QuantizedWeights("int8", codes, group_size, scales, round_inputs=True)
    x = torch.tensor([[127.0], [-127.0]]).repeat(rows // 2, 64)
    output = PackedMatrix(cpu_context(isa), weights).multiply(x)
    torch.testing.assert_close(output, x @ codes.float().T)


def test_a_matrix_without_inputs_is_refused():
    with pytest.raises(sdk.Unsupported, match="no input features"):
        PackedMatrix(cpu_context(), sdk.LinearWeights(torch.empty(4, 0)))
