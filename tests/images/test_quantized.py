"""Quantized multimodal checkpoints, against transformers on the weights that they decode to."""

import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.images.support import IMAGE_FAMILIES, ImageOracle, picture, write_image_family
from tests.models.support import engine
from tests.quantization.test_stored import words
from tests.support.checkpoints import edit_json
from tests.support.compare import greedy, run

pytestmark = pytest.mark.slow

GROUP_SIZE = 8
FP8 = FineGrainedFP8Config(weight_block_size=(GROUP_SIZE, GROUP_SIZE))
AWQ = {"quant_method": "awq", "group_size": GROUP_SIZE, "version": "GEMM"}
TEXT_LAYERS = r"language_model.*_proj"
ALL_LAYERS = r"(_proj|attn\.qkv|attn\.proj|linear_(fc)?\d|merging_layer)"


def fp8_layer(weight):
    quantizer = SimpleNamespace(quantization_config=FP8)
    codes, scales = Fp8Quantize(quantizer).convert({"x.weight": weight}).values()
    layer = {"weight": codes, "weight_scale_inv": scales}
    return layer, Fp8Dequantize(quantizer).convert(dict(layer))["weight"]


def awq_layer(weight):
    groups = weight.T.unflatten(0, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(1, keepdim=True) / 7).half()
    steps = (groups / scales).round()
    places = [0, 4, 1, 5, 2, 6, 3, 7]
    layer = {
        "qweight": words(steps.flatten(0, 1).long() + 8, places),
        "qzeros": words(torch.full(scales[:, 0].shape, 8), places),
        "scales": scales[:, 0],
    }
    return layer, (steps * scales).flatten(0, 1).T


@pytest.mark.parametrize("name", ["qwen3-vl", "ministral-3"])
@pytest.mark.parametrize("modules", [TEXT_LAYERS, ALL_LAYERS], ids=["dense tower", "all"])
@pytest.mark.parametrize(
    ("config", "quantize"), [(FP8.to_dict(), fp8_layer), (AWQ, awq_layer)], ids=["fp8", "awq"]
)
def test_it_runs_like_its_decoded_weights(tmp_path, name, modules, config, quantize):
    family = IMAGE_FAMILIES[name]
    path = write_image_family(tmp_path, family) / "model.safetensors"
    decoded = {key: tensor.clone() for key, tensor in load_file(path).items()}
    stored = dict(decoded)
    for key in filter(re.compile(rf"{modules}\.weight$").search, list(decoded)):
        layer, decoded[key] = quantize(stored.pop(key))
        stored |= {key.removesuffix("weight") + param: layer[param] for param in layer}
    assert len(stored) > len(decoded)

    def save(tensors):
        path.unlink()  # which the oracle may have mapped
        save_file({key: x.contiguous() for key, x in tensors.items()}, path, {"format": "pt"})

    save(decoded)
    oracle = ImageOracle.load(tmp_path, family)
    save(stored)
    edit_json(tmp_path / "config.json", quantization_config=config)
    prompt = family.prompt("What is {}?", picture(50, 30))
    with engine(tmp_path) as llm:
        oracle.assert_matches(prompt, run(llm, prompt, greedy(3, logprobs=3, prompt_logprobs=3))[0])
