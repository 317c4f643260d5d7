"""`serve --check` against real starts."""

import pytest

from manyrail import LLM
from manyrail.config.engine import EngineSettings
from manyrail.sdk import Memory
from manyrail.sdk.errors import SettingsError
from manyrail.server.check import check_start
from manyrail_platforms.cpu.platform import CpuPlatform
from tests.quantization.support import nvfp4_layer, projections, save, small_model
from tests.support.checkpoints import edit_json
from tests.support.families import FAMILIES, write_family

SIZED = {"kv_cache_memory_bytes": "8M", "max_num_seqs": 16}
# The kernels of most ops are not built.
NOT_PLANNED = ("suppliers", "not_invariant")


def check(folder, **given):
    return check_start(EngineSettings.from_values({"model": folder} | given))


def assert_plans_alike(folder, weight_tolerance=0.0, **given):
    with LLM(folder, **SIZED, **given) as llm:
        real = dict(vars(llm._core.info))
    planned = dict(vars(check(folder, **SIZED, **given).info))
    for name in NOT_PLANNED:
        del real[name], planned[name]
    expected = pytest.approx(real.pop("rank_weight_bytes"), rel=weight_tolerance)
    assert planned.pop("rank_weight_bytes") == expected
    assert planned == real


@pytest.mark.parametrize(
    ("variant", "given"),
    [
        ("llama", {}),
        ("llama-biased-tied", {"dtype": "bfloat16", "enable_lora": True}),
        ("qwen3-moe", {"quantization": "int4"}),
        ("gemma3", {"quantization": "fp8", "kv_cache_dtype": "int8"}),
        ("llama", {"runner": "pooling"}),
    ],
)
def test_the_plan_is_that_of_a_start(checkpoint, variant, given):
    assert_plans_alike(checkpoint(variant), **given)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(tmp_path, name):
    assert_plans_alike(write_family(tmp_path, name), max_model_len=256)


@pytest.mark.slow
def test_ranks(tiny):
    # The first rank of a stage stands for all, and has one more of the 301 tokens.
    assert_plans_alike(tiny, 0.005, tensor_parallel_size=2, pipeline_parallel_size=2)


def test_the_transformers_backend(tiny):
    # A start counts only the weights that our kernels take, and so no norm's.
    assert_plans_alike(tiny, 0.005, model_impl="transformers")


def test_a_quantized_checkpoint(tmp_path):
    model = small_model()
    layers = {name: nvfp4_layer(*each.weight.shape)[0] for name, each in projections(model).items()}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    assert_plans_alike(save(tmp_path, model, layers, config), skip_tokenizer_init=True)


def test_the_cache_gets_what_the_weights_leave(tiny, monkeypatch):
    given = {"platform": "cpu", "gpu_memory_utilization": 0.5, "max_num_seqs": 8}
    given |= {"max_model_len": 1024, "hf_overrides": {"max_position_embeddings": 1 << 16}}
    free = 256 << 20
    monkeypatch.setattr(CpuPlatform, "memory", lambda _: Memory(free, free))
    with LLM(tiny, **given) as llm:
        real = llm._core.info
    planned = check(tiny, **given).info
    # This memory does not shrink as a real model loads.
    model_bytes = (real.num_blocks - planned.num_blocks) * real.bytes_per_block
    assert real.rank_weight_bytes[0] < model_bytes < 1.25 * real.rank_weight_bytes[0]
    with pytest.raises(SettingsError, match=r"the model takes .* but 256.* is free"):
        check(tiny, **given | {"hf_overrides": {"vocab_size": 1 << 30}})


@pytest.mark.parametrize(
    "given",
    [
        {"max_model_len": 2000},
        {"max_model_len": 1000, "num_kv_blocks": 4},
        {"tensor_parallel_size": 5},
        {"tool_call_parser": "hermit"},
        {"chat_template": "{% if %}"},
        {"quantization": "awq"},
        {"load_format": "gguf"},
        {"attention_backend": "other"},
        {"override_generation_config": {"top_p": 7}},
    ],
)
def test_the_error_is_that_of_a_start(tiny, given):
    with pytest.raises(SettingsError) as real:
        LLM(tiny, **given)
    with pytest.raises(SettingsError) as checked:
        check(tiny, **given)
    assert str(checked.value) == str(real.value)


def test_no_weights_are_downloaded(hub, tiny_copy):
    edit_json(tiny_copy / "config.json", dtype="bfloat16")
    for name in ("org/model", "org/draft"):
        hub.publish(name, tiny_copy)
    draft = {"model": "org/draft", "num_speculative_tokens": 2}
    report = str(check("org/model", num_kv_blocks=200, speculative_config=draft))
    assert "bfloat16 weights" in report
    assert "200 blocks = 3,200 tokens" in report
    assert "256, or 3 that fill the context" in report
    with pytest.raises(SettingsError, match="cannot be checked without its weights"):
        check("org/model/model.gguf")
    assert "config.json" in hub.downloads()
    assert not [name for name in hub.downloads() if name.endswith((".safetensors", ".gguf"))]
