"""What only the recurrent families have: long memories, states to wait for, and mixers to adapt."""

import json
import re
import shutil

import pytest
import torch

from manyrail import SettingsError
from manyrail.checkpoints.quantized.quantize import to_fp8, to_int8
from tests.lora.support import adapter_for, assert_matches_peft, run_each
from tests.models.support import PROMPTS, SCORED, engine, families
from tests.parallel.threads import split_llm
from tests.quantization.support import assert_runs_like, decode
from tests.support.checkpoints import edit_json
from tests.support.compare import TOLERANCE, bits, difference, greedy, random_prompt, run
from tests.support.families import (
    FAMILIES,
    RECURRENT_FAMILIES,
    family_model,
    load_family_oracle,
    small_config,
    write_family,
)

LONG_PROMPT = random_prompt(2000)
QUANTIZERS = {"int8": to_int8, "fp8": to_fp8}
KEPT_DENSE = r"vis|projector|\.(conv1d|conv\.conv|gate|router|shared_expert_gate)\."
# peft refuses a Mamba2 layer's `out_proj`, except in Granite.
ADAPTED = {
    "qwen3.5": r"_attn\.\w+$",
    "qwen3.5-moe": r"in_proj_[az]$|shared_expert_gate$",
    "qwen3-next": r"_attn\.\w+$",
    "nemotron-3-super": r"mixer\.(in|[qkvo]|fc\d_latent)_proj$",
    "codestral-mamba": r"in_proj$",
    "lfm2": r"_proj$|\.w\d$",
    "granite-4-h": r"_proj$|_linear$",
}


def recurrent_families(*quick):
    return families(*quick, without=FAMILIES.keys() - RECURRENT_FAMILIES.keys())


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT_FAMILIES)
def test_two_thousand_tokens(tmp_path, name):
    folder = write_family(tmp_path, name, max_position_embeddings=2048)
    with engine(folder, max_model_len=2048, num_kv_blocks=130, max_num_batched_tokens=300) as llm:
        (result,) = run(llm, LONG_PROMPT, greedy(40, logprobs=5, prompt_logprobs=5))
    largest, is_greedy = difference(load_family_oracle(folder), result)
    assert largest < TOLERANCE
    assert is_greedy


@pytest.mark.slow
def test_the_small_checkpoints_remember_for_that_long():
    model = family_model("codestral-mamba")
    ids = torch.tensor([LONG_PROMPT["prompt_token_ids"]] * 2)
    ids[1, :100] = 0
    first, second = model(ids).logits[:, -1].log_softmax(-1)
    assert (first - second).abs().max() > 10 * TOLERANCE


@pytest.mark.parametrize("name", recurrent_families("codestral-mamba"))
def test_fewer_states_than_requests(case):
    with engine(case.folder, num_state_blocks=3, max_num_batched_tokens=29) as llm:
        case.assert_same_bits(run(llm, PROMPTS, SCORED))


@pytest.mark.parametrize("name", families("qwen3-next", without=FAMILIES.keys() - ADAPTED.keys()))
def test_adapted_mixers_match_peft(family_folder, name, tmp_path):
    base = load_family_oracle(family_folder(name))
    requests = [None, adapter_for(tmp_path, base, ADAPTED[name], spread=0.25)]
    ranks = 1 if name == "granite-4-h" else 2
    with split_llm(family_folder(name), ranks=ranks, enable_lora=True) as llm:
        assert_matches_peft(base, requests, run_each(llm, requests))


@pytest.mark.parametrize(("written", "activation"), [("swish", "silu"), ("sigmoid", "sigmoid")])
def test_the_delta_rules_gate_is_the_one_that_the_config_names(tmp_path, written, activation):
    """vLLM reads this key of Qwen3.8's. transformers does not, so its norms are told here."""
    oracle = load_family_oracle(write_family(tmp_path, "qwen3.5", output_gate_type=written))
    for path, module in oracle.named_modules():
        if path.endswith("linear_attn.norm"):
            module.activation = activation
    with engine(tmp_path) as llm:
        (result,) = run(llm, PROMPTS[0], SCORED)
    assert difference(oracle, result)[0] < TOLERANCE


def test_a_step_limit_beyond_float32_is_none(case_of, tmp_path):
    case = case_of("codestral-mamba")
    folder = shutil.copytree(case.folder, tmp_path / "model")
    edit_json(folder / "config.json", time_step_limit=[0.0, 1e308])
    with engine(folder, platform="reference") as llm:
        case.assert_matches_transformers(run(llm, PROMPTS[0], SCORED))


def test_granites_layers_under_their_other_key(case_of, tmp_path):
    case = case_of("granite-4-h-moe")
    folder = shutil.copytree(case.folder, tmp_path / "model")
    kinds = small_config(case.name)["layer_types"]
    edit_json(folder / "config.json", layer_types=None, layers_block_type=kinds)
    with engine(folder) as llm:
        assert bits(run(llm, PROMPTS[0], SCORED)[0]) == bits(case.alone[0])


def test_a_norm_group_is_never_split_over_ranks(family_folder, tmp_path):
    with pytest.raises(SettingsError, match=r"tensor_parallel_size is not supported.* gated norm"):
        split_llm(family_folder("granite-4-h"), ranks=2)
    with pytest.raises(SettingsError, match="tensor_parallel_size"):
        split_llm(write_family(tmp_path, "codestral-mamba", n_groups=2), ranks=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granite-4-h-moe", {"mamba_n_groups": 2, "mamba_proj_bias": True}),
        ("granite-4-h", {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
        ("codestral-mamba", {"use_bias": True}),
        ("lfm2", {"conv_bias": True}),
    ],
    ids=str,
)
def test_other_switches_on_two_ranks(tmp_path, name, changes):
    with split_llm(write_family(tmp_path, name, **changes), ranks=2) as llm:
        (result,) = run(llm, PROMPTS[-1], SCORED)
    largest, is_greedy = difference(load_family_oracle(tmp_path), result)
    assert largest < TOLERANCE
    assert is_greedy


@pytest.mark.parametrize("name", recurrent_families("qwen3.5"))
@pytest.mark.parametrize("quantization", QUANTIZERS)
def test_quantized_on_load_is_transformers_with_those_weights(family_folder, name, quantization):
    """Convolutions and routers stay as they are. Tables and the delta rule's gates are int8."""
    oracle = load_family_oracle(family_folder(name))
    for key, parameter in oracle.named_parameters():
        if parameter.ndim < 2 or re.search(KEPT_DENSE, key):
            continue
        is_int8 = ".layers." not in key or re.search(r"in_proj_(a|b|ba)\.", key)
        convert = to_int8 if is_int8 else QUANTIZERS[quantization]
        parameter.data = decode(convert(parameter.flatten(0, -2))).view(parameter.shape)
    assert_runs_like(oracle, family_folder(name), quantization=quantization)


@pytest.mark.parametrize("name", recurrent_families("nemotron-3-super"))
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_dummy_weights_give_finite_logprobs(tmp_path, name, quantization):
    (tmp_path / "config.json").write_text(json.dumps(small_config(name)))
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "quantization": quantization}
    with engine(tmp_path, **settings) as llm:
        (result,) = run(llm, PROMPTS[-1], SCORED)
    assert result.outputs[0].finish_reason == "length"
    assert -200 < result.outputs[0].cumulative_logprob < 0
