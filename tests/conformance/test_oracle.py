"""The oracle and the tolerance, against sources that are neither they nor the reference."""

import ast
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors.nvfp4.base import unpack_fp4_from_uint8
from compressed_tensors.quantization import dequantize, preset_name_to_scheme
from transformers.activations import ACT2FN
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from manyrail_conformance import oracle
from manyrail_conformance.cases.engine.checkpoints import FAMILIES, write_model
from manyrail_conformance.cases.engine.encoder_checkpoints import (
    IMAGE_TOKEN_ID,
    write_bert,
    write_smolvlm,
)
from manyrail_conformance.cases.engine.recurrent_checkpoints import (
    RECURRENT_FAMILIES,
    write_recurrent_model,
)
from manyrail_conformance.cases.ops.activations import GPT_OSS_SWIGLU, gated_mlp
from manyrail_conformance.cases.ops.quant_formats import exact_inputs
from manyrail_conformance.cases.ops.variant import TensorFactory
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.platform import PlatformUnderTest
from manyrail_conformance.harness.tolerance import measure
from manyrail_conformance.oracle import ops, quantized
from manyrail_conformance.oracle.sampling import SamplingRow, philox, support


def test_philox_gives_random123s_known_answers():
    ones = 2**32 - 1
    assert philox([0] * 4, [0, 0]).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox([ones] * 4, [ones] * 2).tolist() == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]


@pytest.mark.parametrize("family", [*FAMILIES, *RECURRENT_FAMILIES])
def test_the_decoder_matches_transformers_on_its_own_checkpoint(family, tmp_path):
    ctx = CaseContext(PlatformUnderTest("reference"), family, {}, seed=0)
    write = write_model if family in FAMILIES else write_recurrent_model
    decoder = write(ctx, tmp_path, family, torch.float32, max_positions=64)
    token_ids = ctx.rng.integers(301, size=50).tolist()

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    theirs = model(torch.tensor([token_ids])).logits[0].log_softmax(-1).double()

    assert (decoder.logprobs(token_ids, torch.float64) - theirs).abs().max() < 1e-4


def test_the_text_encoder_matches_transformers_on_its_own_checkpoint(tmp_path):
    ctx = CaseContext(PlatformUnderTest("reference"), "bert", {}, seed=0)
    encoder = write_bert(ctx, tmp_path, torch.float32, max_positions=64)
    token_ids = ctx.rng.integers(301, size=50).tolist()
    token_types = [0] * 30 + [1] * 20

    model = transformers.AutoModel.from_pretrained(tmp_path).eval()
    output = model(torch.tensor([token_ids]), token_type_ids=torch.tensor([token_types]))

    ours = encoder.mean_pooled(token_ids, token_types, torch.float64)
    assert (ours - output.last_hidden_state[0].mean(0)).abs().max() < 1e-5


def test_the_vision_decoder_matches_transformers_on_its_own_checkpoint(tmp_path):
    ctx = CaseContext(PlatformUnderTest("reference"), "smolvlm", {}, seed=0)
    decoder = write_smolvlm(ctx, tmp_path, torch.float32, max_positions=64)
    token_ids = [7, 8, *[IMAGE_TOKEN_ID] * 16, 9]
    pixels = torch.from_numpy(ctx.rng.integers(256, size=(32, 32, 3)))

    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path).eval()
    pixel_values = (pixels / 127.5 - 1).movedim(-1, 0)[None, None]
    theirs = model(torch.tensor([token_ids]), pixel_values=pixel_values).logits[0].log_softmax(-1)

    ours = replace(decoder, images={2: pixels}).logprobs(token_ids, torch.float64)
    assert (ours - theirs).abs().max() < 1e-4


@pytest.mark.parametrize("seed", range(5))
def test_the_filters_match_those_of_transformers(seed):
    logits = 2 * np.random.default_rng(seed).standard_normal(200)
    scores = torch.from_numpy(logits / 1.3)[None]
    for warper in (
        transformers.MinPLogitsWarper(0.02),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.8),
    ):
        scores = warper(None, scores)

    ours = support(SamplingRow(logits, temperature=1.3, min_p=0.02, top_k=30, top_p=0.8))

    assert sorted(ours) == scores[0].isfinite().nonzero().flatten().tolist()


