"""`quantization="int4"` on whole models: each matrix's bits, its inputs' importance, the result."""

import math

import pytest
import torch
import transformers

from manyrail import LLM
from manyrail.checkpoints.quantized import int4_recipe
from manyrail.checkpoints.quantized.importance import InputImportance
from manyrail.checkpoints.quantized.online import QuantizedOnLoad
from manyrail.checkpoints.source import ModelSource
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from tests.gguf.support import SIZES, llama_tensors, metadata, write
from tests.quantization.support import SMALL, decode, weights_of
from tests.support.checkpoints import model_of, random_model, write_checkpoint
from tests.support.compare import TOLERANCE, difference, greedy, random_prompt, run
from tests.support.families import FAMILIES, load_family_oracle, write_family


def config_of(folder):
    return read_model_config(ModelSource.open(str(folder)), discover())


def shaped(folder, family, hidden, intermediate, layers, heads, kv_heads, vocab, **options):
    """A model's config alone, and the shape of each of its matrices but the routers."""
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        **options,
    )
    config.save_pretrained(folder)
    model = config_of(folder)
    shapes = {"embed_tokens": (vocab, hidden)}
    if not config.tie_word_embeddings:
        shapes["lm_head"] = (vocab, hidden)
    for path, target in model.lora_targets.items():
        if path.endswith("_proj"):
            shapes[path] = (sum(target.output_sizes.values()), target.input_size)
    for layer in range(layers if "num_experts" in options else 0):
        for name in ("gate_proj", "up_proj", "down_proj"):  # one expert's name stands for all
            rows = options["num_experts"] * options["moe_intermediate_size"]
            shapes[f"layers.{layer}.mlp.experts.0.{name}"] = (rows, hidden)
    return model, shapes


TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 128, "moe_intermediate_size": 768, "head_dim": 128}


@pytest.mark.parametrize(
    ("sizes", "options", "q4_k_m_megabytes"),
    [
        # The tensors that llama-quantize wrote.
        (("llama", 576, 1536, 30, 9, 3, 49152), TIED, 103.5),
        (("llama", 960, 2560, 32, 15, 5, 49152), TIED, 268.5),
        (("gpt2", 768, 3072, 12, 12, 12, 50257), TIED, 85.8),
        # By its rule: 6.5625 bits for the head and half the layers' `v` and `down`, or else 4.5.
        (("llama", 4096, 14336, 32, 32, 8, 128256), {}, 4911),
        (("qwen3_moe", 2048, 6144, 48, 32, 4, 151936), EXPERTS, 18499),
    ],
    ids=["smollm2-135m", "smollm2-360m", "gpt2", "llama-8b", "qwen3-30b-a3b"],
)
def test_it_takes_no_more_bytes_than_q4_k_m(tmp_path, sizes, options, q4_k_m_megabytes):
    model, shapes = shaped(tmp_path, *sizes, **options)
    num_bytes = 0
    for path, (outputs, inputs) in shapes.items():
        code_bytes = inputs * int4_recipe.choose_bits(model, path) / 8
        num_bytes += outputs * (code_bytes + 2 * inputs / 32 + 4 * math.ceil(inputs / 256))
    assert 0.85 * q4_k_m_megabytes < num_bytes / 1e6 < q4_k_m_megabytes


def test_which_matrices_get_five_bits(tmp_path):
    model, shapes = shaped(tmp_path, "llama", 4096, 14336, 32, 32, 8, 128256)
    wide = {path for path in shapes if int4_recipe.choose_bits(model, path) == 5}
    assert wide == {
        "lm_head",
        *(f"layers.{layer}.self_attn.{name}_proj" for layer in range(32) for name in "qkv"),
        *(f"layers.{layer}.mlp.down_proj" for layer in (0, 1, 30, 31)),
        "layers.31.mlp.gate_proj",
        "layers.31.mlp.up_proj",
    }


@pytest.mark.parametrize(
    ("packs_narrow_codes", "query", "head"),
    [(True, ("int8", 32), ("int8", 32)), (False, ("int4", 32), ("int8", 64))],
)
def test_a_fifth_bit_is_spent_only_where_it_costs_one(tiny, packs_narrow_codes, query, head):
    weights = weights_of(tiny, "int4", "dummy", packs_narrow_codes)
    for module, expected in {"layers.0.self_attn.q_proj": query, "lm_head": head}.items():
        quantized = weights.load_projection(module, 8, 64).weights
        assert (quantized.layout, quantized.group_size) == expected


