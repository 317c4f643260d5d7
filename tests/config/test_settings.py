from pathlib import Path

import numpy as np
import pytest
import torch

from manyrail import LLM, SettingsError
from manyrail.config.engine import EngineSettings

YAML = "# café\nmodel: m\n\nmax-num-seqs: 8\nenable_prefix_caching: false\n"
MEANT = EngineSettings(model="m", max_num_seqs=8, enable_prefix_caching=False)


def read(**values):
    return EngineSettings.from_values({"model": "m"} | values)


@pytest.fixture
def from_file(tmp_path):
    def load(content, **given):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return EngineSettings.from_values({"config": path} | given)

    return load


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("model", Path("a/b"), "a/b"),
        ("dtype", torch.bfloat16, "bfloat16"),
        ("dtype", "half", "float16"),
        ("kv_cache_dtype", "fp8_e4m3", "fp8"),
        ("kv_cache_dtype", torch.float8_e4m3fn, "fp8"),
        ("kv_cache_dtype", "int8_per_token_head", "int8"),
        ("quantization", "AWQ", "awq"),
        ("quantization", "None", None),
        ("max_model_len", "4k", 4000),
        ("max_model_len", "auto", None),
        ("max_model_len", -1, None),
        ("kv_cache_memory_bytes", "1.5G", 3 * 2**29),
        ("kv_cache_memory_bytes", 1e9, 10**9),
        ("gpu_memory_utilization", "0.5", 0.5),
        ("enforce_eager", "Yes", True),
        ("seed", 0, 0),
        ("seed", "1e18", 10**18),
        ("max_num_seqs", np.int64(8), 8),
        ("gpu_memory_utilization", np.float32(0.5), 0.5),
        ("max_num_seqs", None, 256),
    ],
)
def test_spellings(name, given, meant):
    assert getattr(read(**{name: given}), name) == meant


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model": None}, "a model is needed"),
        ({"config": 5}, "cannot read 5"),
        ({"config": "~no-such-user/a.yaml"}, "cannot read ~no-such-user"),
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
        ({"max_num_seqs": 0}, "max_num_seqs must be at least 1"),
        ({"max_num_seqs": 1.5}, "max_num_seqs must be a whole number"),
        ({"max_num_seqs": True}, "max_num_seqs must be a whole number"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"gpu_memory_utilization": float("nan")}, "finite"),
        ({"grammar_timeout": "inf"}, "finite"),
        ({"enforce_eager": "maybe"}, "true or false"),
        ({"enforce_eager": 1}, "true or false"),
        ({"revision": 7}, "revision must be text, not 7"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype: give `fp8`"),
        ({"num_kv_blocks": 1, "kv_cache_memory_bytes": 1}, "not both"),
        ({"quantization": "hqq"}, "quantization='hqq' is not supported: give int8 or int4"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be at least 1"),
        ({"pipeline_parallel_size": 2, "distributed_executor_backend": "uni"}, "2 are needed"),
        ({"distributed_executor_backend": "external_launcher"}, "one command starts"),
    ],
)
def test_bad_keywords(values, reason):
    with pytest.raises(SettingsError, match=reason):
        read(**values)


def test_a_nested_setting_is_a_mapping_or_json():
    as_text = read(speculative_config='{"method": "ngram", "prompt-lookup-max": 2}')
    assert as_text == read(speculative_config={"method": "ngram", "prompt_lookup_max": "2"})
    assert as_text.speculative_config.prompt_lookup_range == (2, 2)


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.encode("utf-16-le"),
        YAML.replace("\n", "\r\n"),
        YAML.replace(": ", ":\N{NO-BREAK SPACE}"),
        YAML.replace("max-num-seqs: 8", "--max_num-seqs: '8'"),
        YAML.replace("enable_prefix_caching: false", "no-enable-prefix-caching: true"),
        YAML + "no-enforce-eager: true\nno-trust-remote-code: null",
        YAML + "no-enable-prefix-caching: yes",
        "---\n" + YAML + "seed: null\ndtype: ~\n",
        '{"model": "m", "max_num_seqs": 8, "enable_prefix_caching": false}',
    ],
)
def test_yaml_as_people_save_it(from_file, content):
    assert from_file(content) == MEANT


