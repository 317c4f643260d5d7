import copy
import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from manyrail import CheckpointError, SettingsError
from manyrail.checkpoints.generation_config import eos_token_ids
from manyrail.checkpoints.rope_config import LinearScaling, Llama3Scaling
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.layers.runtime.rope_table import build_cos_sin_cache
from manyrail.layers.runtime.soft_cap import soft_cap
from manyrail.models.registry import read_model_config
from manyrail.planning.resolve import resolve_config
from manyrail.sdk import Capabilities
from tests.support.modules import attention_configs, hyperparameters, sliding_windows

LLAMA = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 64,
    "intermediate_size": 20,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN = LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}
FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3")
FAMILIES += ("gemma2", "gemma3_text")
GEMMA3 = LLAMA | {"model_type": "gemma3_text"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
FACTORS = {"short_factor": [1.0 + i / 9 for i in range(8)], "long_factor": [*range(1, 9)]}
# As the published configuration has it, with all else left to the defaults.
GEMMA3_4B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "eos_token_id": [1, 106],
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}


def their_config(config):
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


@pytest.fixture(scope="module")
def describe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")

    def read(config, encoding="utf-8"):
        (folder / "config.json").write_text(json.dumps(config), encoding)
        return read_model_config(ModelSource(folder), discover(), "manyrail")

    return read


@pytest.mark.parametrize(
    "config",
    [
        *(LLAMA | {"model_type": family} for family in FAMILIES),
        *({"model_type": family} for family in ("gemma2", "gemma3_text")),
        LLAMA | {"model_type": "mistral", "sliding_window": None, "head_dim": None},
        LLAMA | {"model_type": "gemma2", "attn_logit_softcapping": None, "hidden_act": "relu"},
        LLAMA | {"model_type": "qwen3_moe", "num_experts": 16, "use_sliding_window": True},
        LLAMA | {"model_type": "phi3", "rope_scaling": FACTORS | {"type": "su"}},
        GEMMA3 | {"sliding_window_pattern": 2, "rope_theta": 7e5, "rope_local_base_freq": 50},
        {"model_type": "gpt2"},
        QWEN,
        QWEN | {"sliding_window": None},
        QWEN | {"use_sliding_window": False, "sliding_window": 8},
        LLAMA | {"rope_theta": 5e5, "rope_scaling": None},
        LLAMA | {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
)
def test_absent_and_older_keys_mean_what_they_do_to_transformers(describe, config):
    spelt_out = their_config(config).to_dict()
    described = describe(config)
    assert hyperparameters(described) == hyperparameters(describe(spelt_out))
    if "sliding_window" in spelt_out:
        assert max(w or 0 for w in sliding_windows(described)) == (spelt_out["sliding_window"] or 0)


def test_gemma_3_as_it_is_published(describe):
    model = describe(GEMMA3_4B)
    assert hyperparameters(model) == hyperparameters(describe(their_config(GEMMA3_4B).to_dict()))
    local, *_, full = attention_configs(model)[:6]
    assert (full.num_heads, full.num_kv_heads, full.head_size) == (8, 4, 256)
    assert sliding_windows(model)[:12] == ((1024,) * 5 + (None,)) * 2
    assert (full.rope.theta, full.rope.scaling) == (1e6, LinearScaling(8))
    assert (local.rope.theta, local.rope.scaling) == (1e4, None)


def test_gemma_never_computes_in_float16(describe):
    def activations(config, dtype, *dtypes):
        settings, capabilities = EngineSettings(model="m", dtype=dtype), Capabilities(dtypes=dtypes)
        return resolve_config(settings, describe(config), "float16", capabilities).dtype

    assert activations(LLAMA, "auto", "bfloat16", "float16") == "float16"
    assert activations(GEMMA3, "auto", "float16", "bfloat16", "float32") == "bfloat16"
    assert activations(GEMMA3, "float16", "float32") == "float32"  # only the weights are narrow
    with pytest.raises(SettingsError, match="overflow float16; give auto or bfloat16"):
        activations(GEMMA3, "float16", "bfloat16", "float16")
    with pytest.raises(SettingsError, match="no other type"):
        activations(LLAMA | {"model_type": "gemma2"}, "auto", "float16")


def test_end_tokens_include_those_of_the_text_config(tmp_path):
    config = GEMMA3_4B | {"text_config": {"eos_token_id": 7}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert eos_token_ids(ModelSource(tmp_path)) == {1, 7, 106}


def test_the_soft_cap_gives_a_logit_the_same_bits_wherever_it_lies():
    logits = 40 * torch.randn(100_003, generator=torch.Generator().manual_seed(0))
    pieces = [soft_cap(piece, 30.0, computes_on_host=True) for piece in logits.split(37)]
    assert soft_cap(logits, 30.0, computes_on_host=True).equal(torch.cat(pieces))


def test_mistral_may_alternate_its_windows(describe):
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    config = LLAMA | {"model_type": "mistral", "layer_types": kinds}
    assert sliding_windows(describe(config)) == (None, 4096, None)


def test_a_window_that_outreaches_the_context_is_none(describe):
    model = describe(LLAMA | {"model_type": "phi3", "sliding_window": 4096})
    assert sliding_windows(model) == (None,) * 3


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"truncate": False},
        YARN | {"attention_factor": 0.8, "beta_fast": 8, "beta_slow": 2},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.6},
        YARN | {"mscale": 0.7},
        YARN | {"factor": None},
        YARN | {"original_max_position_embeddings": 6},
        {"type": "yarn", "factor": 2.0},
        YARN | FACTORS | {"rope_type": "longrope"},
        YARN | FACTORS | {"rope_type": "longrope", "factor": None},
        YARN | FACTORS | {"rope_type": "longrope", "attention_factor": 1.5},
    ],
)
@pytest.mark.parametrize("length", [512, 513])
def test_rope_tables_are_those_of_transformers(describe, rope, length):
    config = LLAMA | {"rope_scaling": rope, "max_position_embeddings": 1536}
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(their_config(config))
    cos, sin = theirs(torch.zeros(1), torch.arange(length)[None])
    expected = torch.cat([cos[0, :, :8], sin[0, :, :8]], dim=1)
    table = build_cos_sin_cache(length, attention_configs(describe(config))[0].rope)
    torch.testing.assert_close(table, expected, rtol=0, atol=1e-4)  # an angle's last bit is 6e-5


