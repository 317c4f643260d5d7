"""What AMD's tables choose for themselves, emulated: the forms of FP8, short tiles and XCDs."""

from dataclasses import replace

import pytest
import torch

from manyrail import sdk

pytest.importorskip("triton")

from manyrail_kernels_cuda import Attention
from manyrail_kernels_cuda.amd_tables import AMD_TABLES
from manyrail_kernels_triton.emulator import EmulatedLauncher
from manyrail_kernels_triton.latent_attention import MultiQueryAttention
from manyrail_kernels_triton.launch import LaunchConfig
from manyrail_kernels_triton.matmul import Linear, QuantizedTable

pytestmark = pytest.mark.slow
FP8 = torch.float8_e4m3fn
EVERY_CODE = torch.arange(256).to(torch.uint8)
each_form = pytest.mark.parametrize(
    ("name", "form"),
    [("gfx90a", torch.uint8), ("gfx942", torch.float8_e4m3fnuz), ("gfx950", FP8)],
)


class Watcher(EmulatedLauncher):
    """Notes what the kernels are given."""

    def __init__(self, table):
        super().__init__(table)
        self.byte_dtypes = set()
        self.tile_heights = []

    def run(self, kernel, grid, args, keywords):
        self.byte_dtypes |= {x.dtype for x in args if torch.is_tensor(x) and x.itemsize == 1}
        self.tile_heights.append(keywords["BLOCK_M"])
        return super().run(kernel, grid, args, keywords)


def context_for(table, dtype=torch.float32):
    return sdk.OpContext(torch.device("cpu"), dtype, torch.int32, Watcher(table), None, None)


def assert_same_values(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def one_token_in_each_block(num_blocks):
    """A batch in which a sequence attends to one key, so that its output is that key's value."""
    blocks = torch.arange(num_blocks, dtype=torch.int32)
    starts = torch.arange(num_blocks + 1, dtype=torch.int32)
    return sdk.AttentionBatch(starts, torch.ones_like(blocks), blocks[:, None], blocks * 16)


@each_form
def test_every_fp8_weight_has_torchs_value(name, form):
    codes = EVERY_CODE.masked_fill(EVERY_CODE.view(FP8).float().isnan(), 0).view(FP8).view(4, 64)
    scales = torch.tensor([[1], [65504], [-0.3], [2**-24]], dtype=torch.float16)
    context = context_for(AMD_TABLES[name])
    table = QuantizedTable(context, sdk.QuantizedWeights("fp8", codes, 64, scales))
    wanted = codes.float() * scales.float()
    assert_same_values(table.embed(torch.arange(4, dtype=torch.int32)), wanted)
    assert_same_values(table.project(torch.eye(64)), wanted.T)
    assert context.shared.byte_dtypes == {form}
    assert codes.view(torch.uint8).flatten()[0x80] == 0x80  # the caller's -0 is still there


@each_form
def test_every_fp8_code_is_written_read_and_exported_as_it_came(name, form):
    context = context_for(AMD_TABLES[name])
    attention = Attention(context, sdk.AttentionSpec(1, 1, 1, 64, 1.0, 16, FP8))
    attention.allocate(4)
    attention.plan(None, one_token_in_each_block(4))
    values = EVERY_CODE.view(FP8).float().view(4, 1, 64)
    attention.write(0, torch.zeros_like(values), values)
    exported = attention.export_blocks(range(4))
    assert torch.equal(exported.view(torch.uint8)[:, 0, 1, 0].flatten(), EVERY_CODE)
    attention.import_blocks([3, 2, 1, 0], exported)
    assert_same_values(attention.attend(0, torch.ones(4, 1, 64)), values.flip(0).flatten(1))
    assert context.shared.byte_dtypes == {form}


def test_a_latent_cache_is_read_in_the_fnuz_form_too():
    context = context_for(AMD_TABLES["gfx942"])
    attention = MultiQueryAttention(context, sdk.MultiQueryAttentionSpec(1, 1, 64, 1.0, 16, FP8))
    attention.allocate(4)
    attention.plan(None, one_token_in_each_block(4))
    entries = EVERY_CODE.view(FP8).float().nan_to_num().view(4, 64)
    attention.write(0, entries)
    found = attention.attend(0, torch.zeros(4, 1, 64), None, None)
    assert_same_values(found.values[:, 0], entries)
    assert context.shared.byte_dtypes == {torch.float8_e4m3fnuz}


@pytest.mark.parametrize("num_columns", [64, 330, 512])  # 3, 18 and 24 tiles for 8 XCDs
def test_neither_the_order_of_programs_nor_a_short_tile_changes_a_product(num_columns):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(num_columns, 200, generator=generator).bfloat16()
    x = torch.randn(130, 200, generator=generator).bfloat16()
    table = AMD_TABLES["gfx942"]
    context = context_for(table, torch.bfloat16)
    plain_context = context_for(replace(table, num_dies=1, short_tile=None), torch.bfloat16)
    wanted = Linear(plain_context, sdk.LinearWeights(weight))(x)
    torch.testing.assert_close(wanted, (x.double() @ weight.double().T).bfloat16())
    linear = Linear(context, sdk.LinearWeights(weight))
    for num_rows in (130, 17, 16, 1):
        assert torch.equal(linear(x[:num_rows]), wanted[:num_rows])
    assert context.shared.tile_heights == [64, 64, 16, 16]


@pytest.mark.parametrize("name", AMD_TABLES)
def test_no_program_has_more_than_1024_threads(name):
    table = AMD_TABLES[name]
    configs = [table.whole_row_config(1 << 16), table.chunked_row_config(1, table.sampler_warps)]
    for field in vars(table).values():
        entries = field.values() if isinstance(field, dict) else [field]
        configs += [entry for entry in entries if isinstance(entry, LaunchConfig)]
    lanes = 64 if name.startswith("gfx9") else 32
    assert max(config.num_warps for config in configs) * lanes <= 1024