def test_tables_are_int8_unless_the_norm_before_the_head_is_known(tiny):
    def group_size(weights):
        return weights.load_projection("lm_head", 8, 64).weights.group_size

    assert group_size(weights_of(tiny, "int4", "dummy")) == 32
    assert group_size(QuantizedOnLoad(weights_of(tiny, None, "dummy"), "int4")) == 64


@pytest.mark.parametrize("variant", ["llama", "phi3", "gemma3"])
def test_importance_follows_the_norm_and_the_layers_before(tmp_path, variant):
    model = random_model(variant)
    first, second = model.model.layers[:2]
    second.input_layernorm.weight[7] = 3
    first.mlp.down_proj.weight[11] *= 2
    write_checkpoint(tmp_path, model=model)
    importance = InputImportance(weights_of(tmp_path), config_of(tmp_path))

    def assert_estimate(module, shape, expected):
        expected = (expected / expected.median()).clamp(1 / 8, 1024)
        torch.testing.assert_close(importance.estimate(module, *shape), expected)
        return expected

    def expected_after(norm, *writers):
        gain = norm(torch.ones_like(norm.weight))
        return gain.square() * sum(writer.weight.square().sum(1) for writer in writers) ** 3

    writers = [first.self_attn.o_proj, first.mlp.down_proj]
    hidden, intermediate = first.mlp.down_proj.weight.shape
    expected = expected_after(second.input_layernorm, *writers)
    assert_estimate("layers.1.self_attn.v_proj", (8, hidden), expected)
    assert importance.estimate("layers.1.self_attn.o_proj", hidden, hidden) is None

    norm = getattr(first, "pre_feedforward_layernorm", first.post_attention_layernorm)
    inputs = assert_estimate("layers.0.mlp.up_proj", (8, hidden), expected_after(norm, writers[0]))
    gate_up = torch.cat([p for name, p in first.mlp.named_parameters() if "down" not in name])
    gate, up = (gate_up.square() @ inputs).chunk(2)
    assert_estimate("layers.0.mlp.down_proj", (hidden, intermediate), gate * up)


def test_a_damaged_matrix_spoils_no_other(tmp_path):
    model = random_model("llama")
    model.model.layers[0].self_attn.o_proj.weight[3, 3] = torch.nan
    weights = weights_of(write_checkpoint(tmp_path, model=model), "int4")
    assert weights.load_projection("layers.1.mlp.up_proj", 100, 72).dequantize().isfinite().all()


def assert_runs_like_its_weights(oracle, folder, monkeypatch):
    """Gives the oracle each row as it was quantized. Rows are found by value, whatever the name."""
    quantize, quantized_rows = QuantizedOnLoad._quantize_matrix, {}

    def record(self, module, leaf_name, weight):
        weights = quantize(self, module, leaf_name, weight)
        for dense, row in zip(weight.float(), decode(weights), strict=True):
            quantized_rows[dense.numpy().tobytes()] = row
        return weights

    monkeypatch.setattr(QuantizedOnLoad, "_quantize_matrix", record)
    with LLM(folder, dtype="float32", quantization="int4", **SMALL | {"num_kv_blocks": 64}) as llm:
        [result] = run(llm, random_prompt(20), greedy(3, logprobs=3, prompt_logprobs=3))
    assert difference(oracle, result)[0] > 10 * TOLERANCE

    for parameter in oracle.parameters():
        for matrix in parameter.view(-1, *parameter.shape[-2:]) if parameter.ndim > 1 else ():
            for row in (*matrix, *matrix.T):
                row.copy_(quantized_rows.get(row.numpy().tobytes(), row))
    largest, same_tokens = difference(oracle, result)
    assert largest < TOLERANCE and same_tokens


@pytest.mark.parametrize("variant", ["llama-biased-tied", "gpt2"])
def test_the_model_is_transformers_with_those_weights(checkpoint, monkeypatch, variant):
    assert_runs_like_its_weights(random_model(variant), checkpoint(variant), monkeypatch)


def test_a_dense_gguf_file_is_quantized_too(tmp_path):
    model = model_of(transformers.LlamaConfig(**SIZES))
    from_file = weights_of(write(tmp_path / "m.gguf", metadata(), llama_tensors(model)), "int4")
    from_folder = weights_of(write_checkpoint(tmp_path / "folder", model=model), "int4")
    module = "layers.1.mlp.down_proj", 64, 96
    assert from_file.load_projection(*module).equals(from_folder.load_projection(*module))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "qwen3.5" else pytest.mark.slow) for name in FAMILIES],
)
def test_every_family_is_transformers_with_those_weights(tmp_path, monkeypatch, name):
    write_family(tmp_path, name)
    assert_runs_like_its_weights(load_family_oracle(tmp_path), tmp_path, monkeypatch)