def test_yaml_does_not_reinterpret_text(from_file):
    settings = from_file("model: no\nrevision: 0123\ntokenizer: 2024-01-01\nseed: 010")
    assert (settings.model, settings.revision, settings.tokenizer) == ("no", "0123", "2024-01-01")
    assert settings.seed == 10


def test_keywords_win_over_the_file_and_false_survives(from_file):
    content = YAML + "enforce_eager: true\nplatform_options: {cpu.threads: 2, cpu.isa: avx2}"
    settings = from_file(
        content,
        enforce_eager=False,
        enable_prefix_caching=None,
        platform_options={"cpu.threads": 1},
    )
    assert (settings.enforce_eager, settings.enable_prefix_caching) == (False, False)
    assert settings.platform_options == {"cpu.threads": 1, "cpu.isa": "avx2"}


def test_a_negated_switch_may_be_false(from_file):
    content = "model: m\nno-enable-prefix-caching: false\nno-enforce-eager: off"
    assert from_file(content) == EngineSettings(model="m", enforce_eager=True)
    assert not from_file(content, enforce_eager=False).enforce_eager


NGRAM = "{method: ngram, num-speculative-tokens: 3, prompt_lookup_max: 2}"


@pytest.mark.parametrize(
    ("stored", "given", "meant"),
    [
        (
            NGRAM,
            '{"num_speculative_tokens": 8}',
            {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_max": 2},
        ),
        (
            NGRAM,
            {"prompt-lookup-max": None},
            {"method": "ngram", "num_speculative_tokens": 3},
        ),
        (NGRAM, '{"model": "draft"}', {"model": "draft", "num_speculative_tokens": 3}),
        ("{model: draft, revision: v1}", '{"method": "ngram"}', {"method": "ngram"}),
        (
            """'{"model": "draft"}'""",
            '{"quantization": "int8"}',
            {"model": "draft", "quantization": "int8"},
        ),
    ],
)
def test_speculative_config_merges_with_the_file(from_file, stored, given, meant):
    settings = from_file(f"model: m\nspeculative-config: {stored}", speculative_config=given)
    assert settings == read(speculative_config=meant)


def test_platform_options_merge_at_every_depth(from_file):
    content = YAML + "platform-options: {cpu: {threads: 2, isa: avx2}}"
    settings = from_file(content, platform_options={"cpu": {"threads": 1}})
    assert settings.platform_options == {"cpu": {"threads": 1, "isa": "avx2"}}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (YAML + "max_num_seq: 1", "did you mean 'max_num_seqs'"),
        (YAML + "max_num_seqs: 1", "max_num_seqs is given twice"),
        (YAML + "model: other", r"model is given twice \(line 6\)"),
        (YAML + "  seed: 1", "line 6"),
        (YAML + "enforce-eager:", r"enforce_eager has no value \(line 6\)"),
        (YAML + "seed:  # 7\ndtype: half", r"seed has no value \(line 6\)"),
        (YAML + "platform-options:\n  cpu:\n    threads:", r"threads has no value \(line 8\)"),
        (YAML + "speculative-config: {method: ngram, max_step_tokens}", "tokens has no value"),
        (YAML + "no-enable-prefix-caching: false", "contradict each other"),
        (YAML + "no-enforce-eager: maybe", "no_enforce_eager must be true or false"),
        ("- model", "setting: value"),
        ("model: !!python/name:os.getcwd", "cannot read"),
        (b"model: caf\xe9", "cannot read"),
    ],
)
def test_bad_yaml(from_file, content, reason):
    with pytest.raises(SettingsError, match=reason):
        from_file(content)


def test_an_engine_from_a_file_alone(tiny, tmp_path):
    path = tmp_path / "settings.yaml"
    with pytest.raises(SettingsError, match=r"cannot read .*settings\.yaml"):
        LLM(config=path)
    path.write_text(f"model: {tiny}\nblock-size: 32\nplatform-options:\n  cpu:\n    threads: 2")
    with LLM(config=path) as llm:
        info = llm._core.info
    assert (info.block_size, "2 threads" in info.device) == (32, True)
