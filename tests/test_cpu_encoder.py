"""What the conformance suite leaves open in the CPU's kernels for encoders, against torch's own."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

from manyrail import sdk
from manyrail_kernels_cpu import usable_isas
from manyrail_kernels_cpu.attention import Attention
from manyrail_kernels_cpu.encoder_attention import EncoderAttention
from manyrail_kernels_cpu.linear import Linear
from manyrail_kernels_cpu.rowwise import Activation
from tests.support.cpu_kernels import cpu_context

SPEC = sdk.EncoderAttentionSpec(num_heads=4, num_kv_heads=2, head_size=19, scale=0.25)
STARTS = [0, 5, 5, 6, 39, 330, 347]


def indices(record, values):
    host = np.array(values, np.int32)
    return record(host, torch.from_numpy(host))


def fused_qkv(num_tokens):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(num_tokens, 8, SPEC.head_size, generator=generator).split([4, 2, 2], dim=1)


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("allow_bfloat16", [False, True])
def test_encoder_attention_matches_sdpa_with_the_same_bits_on_any_threads(isa, allow_bfloat16):
    qkv = fused_qkv(STARTS[-1])
    sequences = indices(sdk.PackedSequences, STARTS)
    contexts = [cpu_context(isa, threads, allow_bfloat16=allow_bfloat16) for threads in (1, 7)]
    alone, shared = (EncoderAttention(context, SPEC)(*qkv, sequences) for context in contexts)

    assert torch.equal(alone, shared)
    for start, end in pairwise(sorted(set(STARTS))):
        heads = [x[start:end].double().transpose(0, 1) for x in qkv]
        expected = functional.scaled_dot_product_attention(
            *heads, scale=SPEC.scale, enable_gqa=True
        )
        error = alone[start:end] - expected.transpose(0, 1).flatten(1)
        assert error.abs().max() < (2e-2 if allow_bfloat16 else 2e-6)


@pytest.mark.parametrize("starts", [[0, 9], [0, 6, 4], [-1, 8]])
def test_sequences_outside_the_tokens_are_refused(starts):
    attention = EncoderAttention(cpu_context(num_threads=2), SPEC)
    with pytest.raises(IndexError, match="must ascend within 8 tokens"):
        attention(*fused_qkv(8), indices(sdk.PackedSequences, starts))


@pytest.mark.parametrize("shape", [(4, 6), (3, 7), (7,)])
def test_a_relative_bias_of_another_shape_is_refused(shape):
    with pytest.raises(ValueError, match="relative bias"):
        EncoderAttention(cpu_context(), SPEC, torch.zeros(shape))


@pytest.mark.parametrize("key_ends", [[3, 3, 4], [1, 1, 3], [3, 2, 3]])
def test_key_ends_outside_the_sequence_or_out_of_order_are_refused(key_ends):
    spec = sdk.AttentionSpec(1, 1, 1, 16, scale=1.0, block_size=16, cache_dtype=torch.float32)
    attention = Attention(cpu_context(num_threads=2), spec)
    attention.allocate(1)
    host = [np.array(field, np.int32) for field in ([0, 3], [3], [[0]], [0, 1, 2])]
    attention.plan(sdk.AttentionBatch(*host), sdk.AttentionBatch(*map(torch.from_numpy, host)))
    with pytest.raises(IndexError, match="key ends must ascend"):
        attention.attend_bidirectional(0, torch.zeros(3, 1, 16), indices(sdk.KeyEnds, key_ends))


@pytest.mark.parametrize("isa", usable_isas())
def test_the_polynomial_for_gelu_holds_over_the_whole_range(isa):
    gelu = Activation(cpu_context(isa), "gelu", gated=False)
    magnitudes = torch.cat([torch.linspace(0, 14, 50_000), torch.logspace(-30, 38, 2_000)])
    x = torch.stack([magnitudes, -magnitudes])

    error = (gelu(x) - functional.gelu(x.double())).abs()

    assert (error <= 3e-7 * x.abs()).all()
    assert error[1].max() < 1e-7  # where the result is small, however large the input
    assert gelu(torch.tensor([[-12.0, -1e38, torch.inf]])).tolist() == [[0, 0, torch.inf]]
    assert gelu(torch.tensor([[torch.nan]])).isnan()


def int16_linear(isa):
    """Row `i` has `i + 1` equal weights, so its own multiples give the largest integer sums."""
    weight = torch.ones(70, 70).tril()
    return weight, Linear(cpu_context(isa, allow_int16=True), sdk.LinearWeights(weight, None))


@pytest.mark.parametrize("isa", usable_isas())
def test_int16_sums_do_not_wrap_at_any_magnitude(isa):
    weight, linear = int16_linear(isa)
    magnitudes = 2.0 ** torch.arange(-149, 61, 0.7, dtype=torch.float64)
    x = (magnitudes[:, None, None] * weight).flatten(0, 1).float()
    expected = x.double() @ weight.double().T
    underflow = 70 * 2.0**-70
    assert ((linear(x) - expected).abs() <= 2**-12 * expected + underflow).all()


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("value", [2.0**64, -3e38, torch.inf, torch.nan])
def test_an_input_beyond_int16_scales_is_never_wrong_and_finite(isa, value):
    weight, linear = int16_linear(isa)
    x = torch.ones(3, 70)
    x[1, 0] = value
    output = linear(x)
    is_right = torch.isclose(output, x @ weight.T, rtol=2**-12)
    assert is_right[::2].all()
    assert (is_right[1] | ~output[1].isfinite()).all()
