"""Writes a small model with some layers quantized, and checks what Manyrail makes of it."""

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from manyrail import LLM
from manyrail.checkpoints.loader import open_weights
from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from tests.support.checkpoints import edit_json
from tests.support.compare import TOLERANCE, difference, greedy, random_prompt, run

SMALL = {"skip_tokenizer_init": True, "num_kv_blocks": 8, "max_model_len": 64}


def small_model(family="llama", intermediate_size=96, **options):
    """Its widths are multiples of 32, as the packing tools demand."""
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=288,
        hidden_size=64,
        intermediate_size=intermediate_size,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.normal_(float("norm" in name), 0.17, generator=generator)
    return model


def heavy_tailed(outputs, inputs):
    generator = torch.Generator().manual_seed(0)
    values, spreads = torch.randn(2, outputs, inputs, generator=generator)
    return (0.02 * values * (spreads / 2).exp()).bfloat16()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def save(folder, model, layers, config):
    """`layers` has, by module, the tensors that take the place of its weight."""
    tensors = model.state_dict()
    for module, params in layers.items():
        del tensors[f"{module}.weight"]
        tensors |= {f"{module}.{param}": tensor for param, tensor in params.items()}
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=config)
    copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    save_file(copies, folder / "model.safetensors")
    return folder


def weights_of(folder, quantization=None, load_format="auto", packs_narrow_codes=True):
    source = ModelSource.open(str(folder))
    model = read_model_config(source, discover())
    return open_weights(
        source, model, load_format, None, quantization, packs_narrow_codes=packs_narrow_codes
    )


def decode(weights, order=None):
    return Projection(weights, order).dequantize()


def random_mxfp4(*shape):
    """Blocks and scales for `[experts, outputs, inputs]`, and what transformers decodes."""
    *leading, inputs = shape
    blocks = torch.randint(256, (*leading, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, (*leading, inputs // 32), dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    return blocks, scales, decoded


def mxfp4_layer(outputs, inputs):
    """A layer as ModelOpt stores it, and its weight."""
    [blocks], [scales], [weight] = random_mxfp4(1, outputs, inputs)
    return {"weight": blocks.flatten(1), "weight_scale": scales}, weight


def nvfp4_layer(outputs, inputs):
    """A layer as ModelOpt stores it, and its weight."""
    layer, weight = mxfp4_layer(outputs, inputs)
    values = weight / (layer["weight_scale"] - 127.0).exp2().repeat_interleave(32, 1)
    scales = (torch.rand(outputs, inputs // 16) * 448).to(torch.float8_e4m3fn)
    global_scale = (1 + torch.rand(())) / 5000
    weight = values * (scales.float() * global_scale).repeat_interleave(16, 1)
    return layer | {"weight_scale": scales, "weight_scale_2": global_scale}, weight


def assert_runs_like(oracle, folder, **settings):
    with LLM(folder, dtype="float32", **SMALL, **settings) as llm:
        [result] = run(llm, random_prompt(20), greedy(3, logprobs=3, prompt_logprobs=3))
    largest, same_tokens = difference(oracle, result)
    assert largest < TOLERANCE and same_tokens


def assert_reads_as(folder, model, decoded, atol=0.0, **settings):
    """`decoded` has, by module, the weight that the format's own tool decodes."""
    weights = weights_of(folder)
    for module, expected in decoded.items():
        taken = weights.load_projection(module.removeprefix("model."), *expected.shape)
        torch.testing.assert_close(taken.dequantize(), expected, rtol=0, atol=atol)
        model.get_submodule(module).weight.copy_(expected)
    assert_runs_like(model, folder, **settings)
