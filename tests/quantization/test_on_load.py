from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from manyrail import LLM, CheckpointError, SettingsError
from manyrail.checkpoints.quantized.affine import to_affine
from manyrail.checkpoints.quantized.quantize import to_fp8, to_int8
from manyrail.sdk import LinearWeights
from tests.quantization.support import SMALL, assert_runs_like, decode, heavy_tailed, weights_of
from tests.support.checkpoints import edit_json, random_model

to_int4 = partial(to_affine, bits=4)


def test_int8_takes_the_nearest_of_255_steps():
    weight = heavy_tailed(700, 333)  # several slices
    step = weight.float().abs().amax(1, keepdim=True) / 127
    assert ((decode(to_int8(weight)) - weight).abs() <= 0.501 * step).all()


def test_fp8_keeps_four_significant_bits_and_each_rows_largest():
    weight = heavy_tailed(700, 333).float() * torch.logspace(-20, 20, 700)[:, None]
    weight[5] = 0
    largest = weight.abs().amax(1, keepdim=True)
    decoded = decode(to_fp8(weight))
    smallest_step = largest / 448 / 2**9
    assert ((decoded - weight).abs() <= (weight.abs() / 16).maximum(smallest_step / 2)).all()
    torch.testing.assert_close(decoded.abs().amax(1, keepdim=True), largest, rtol=1e-6, atol=0)


@pytest.mark.parametrize("convert", [to_int8, to_int4])
def test_zero_and_vanishing_weights_become_zero(convert):
    assert not decode(convert(torch.tensor([[0.0], [1e-30], [-1e-44]]).expand(3, 64))).any()


@pytest.mark.parametrize("convert", [to_int8, to_int4, to_fp8])
def test_the_result_depends_on_neither_threads_nor_other_rows(convert):
    weight, before = heavy_tailed(300, 1024), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = decode(convert(weight))
        torch.set_num_threads(1)
        assert together.equal(torch.cat([decode(convert(rows)) for rows in weight.split(7)]))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("variant", "layout"),
    [("llama", "int8"), ("gpt2", "int8"), ("llama", "fp8")],
)
def test_the_model_is_transformers_with_those_weights(checkpoint, variant, layout):
    oracle = random_model(variant)
    for name, parameter in oracle.named_parameters():
        if parameter.ndim == 2 and "wpe" not in name:
            in_layer = ".layers." in name or ".h." in name
            matrix = parameter.t() if ".h." in name else parameter
            convert = {"int8": to_int8, "fp8": to_fp8}[layout]
            matrix.copy_(decode((convert if in_layer else to_int8)(matrix)))
    assert_runs_like(oracle, checkpoint(variant), quantization=layout)


@pytest.mark.parametrize(
    ("module", "inputs", "layout"),
    [
        ("layers.0.mlp.gate_proj", 64, "int4"),
        ("layers.0.mlp.down_proj", 63, "int8"),
        ("layers.0.linear_attn.in_proj_a", 64, "int8"),
        ("layers.0.mlp.gate", 64, None),
        ("embed_positions", 64, None),
    ],
)
def test_what_int4_does_with_each_layer(tiny, module, inputs, layout):
    taken = weights_of(tiny, "int4", "dummy").load_projection(module, 8, inputs).weights
    assert isinstance(taken, LinearWeights) if layout is None else taken.layout == layout


@pytest.mark.parametrize(
    ("layout", "value"),
    [*product(["int8", "int4", "fp8"], [torch.nan, -torch.inf]), ("int8", 1e9), ("int4", 1e9)],
)
def test_a_weight_that_no_scale_can_hold_is_named(tiny_copy, layout, value):
    tensors = {name: x.clone() for name, x in load_file(tiny_copy / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][5, 40] = value
    save_file(tensors, tiny_copy / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"cannot quantize layers\.1\.mlp\.up_proj"):
        weights_of(tiny_copy, layout).load_projection("layers.1.mlp.up_proj", 100, 72)


@pytest.mark.parametrize(
    ("stored", "settings", "reason"),
    [
        (None, {"quantization": "mxfp4"}, "the checkpoint is not quantized; int8, int4 and fp8"),
        ("awq", {"quantization": "fp8"}, r"already quantized \(awq\)"),
        (None, {"load_format": "gguf"}, "the model is not a GGUF file"),
        ("awq", {"quantization": "gptq"}, "the checkpoint is in the format awq"),
        ("awq", {"quantization": "int8"}, r"already quantized \(awq\)"),
    ],
)
def test_a_setting_at_odds_with_the_checkpoint(tiny_copy, stored, settings, reason):
    edit_json(tiny_copy / "config.json", quantization_config=stored and {"quant_method": stored})
    (tiny_copy / "model.safetensors").unlink()  # it is refused before the weights are looked for
    with pytest.raises(SettingsError, match=reason):
        LLM(tiny_copy, **SMALL, **settings)