def randomized(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.normal_()
    return module.requires_grad_(False)


@pytest.mark.parametrize(
    ("num_experts", "num_groups", "top_groups", "renormalize"),
    [(256, 8, 4, True), (384, 1, 1, True), (160, 8, 3, False)],
)
def test_grouped_routing_matches_deepseek_v3(num_experts, num_groups, top_groups, renormalize):
    config = transformers.DeepseekV3Config(
        hidden_size=8,
        moe_intermediate_size=4,
        n_routed_experts=num_experts,
        n_shared_experts=1,
        num_experts_per_tok=8,
        n_group=num_groups,
        topk_group=top_groups,
        norm_topk_prob=renormalize,
        routed_scaling_factor=2.5,
        experts_implementation="eager",
    )
    moe = randomized(DeepseekV3MoE(config))
    bias = moe.gate.e_score_correction_bias.mul_(0.2).sub_(2)
    x = torch.randn(40, 8) / 2
    logits, their_weights, their_ids = moe.gate(x)
    their_ids, order = their_ids.sort()

    ids, weights = ops.grouped_route(
        logits.double(),
        bias,
        top_k=8,
        num_groups=num_groups,
        top_groups=top_groups,
        renormalize=renormalize,
        scale=2.5,
        num_shared_experts=1,
    )

    assert ids[:, :8].equal(their_ids)
    torch.testing.assert_close(weights[:, :8].float(), their_weights.gather(1, order))
    experts = [
        expert("silu", gate_up, down)
        for gate_up, down in zip(moe.experts.gate_up_proj, moe.experts.down_proj, strict=True)
    ]
    ours = ops.moe(x, ids, weights, [*experts, moe.shared_experts])
    torch.testing.assert_close(ours, moe(x), rtol=1e-4, atol=1e-4)


def expert(kind, gate_up, down, gate_up_bias=None, down_bias=None):
    return partial(
        gated_mlp,
        gate_up=partial(ops.linear, weight=gate_up, bias=gate_up_bias),
        down=partial(ops.linear, weight=down, bias=down_bias),
        kind=kind,
    )


def test_clamped_experts_with_biases_match_gpt_oss():
    config = transformers.GptOssConfig(
        hidden_size=16, intermediate_size=12, num_local_experts=4, experts_implementation="eager"
    )
    theirs = randomized(GptOssExperts(config).double())
    x = 2 * torch.randn(30, 16, dtype=torch.float64)  # a third of gate and up pass the limit
    x[3, 0] = torch.nan
    weights, ids = torch.rand(30, 4, dtype=torch.float64).topk(2)
    rows = [*range(0, 24, 2), *range(1, 24, 2)]  # they interleave gate and up

    experts = [
        expert(
            GPT_OSS_SWIGLU,
            theirs.gate_up_proj[index].T[rows],
            theirs.down_proj[index].T,
            theirs.gate_up_proj_bias[index, rows],
            theirs.down_proj_bias[index],
        )
        for index in range(4)
    ]

    ours = ops.moe(x, ids, weights, experts)
    torch.testing.assert_close(ours, theirs(x, ids, weights), equal_nan=True)


def test_the_sigmoid_matches_that_of_transformers():
    x = torch.linspace(-800, 800, 3201, dtype=torch.float64)
    torch.testing.assert_close(ops.activation(x, "sigmoid"), ACT2FN["sigmoid"](x))


def test_mxfp4_is_read_as_transformers_reads_gpt_oss():
    codes = torch.arange(256, dtype=torch.uint8).tile(255, 1)  # every byte, with every scale
    scales = ((torch.arange(255)[:, None] + torch.arange(16)) % 255).to(torch.uint8)

    ours = quantized.dequantize("mxfp4", codes, 32, scales, None)

    blocks = codes.view(1, 255, 16, 16)
    assert ours.equal(convert_moe_packed_tensors(blocks, scales[None], dtype=torch.float64)[0].T)


def test_nvfp4_is_read_as_compressed_tensors_reads_it():
    codes = torch.arange(256, dtype=torch.uint8).tile(127, 1)
    scale_bytes = ((torch.arange(127)[:, None] + torch.arange(32)) % 127).to(torch.uint8)
    scales = scale_bytes.view(torch.float8_e4m3fn)
    global_scale = torch.tensor([37.0])  # which they divide by

    ours = quantized.dequantize("nvfp4", codes, 16, scales, None, 1 / global_scale.expand(127))

    theirs = dequantize(
        unpack_fp4_from_uint8(codes, 127, 512, torch.float32),
        scales.float(),
        args=preset_name_to_scheme("NVFP4A16", ["Linear"]).weights,
        global_scale=global_scale,
    )
    torch.testing.assert_close(ours.float(), theirs, rtol=1e-6, atol=0)


def test_float8_codes_are_read_as_torch_reads_them():
    codes = torch.tensor([[byte for byte in range(256) if byte & 127 != 127]], dtype=torch.uint8)
    ours = quantized.dequantize("fp8", codes, 254, torch.ones(1, 1), None)
    assert ours.equal(codes.view(torch.float8_e4m3fn).double())


def test_int4_weights_are_read_as_gguf_reads_q4_1():
    values = np.random.default_rng(0).standard_normal((6, 32), np.float32)
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.Q4_1)
    scales, lows = torch.from_numpy(blocks[:, :4].copy().view(np.float16)).double().split(1, 1)
    nibbles = np.hstack([blocks[:, 4:] & 15, blocks[:, 4:] >> 4])
    codes = torch.from_numpy(nibbles[:, 0::2] | nibbles[:, 1::2] << 4)

    ours = quantized.dequantize(
        "int4", codes.view(3, 32), 32, scales.view(3, 2), (lows + 8 * scales).view(3, 2)
    )

    theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_1)
    assert np.abs(ours.view(6, 32).numpy() - theirs).max() < 1e-6