@pytest.mark.parametrize("length", [100, 512, 513, 1500])
def test_dynamic_rope_is_that_of_transformers_at_the_longest_length(describe, length):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    config = LLAMA | {"rope_scaling": rope, "max_position_embeddings": 512}
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(their_config(config))
    cos, sin = theirs(torch.zeros(1), torch.arange(length)[None])
    expected = torch.cat([cos[0, :, :8], sin[0, :, :8]], dim=1)
    model = describe(config)
    table = build_cos_sin_cache(length, attention_configs(model)[0].rope)
    torch.testing.assert_close(table, expected, rtol=0, atol=1e-4)
    assert (model.default_max_model_len, model.max_position_embeddings) == (512, 2048)


@pytest.mark.parametrize(("declared", "context"), [(512, 2048), (4000, 4000)])
def test_yarn_lengthens_the_context(describe, declared, context):
    model = describe(LLAMA | {"rope_scaling": YARN, "max_position_embeddings": declared})
    assert model.max_position_embeddings == model.default_max_model_len == context


def test_both_spellings_of_rope(describe):
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "rope_type": "llama3"}
    scaling["original_max_position_embeddings"] = 64
    old = describe(LLAMA | {"rope_theta": 5e5, "rope_scaling": scaling})
    new = describe(LLAMA | {"rope_parameters": scaling | {"rope_theta": 5e5}})
    assert hyperparameters(old) == hyperparameters(new)
    rope = attention_configs(old)[0].rope
    assert (rope.theta, rope.scaling) == (5e5, Llama3Scaling(8, 64, 1, 4))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(describe, encoding):
    assert hyperparameters(describe(LLAMA, encoding)) == hyperparameters(describe(LLAMA))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_scaling": FACTORS | {"type": "longrope", "long_factor": [1]}}, "must list 8"),
        ({"rope_scaling": FACTORS | {"type": "longrope", "long_mscale": 2}}, "long_mscale"),
        ({"rope_theta": 1}, "rope_theta must be above 1"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "there are 8 experts"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": "1"}, "mlp_only_layers"),
        ({"model_type": "gemma3"}, "text_config"),
        (GEMMA3 | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA3 | {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        (GEMMA3 | {"rope_parameters": {"rope_theta": 5}}, "given for full_attention"),
        ({"rope_parameters": {"rope_type": "axial"}}, "'axial' is not supported"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each type of layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"num_key_value_heads": 3}, "over 3 KV heads"),
        ({"hidden_size": None}, "hidden_size must be a positive number"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings must be true or false"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 3}, "layer_types"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
    ],
)
def test_refused_by_name(describe, changes, reason):
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{reason}"):
        describe(LLAMA | changes)


DAMAGED = [*QWEN, "architectures", "layer_types", "rope_scaling", "rope_parameters", "head_dim"]
DAMAGED += ["sliding_window", "sliding_window_pattern", "num_experts", "mlp_only_layers"]


@settings(max_examples=400)
@given(
    family=st.sampled_from(FAMILIES),
    key=st.sampled_from(DAMAGED),
    value=st.sampled_from([None, -1, 0, 0.5, True, "x", [], [1], {}, {"a": 1}, float("nan")]),
)
def test_a_damaged_config_gives_a_model_or_a_checkpoint_error(describe, family, key, value):
    try:
        assert describe(QWEN | {"model_type": family} | {key: value}).num_layers == 3
    except CheckpointError as error:
        assert "config.json" in str(error)
