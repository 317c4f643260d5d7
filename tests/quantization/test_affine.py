"""The quantizer behind `quantization="int4"`, on single matrices."""

import gguf
import pytest
import torch

from manyrail.checkpoints.quantized.affine import to_affine
from tests.quantization.support import decode, heavy_tailed


def spread_importance(size):
    return torch.randn(size, generator=torch.Generator().manual_seed(1)).mul(1.5).exp()


def squared_errors(weight, *arguments):
    return (decode(to_affine(weight, *arguments)) - weight).square()


@pytest.mark.parametrize(("bits", "kind"), [(4, "Q4_1"), (5, "Q5_1")])
def test_it_is_closer_than_ggufs_larger_type(bits, kind):
    weight, kind = heavy_tailed(500, 320).float(), gguf.GGMLQuantizationType[kind]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert squared_errors(weight, bits).sum() < 0.92 * (theirs - weight).square().sum()


@pytest.mark.parametrize("bits", [4, 5])
def test_weights_on_a_grid_are_kept_exactly(bits):
    half = 2 ** (bits - 1)
    codes = torch.arange(-half, half).repeat(3, 64 // half)
    scales = torch.tensor([120, 40, 3, 64]).repeat_interleave(32) / 1024
    offsets = torch.tensor([5, -120, 0, 90]).repeat_interleave(32) / 256
    weight = codes * scales + offsets
    weight = weight * torch.tensor([[1], [2**-10], [64]])
    assert decode(to_affine(weight, bits, spread_importance(128))).equal(weight)


def test_importance_moves_the_error_to_the_other_columns():
    weight, importance = heavy_tailed(200, 256).float(), torch.ones(256)
    importance[5::32] = 1000
    plain, weighted = squared_errors(weight, 4), squared_errors(weight, 4, importance)
    assert weighted[:, 5::32].mean() < 0.02 * plain[:, 5::32].mean()
    assert weighted.mean() < 1.6 * plain.mean()


@pytest.mark.parametrize("bits", [4, 5])
@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_the_factors_multiply_to_the_scales_and_offsets_exactly(bits, size):
    weights = to_affine(heavy_tailed(20, 600) * size, bits)  # the last group and block are short
    pairs = (weights.factored_scales, weights.scales), (weights.factored_offsets, weights.offsets)
    for factors, products in pairs:
        coarse = factors.coarse.double().repeat_interleave(8, 1)[:, :19]
        assert (coarse * factors.fine).equal(products.double())
    assert weights.code_shift == 0
    if bits == 5:
        assert (weights.codes.min(), weights.codes.max()) == (-16, 15)


def test_a_short_last_group_is_fitted_to_its_own_weights():
    weight = heavy_tailed(50, 34).float()
    weight[:, 32:] = torch.tensor([0.5, 0.6])  # far from the zeros that padding might add
    assert squared_errors(weight, 4)[:, 32:].max().sqrt() < 0.004


def test_a_constant_group_is_its_offset():
    weight = torch.tensor([[0.3], [-7.0]]).expand(2, 64)
    torch.testing.assert_close(decode(to_affine(weight, 4)), weight, rtol=1 / 200, atol=0)


def test_importance_leaves_rows_independent():
    weight, importance = heavy_tailed(300, 600), spread_importance(600)
    apart = [decode(to_affine(rows, 5, importance)) for rows in weight.split(43)]
    assert decode(to_affine(weight, 5, importance)).equal(torch.cat(apart))
