"""Quantized formats in the families whose layers are fused, renamed or many."""

import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from manyrail import LLM, CheckpointError
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.checkpoints.quantized.config import read_quantization_config
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from tests.quantization.support import SMALL, assert_runs_like
from tests.quantization.test_stored import AWQ, GPTQ, INT4, compressed, words
from tests.support.checkpoints import edit_json, model_of, random_config
from tests.support.compare import load_oracle

SIZES = {"hidden_size": 96, "intermediate_size": 64}
OPTIONS = {"qwen3-moe": {"moe_intermediate_size": 32}}
LAYERS = r"(?!.*vision).*layers\.\d+\.(self_attn|mlp|block_sparse_moe)\..*(_proj|w[123])"


def integers(outputs, inputs, groups):
    """Random codes, zeros and scales, with a column for each output, and their weight."""
    codes, zeros = (
        torch.randint(16, (inputs, outputs)),
        torch.randint(6, 10, (inputs // 32, outputs)),
    )
    scales = (0.02 + torch.rand(zeros.shape) / 40).half()
    return codes, zeros, scales, ((codes - zeros[groups]) * scales[groups].float()).t()


def awq(outputs, inputs):
    codes, zeros, scales, weight = integers(outputs, inputs, torch.arange(inputs) // 32)
    places = [0, 4, 1, 5, 2, 6, 3, 7]
    params = {"qweight": words(codes, places), "qzeros": words(zeros, places), "scales": scales}
    return params, weight


def ordered_gptq(outputs, inputs):
    groups = torch.randperm(inputs, dtype=torch.int32) // 32
    codes, zeros, scales, weight = integers(outputs, inputs, groups)
    params = {"qweight": words(codes.t()).t(), "qzeros": words(zeros - 1), "scales": scales}
    return params | {"g_idx": groups}, weight


def fp8(outputs, inputs):
    codes, scale = torch.randn(outputs, inputs).to(torch.float8_e4m3fn), 0.1 + torch.rand(()) / 9
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def packed(outputs, inputs):
    codes, scales = (
        torch.randint(16, (outputs, inputs)),
        0.02 + torch.rand(outputs, inputs // 32) / 40,
    )
    weight = (codes - 8) * scales.repeat_interleave(32, 1)
    return {"weight_packed": words(codes), "weight_scale": scales}, weight


FORMATS = {awq: AWQ, ordered_gptq: GPTQ, fp8: {"quant_method": "fp8"}, packed: compressed(INT4)}


def quantize(dense, make, modules=LAYERS, config=None):
    """Gives a checkpoint new layers, and returns a copy that has them quantized."""
    torch.manual_seed(0)
    folder = shutil.copytree(dense, dense.with_name("quantized"))
    decoded, tensors = load_file(folder / "model.safetensors"), {}
    for name, tensor in decoded.items():
        if re.fullmatch(modules, module := name.removesuffix(".weight")):
            params, weight = make(*tensor.shape)
            decoded[name] = weight.contiguous()
            tensors |= {f"{module}.{param}": x.contiguous() for param, x in params.items()}
        else:
            tensors[name] = decoded[name] = tensor.clone()
    save_file(decoded, dense / "model.safetensors")
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config or FORMATS[make])
    return folder


def write(tmp_path, variant):
    config = random_config(variant, **SIZES | OPTIONS.get(variant, {}))
    model_of(config).save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


@pytest.mark.parametrize("make", [awq, ordered_gptq, fp8])
@pytest.mark.parametrize("variant", ["phi3-longrope", "mixtral", "qwen3-moe"])
def test_fused_layers_and_experts(tmp_path, variant, make, caplog):
    folder = quantize(dense := write(tmp_path, variant), make)
    assert_runs_like(load_oracle(dense), folder)
    is_slow = make is ordered_gptq and variant != "phi3-longrope"
    assert caplog.text.count("Every expert will run on every token") == is_slow


@pytest.mark.parametrize(
    ("as_published", "target"),
    [(True, r"re:language_model\.model\.layers"), (False, r"re:model\.language_model\.layers")],
)
def test_a_multimodal_gemmas_targets(tmp_path, as_published, target):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    text = random_config("gemma3", **SIZES)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(model_of(text).model.state_dict())
    whole.save_pretrained(dense := tmp_path / "dense", save_original_format=as_published)
    folder = quantize(dense, packed)
    edit_json(folder / "config.json", quantization_config=compressed(INT4, [target]))
    assert_runs_like(load_oracle(dense), folder)


def test_other_places_for_the_quantization_config(tmp_path):
    folder = quantize(dense := write(tmp_path, "llama"), packed)
    edit_json(folder / "config.json", ["quantization_config"], compression_config=compressed(INT4))
    assert_runs_like(load_oracle(dense), folder)
    nested = ConfigReader({"text_config": {"quantization_config": AWQ}})
    assert read_quantization_config(nested).method == "awq"
    assert read_quantization_config(ConfigReader({"compression_config": {"rank": 8}})) is None


def test_an_early_gptq_file_is_judged_with_the_config(tiny_copy):
    (tiny_copy / "quantize_config.json").write_text('{"bits": 3}')
    with pytest.raises(CheckpointError, match=r"quantize_config\.json .*bits=3"):
        read_model_config(ModelSource(tiny_copy), discover())


def test_a_tied_head_that_was_quantized_apart_from_its_table(tmp_path):
    folder = quantize(dense := write(tmp_path, "llama"), packed, "lm_head")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_runs_like(load_oracle(dense), folder)


def test_a_table_with_activation_order_is_refused(tmp_path):
    config = random_config("llama", **SIZES)
    config.vocab_size = 304  # GPTQ packs eight outputs' zeros in a word
    model_of(config).save_pretrained(dense := tmp_path / "dense")
    tensors = load_file(dense / "model.safetensors")
    del tensors["model.embed_tokens.weight"]
    save_file({name: x.clone() for name, x in tensors.items()}, dense / "model.safetensors")
    edit_json(dense / "config.json", tie_word_embeddings=True)
    with pytest.raises(CheckpointError, match="table with activation order"):
        LLM(quantize(dense, ordered_gptq, "lm_head"), **SMALL)
