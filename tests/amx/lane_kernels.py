"""The AMX kernels and their self-check, with the software model preloaded. See lanes/amx.sh."""

import ctypes
import sys

import pytest
import torch

from manyrail import sdk
from manyrail_kernels_cpu import _portable, isa, kernel_set, usable_isas
from manyrail_kernels_cpu.matrix import PackedMatrix
from manyrail_platforms.cpu.platform import CpuPlatform

MODEL = ctypes.CDLL(None)
FAULTS = [None, "permission", "bfloat16", "int8", "height"]


@pytest.fixture(autouse=True)
def new_process_on_a_processor_with_amx(monkeypatch):
    monkeypatch.setattr(_portable, "runs_amx", lambda: True)
    sys.modules.pop("manyrail_kernels_cpu._amx", None)
    isa._amx_works.cache_clear()
    seed(None)


def seed(fault):
    MODEL.amx_model_seed(FAULTS.index(fault))


def chosen_isa(requested=None):
    return CpuPlatform(threads=1, isa=requested).describe().split(",")[0]


def test_amx_is_the_default_once_it_has_passed_its_self_check(caplog):
    assert chosen_isa() == "amx"
    assert not caplog.records


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("permission", "Linux refused the tile registers (No space left on device)"),
        ("bfloat16", "bfloat16 linear differs from avx512_bf16, attention differs from"),
        ("int8", "self-check: int8 linear differs from avx512_bf16"),
        ("height", "bfloat16 linear depends on the batch, attention depends on the batch"),
    ],
)
def test_after_a_fault_it_says_why_once_and_takes_the_next_set(caplog, fault, reason):
    seed(fault)
    assert chosen_isa().startswith("avx512")
    with pytest.raises(sdk.PlatformError, match="this machine runs avx512"):
        chosen_isa("amx")
    (message,) = caplog.messages
    assert reason in message


def test_without_the_extension_it_names_the_compilers(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "manyrail_kernels_cpu._amx", None)
    assert "amx" not in usable_isas()
    assert "GCC 11" in caplog.text


def test_naming_another_set_leaves_amx_untouched():
    assert chosen_isa("avx512") == "avx512"
    assert "manyrail_kernels_cpu._amx" not in sys.modules


def pack(isa_name, weights):
    runtime = kernel_set(isa_name, num_threads=2).shared
    device = torch.device("cpu")
    context = sdk.OpContext(device, torch.float32, torch.int32, runtime, None, None, True)
    return PackedMatrix(context, weights)


def test_a_kernel_releases_the_tiles():
    matrix = pack("amx", sdk.LinearWeights(torch.ones(32, 32, dtype=torch.bfloat16)))
    for _ in range(2):  # the second call must configure them again
        assert matrix.multiply(torch.ones(1, 32)).tolist() == [[32] * 32]
        assert not MODEL.amx_model_is_configured()


@pytest.mark.parametrize(
    ("layout", "levels", "group_size", "has_offsets"),
    [
        ("int8", 256, 1100, False),
        ("int8", 256, 32, False),
        ("int8", 32, 32, True),
        ("int4", 256, 32, True),
        ("int4", 256, 128, False),
    ],
)
def test_integer_products_have_the_bits_of_vnni(layout, levels, group_size, has_offsets):
    torch.manual_seed(0)
    outputs, inputs = 70, 1100
    codes = torch.randint(-levels // 2, levels // 2, (outputs, inputs), dtype=torch.int8)
    if layout == "int4":
        codes = codes[:, ::2].contiguous().view(torch.uint8)
    scales, offsets = torch.randn(2, outputs, -(-inputs // group_size)).half()
    weights = sdk.QuantizedWeights(
        layout, codes, group_size, scales, offsets if has_offsets else None, round_inputs=True
    )
    x = torch.randn(300, inputs)
    expected = pack("avx512_bf16", weights).multiply(x)
    matrix = pack("amx", weights)
    for num_rows in (1, 15, 16, 17, 32, 33, 49, 300):
        assert torch.equal(matrix.multiply(x[:num_rows]), expected[:num_rows])
    seed("int8")  # to show that tiles did the work
    assert not torch.equal(matrix.multiply(x[:32]), expected[:32])
