"""The emulator itself, against torch."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from manyrail.sdk import PlatformError  # noqa: E402
from manyrail_kernels_cuda import TABLES  # noqa: E402
from manyrail_kernels_triton.emulator import EmulatedLauncher  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("seeded")]
NARROW_FLOATS = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz]


def launch(kernel, *args, grid=(1,), in_reverse=False, **constants):
    launcher = EmulatedLauncher(TABLES["sm_90"])
    launcher.in_reverse = in_reverse
    launcher.run(kernel, grid, args, constants)


def assert_identical(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@triton.jit
def apply(target, source, function: tl.constexpr, size: tl.constexpr):
    index = tl.program_id(0) * size + tl.arange(0, size)
    tl.store(target + index, function(tl.load(source + index)))


def applied(function, source, dtype=None):
    target = torch.empty(len(source), dtype=dtype or source.dtype)
    size = min(len(source), 256)
    launch(apply, target, source, grid=(len(source) // size,), function=function, size=size)
    return target


@triton.jit
def same(x):
    return x


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_code_of_a_narrow_float_widens_exactly(dtype):
    bits = {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
    codes = torch.arange(256**dtype.itemsize).to(bits).view(dtype)

    assert_identical(applied(same, codes, torch.float32), codes.float())


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_narrowing_rounds_to_even_at_and_beside_every_tie(dtype):
    leading_bits = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    x = torch.cat([leading_bits + step for step in (0, 1, 0xFFF)]).view(torch.float32)
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf  # FP8 saturates

    assert_identical(applied(same, x, dtype).float(), x.clamp(-largest, largest).to(dtype).float())


@triton.jit
def arithmetic(x):
    return tl.maximum(x * x + x, x - x * x)


def test_bfloat16_is_rounded_after_each_operation():
    x = torch.randn(256).bfloat16()

    assert_identical(applied(arithmetic, x).float(), torch.maximum(x * x + x, x - x * x).float())


@triton.jit
def at_least_one(x):
    return tl.maximum(x, 1.0)


def test_a_maximum_ignores_nan_as_on_a_device():
    assert applied(at_least_one, torch.tensor([torch.nan, 2])).tolist() == [1, 2]


@triton.jit
def exponential(x):
    return tl.exp(x)


def test_exp_is_within_a_rounding_from_underflow_to_overflow():
    ends = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])
    x = torch.cat([torch.linspace(-110, 90, 4092), ends])

    wanted = x.double().exp().float()
    torch.testing.assert_close(
        applied(exponential, x), wanted, rtol=2**-23, atol=2e-45, equal_nan=True
    )


@triton.jit
def integers(x):
    unsigned = x.to(tl.uint32, bitcast=True)
    return (x * x).to(tl.int64) + x // 7 + x % 7 + (x >> 3) + (unsigned >> 3) + (unsigned > 5)


def test_integers_wrap_truncate_and_keep_their_sign():
    x = torch.randint(-(2**31), 2**31, (256,))
    square, unsigned = (x * x).int(), x % 2**32

    wanted = x.div(7, rounding_mode="trunc") + x.fmod(7) + (x >> 3) + (unsigned >> 3) + square
    assert_identical(applied(integers, x.int(), torch.int64), wanted + (unsigned > 5))


@triton.jit
def rearrange(x):
    cube = tl.permute(tl.reshape(x, (4, 8, 8)), (2, 0, 1))
    cube += tl.sum(cube, 1, keep_dims=True) + tl.argmax(cube, 2)[:, :, None]
    cube = tl.cumsum(cube, 0) - tl.cumsum(cube, 2, reverse=True)
    even, odd = tl.split(tl.reshape(cube, (128, 2)))
    return tl.interleave(odd, even)


def test_reductions_scans_and_views_work_along_any_axis():
    x = torch.randint(5, (256,), dtype=torch.int32)  # with ties

    cube = x.view(4, 8, 8).permute(2, 0, 1)
    cube = cube + cube.sum(1, keepdim=True) + cube.argmax(2, keepdim=True)
    cube = cube.cumsum(0) - cube.flip(2).cumsum(2).flip(2)
    assert_identical(applied(rearrange, x), cube.reshape(128, 2).flip(1).flatten().int())


@triton.jit
def product(out, a, b, precision: tl.constexpr):
    index = tl.reshape(tl.arange(0, 2 * 128 * 128), (2, 128, 128))
    x, y = tl.load(a + index), tl.permute(tl.load(b + index), (0, 2, 1))
    tl.store(out + index, tl.dot(x, y, tl.load(out + index), input_precision=precision))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_batch_of_products_is_summed_in_float32(dtype):
    a, b = torch.randn(2, 2, 128, 128).to(dtype)
    out = torch.randn(2, 128, 128)
    wanted = out + a.double() @ b.double().mT

    launch(product, out, a, b, precision="ieee")

    torch.testing.assert_close(out.double(), wanted, rtol=0, atol=5e-5)


@triton.jit
def control_flow(out):
    count = tl.program_id(0)
    if count == 3:
        return
    low, high = tl.arange(0, 4), tl.arange(4, 8)
    for step in range(count, 0, -1):
        low, high = high, low  # each is assigned while the other is still needed
        rest = step
        while rest > 1:
            if rest % 2:
                low += high
            else:
                high -= rest
            rest //= 2
    tl.store(out + count * 4 + tl.arange(0, 4), low * 3 + high)


def test_loops_branches_and_early_returns():
    wanted = torch.zeros(9, 4, dtype=torch.int32)
    for count in {*range(9)} - {3}:
        low, high = torch.arange(8).view(2, 4)
        for step in range(count, 0, -1):
            low, high = high, low
            for rest in (step >> shift for shift in range(step.bit_length() - 1)):
                low, high = (low + high, high) if rest % 2 else (low, high - rest)
        wanted[count] = low * 3 + high
    out = torch.zeros_like(wanted)

    launch(control_flow, out, grid=(9,))

    assert_identical(out, wanted)


@triton.jit
def take_turns(order, counter):
    place = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + 3 * tl.program_id(2))
    tl.store(order + tl.atomic_add(counter, 1), place)


@pytest.mark.parametrize("in_reverse", [False, True])
def test_every_program_runs_once_in_either_order(in_reverse):
    order, counter = torch.zeros(24).int(), torch.zeros(1).int()

    launch(take_turns, order, counter, grid=(2, 3, 4), in_reverse=in_reverse)

    assert order.tolist() == sorted(range(24), reverse=in_reverse)


@triton.jit
def move(target, targets, source, sources):
    lanes = tl.arange(0, 4)
    index = tl.load(sources + lanes)
    tl.store(target + tl.load(targets + lanes), tl.load(source + index, index != 100))


def moved(targets, sources):
    """Between two storages of 8 elements, with nothing of the kernel's near them."""
    memory = torch.arange(300.0).numpy()
    source, target = torch.from_numpy(memory[100:108]), torch.from_numpy(memory[200:208])
    launch(move, target, torch.tensor(targets), source, torch.tensor(sources))
    return target[targets]