def test_inputs_are_rounded_as_gguf_rounds_to_q8_0():
    x = np.random.default_rng(0).standard_normal((4, 96), np.float32)
    kind = gguf.GGMLQuantizationType.Q8_0
    theirs = gguf.dequantize(gguf.quantize(x, kind), kind)  # whose scales are float16
    ours = quantized.fake_quantize_inputs(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(ours, theirs, rtol=2**-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("length", [16, 32])
def test_exact_inputs_survive_every_permitted_rounding(dtype, length):
    ctx = CaseContext(PlatformUnderTest("reference"), "whole", {}, seed=0)
    x = exact_inputs(TensorFactory(ctx, dtype, dtype), 30, 203)
    assert quantized.fake_quantize_inputs(x).equal(x)
    for run in torch.nn.functional.pad(x.double(), (0, 1)).split(length, dim=1):
        step = run.abs().amax(1, keepdim=True) / 127
        assert not (run / step).frac().any()


def test_the_oracle_imports_nothing_from_manyrail():
    imports = [
        ast.unparse(node)
        for path in Path(oracle.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    ours = [line for line in imports if "manyrail" in line]
    assert ours
    assert [line for line in ours if not line.startswith(f"from {oracle.__name__}")] == []


@pytest.mark.parametrize(
    ("actual", "baseline"),
    [
        ([[1e6, 1e6], [1.0, 1.001]], [[1e6, 1e6], [1.0, 1.0]]),  # beside a large row
        ([[1e6, 1e6], [1.0, torch.nan]], [[1e6, 1e6], [1.0, torch.nan]]),  # where torch fails too
        ([[1e6, 1e6], [1.0, 2.0]], [[1e6, torch.inf], [1.0, 1.0]]),  # where torch overflows
    ],
)
def test_an_error_cannot_hide(actual, baseline):
    exact = torch.tensor([[1e6, 1e6], [1.0, 1.0]], dtype=torch.float64)

    error, allowed, worst = measure(torch.tensor(actual), exact, torch.tensor(baseline))

    assert error > allowed
    assert worst == (1, 1)