@pytest.mark.parametrize("sources", [[5, 6, 7, 100], [100, 1, 2, 3], [7, 100, 0, 7], [100] * 4])
def test_what_is_masked_off_is_not_read_and_is_undefined(sources):
    wanted = [torch.nan if index == 100 else 100.0 + index for index in sources]

    assert_identical(moved([7, 0, 1, 2], sources), torch.tensor(wanted))


@pytest.mark.parametrize(
    ("targets", "sources", "error"),
    [
        ([0, 1, 2, 3], [5, 6, 7, 8], "`source`, of shape .8,.: at element 8"),
        ([0, 1, 2, 3], [3, -1, 0, 0], "`source`, of shape .8,.: at element -1"),
        ([5, 6, 7, 8], [0, 1, 2, 3], "`target`, of shape .8,.: at element 8"),
    ],
)
def test_an_access_out_of_bounds_is_named(targets, sources, error):
    with pytest.raises(IndexError, match=f"move went out of bounds in program .0, 0, 0.*{error}"):
        moved(targets, sources)


@triton.jit
def assembly(x):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


def test_what_is_not_emulated_is_refused_by_name():
    with pytest.raises(PlatformError, match=r"apply uses tt\.elementwise_inline_asm"):
        applied(assembly, torch.zeros(4))
    with pytest.raises(PlatformError, match=r"tt\.dot with inputPrecision = tf32"):
        launch(product, *torch.zeros(3, 2, 128, 128), precision="tf32")


def test_a_grid_that_no_device_takes_is_refused():
    with pytest.raises(ValueError, match=r"grid is \(1, 65536, 1\)"):
        launch(control_flow, torch.zeros(4).int(), grid=(1, 65536))


@triton.jit
def shallow_product(x):
    matrix = tl.reshape(x, (32, 8))
    return tl.max(tl.dot(matrix, tl.trans(matrix), input_precision="ieee"))


def test_a_product_that_is_too_shallow_for_a_device_is_refused():
    with pytest.raises(PlatformError, match=r"tt\.dot over fewer than 16 terms"):
        applied(shallow_product, torch.zeros(256))


def test_a_keyword_that_the_jit_would_refuse_is_refused():
    with pytest.raises(TypeError, match="control_flow has no parameter BLOCK_K"):
        launch(control_flow, torch.zeros(4).int(), num_warps=4, BLOCK_K=16)
