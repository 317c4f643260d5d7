"""In float32, greedy tokens equal transformers', and logprobs are within 1e-3."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
import transformers

from manyrail import LLM, SettingsError
from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.weights import StoredWeights
from manyrail.layers.runtime.soft_cap import soft_cap
from manyrail_kernels_cpu import usable_isas
from tests.support.checkpoints import GPT2, SMOLLM, VARIANTS, random_model, write_checkpoint
from tests.support.compare import (
    TOLERANCE,
    bits,
    difference,
    greedy,
    load_oracle,
    random_prompt,
    run,
)
from tests.support.platforms import Accelerator, entry, install, plugin

PLATFORMS = {
    "avx2": {"platform": "cpu", "platform_options": {"cpu.isa": "avx2"}},
    "portable": {"platform": "cpu", "platform_options": {"cpu.isa": "portable"}},
    "reference": {"platform": "reference"},
}
SCORED = greedy(16, logprobs=5, prompt_logprobs=5)
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Tides are the rise and fall of sea levels, caused by the Moon's gravity. Café, 東京, 3.14159!",
]

oracle_of = functools.lru_cache(1)(load_oracle)


@pytest.fixture(scope="module", autouse=True)
def _free_the_oracle():
    yield
    oracle_of.cache_clear()


def largest_difference(model, platform, prompts, **settings):
    if platform == "avx2" and platform not in usable_isas():
        pytest.skip("this processor has no AVX2")
    with LLM(model, dtype="float32", **PLATFORMS[platform], **settings) as llm:
        results = run(llm, prompts, SCORED)
    differences, same_tokens = zip(*(difference(oracle_of(model), r) for r in results), strict=True)
    assert all(same_tokens)
    return max(differences)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_random_checkpoints(checkpoint, variant, platform, record_property):
    prompts = [random_prompt(length, seed=length) for length in (1, 17, 300)]
    largest = largest_difference(checkpoint(variant), platform, prompts)
    record_property("logprob_difference", largest)
    assert largest < TOLERANCE


@pytest.mark.real_model
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_real_models(model, platform, record_property):
    largest = largest_difference(model, platform, TEXTS)
    record_property("logprob_difference", largest)
    assert largest < TOLERANCE


def test_longrope_past_its_original_context(checkpoint):
    folder = checkpoint("phi3-longrope")
    with LLM(folder) as llm:
        assert llm._core.info.max_model_len == 512
    prompts = [random_prompt(520)]
    assert largest_difference(folder, "portable", prompts, max_model_len=1024) < TOLERANCE


def _rope(variant, **changes):
    return {"rope_parameters": VARIANTS[variant][1]["rope_parameters"] | changes}


_PLAIN_500 = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_LOCAL = VARIANTS["gemma3"][1]["rope_parameters"]["sliding_attention"]
_WINDOW = [{"sliding_window": size} for size in (20, 22, 1024)]
LACKING = {
    "llama-3-rope": [_PLAIN_500],
    "llama-linear-rope": [_rope("llama-linear-rope", factor=1.0)],
    "qwen2-yarn": [
        _PLAIN_500,
        _rope("qwen2-yarn", attention_factor=1.0),
        _rope("qwen2-yarn", truncate=False),
    ],
    "qwen2-windowed": _WINDOW,
    "mistral": _WINDOW,
    "mixtral": [*_WINDOW, {"num_experts_per_tok": 3}],
    "qwen3-moe": [{"norm_topk_prob": True}],
    "phi3": _WINDOW,
    "phi3-longrope": [
        _rope("phi3-longrope", short_factor=[1.0] * 6),
        _rope("phi3-longrope", attention_factor=1.0),
    ],
    "gemma2": [
        *_WINDOW,
        {"attn_logit_softcapping": None},
        {"final_logit_softcapping": None},
        {"query_pre_attn_scalar": 16},
    ],
    "gemma3": [
        *_WINDOW,
        _rope("gemma3", full_attention={"rope_type": "default", "rope_theta": 5e4}),
        _rope("gemma3", sliding_attention=_LOCAL | {"rope_theta": 5e4}),
    ],
}


@pytest.mark.parametrize("variant", LACKING)
def test_leaving_out_a_cap_a_window_or_a_scaling_would_be_noticed(checkpoint, variant):
    with LLM(checkpoint(variant), dtype="float32") as llm:
        (result,) = run(llm, random_prompt(70), SCORED)
    assert difference(random_model(variant), result)[0] < TOLERANCE
    for changes in LACKING[variant]:
        assert difference(random_model(variant, **changes), result)[0] > 10 * TOLERANCE, changes


def test_the_soft_cap_is_as_exact_as_float32():
    logits = torch.cat([torch.linspace(-400, 400, 100_001), torch.tensor([1e-20, 1e38, torch.nan])])
    expected = 30 * torch.tanh(logits.double() / 30)
    found = soft_cap(logits, 30.0, computes_on_host=True).double()
    torch.testing.assert_close(found, expected, rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("variant", ["mixtral", "phi3-longrope"])
def test_quantized_weights_are_cut_and_joined_as_dense_ones_are(tmp_path, variant):
    model = random_model(variant)
    for weight in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        weight.copy_((weight * 256).round().clamp(-127, 127) / 256)  # int8 holds these exactly
        weight[..., 0] = 127 / 256
    folder = write_checkpoint(tmp_path, model=model)
    with LLM(folder, dtype="float32", quantization="int8") as llm:
        assert ("quantized_experts" in llm._core.info.suppliers) == (variant == "mixtral")
        (result,) = run(llm, random_prompt(40), SCORED)
    assert difference(model, result)[0] < TOLERANCE


@pytest.mark.parametrize("oddity", ["width", "order"])
def test_experts_that_are_not_all_alike(checkpoint, monkeypatch, oddity):
    take, odd = StoredWeights.load_projection, []

    def take_oddly(weights, module, outputs, inputs):
        dense = take(weights, module, outputs, inputs).weights
        if not module.endswith("experts.1.up_proj"):
            return Projection(dense)
        odd.append(module)
        if oddity == "width":  # which no native kernel takes
            return Projection(replace(dense, weight=dense.weight.double()))
        order = torch.arange(inputs).roll(5)
        return Projection(replace(dense, weight=dense.weight[:, order]), order)

    monkeypatch.setattr(StoredWeights, "load_projection", take_oddly)
    assert largest_difference(checkpoint("mixtral"), "portable", [random_prompt(30)]) < TOLERANCE
    assert len(odd) == 2


@pytest.mark.parametrize("variant", ["llama-biased-tied", "qwen2", "qwen3", "gemma3", "gpt2"])
def test_leaving_out_any_bias_or_norm_would_be_noticed(checkpoint, variant):
    with LLM(checkpoint(variant), dtype="float32") as llm:
        (result,) = run(llm, random_prompt(17, seed=17), SCORED)
    whole = random_model(variant)
    assert difference(whole, result)[0] < TOLERANCE
    vectors = [name for name, parameter in whole.named_parameters() if parameter.ndim == 1]
    assert len(vectors) >= 9
    for name in vectors:
        lacking = copy.deepcopy(whole)
        lacking.get_parameter(name).fill_(float(name.endswith("weight") and variant != "gemma3"))
        assert difference(lacking, result)[0] > 10 * TOLERANCE, name


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_default_cache_holds_values_beyond_float16(tmp_path, dtype, platform):
    def scored(gain):
        model = random_model("llama").to(dtype)
        for layer in model.model.layers:  # a power of two, which changes no rounding
            layer.self_attn.v_proj.weight *= gain
            layer.self_attn.o_proj.weight /= gain
            layer.self_attn.k_proj.weight *= gain
            layer.self_attn.q_proj.weight /= gain
        with LLM(write_checkpoint(tmp_path / str(gain), model=model), platform=platform) as llm:
            return bits(run(llm, random_prompt(40), SCORED)[0])

    assert scored(2**20) == scored(1)


def test_a_cache_that_would_clip_is_not_chosen_unasked(tiny, monkeypatch):
    install(monkeypatch, plugin([entry("half", lambda: Accelerator(cache_dtypes=("float16",)))]))
    with pytest.raises(SettingsError, match="would clip a float32 model's keys"):
        LLM(tiny, platform="half")
    with LLM(tiny, platform="half", kv_cache_dtype="float16") as llm:
        assert llm._core.info.cache_dtype == "float16"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", ["llama", "gemma2"])
def test_without_bfloat16_dots_narrow_weights_are_multiplied_in_float32(tmp_path, variant, dtype):
    folder = write_checkpoint(tmp_path, model=random_model(variant).to(dtype))
    with_dots = ("amx", "avx512_bf16")
    isa = next(isa for isa in usable_isas() if dtype == torch.float16 or isa not in with_dots)
    with LLM(folder, kv_cache_dtype="float32", platform_options={"cpu.isa": isa}) as llm:
        info = llm._core.info
        (result,) = run(llm, random_prompt(40), SCORED)
    assert (f"torch.{info.weight_dtype}", info.dtype) == (str(dtype), "float32")
    largest, same_tokens = difference(load_oracle(folder), result)
    assert same_tokens
    assert largest < TOLERANCE


@pytest.mark.parametrize("variant", ["llama", "gemma2", "gpt2"])
def test_a_bfloat16_model_is_closer_to_float32_than_transformers_runs_it(tmp_path, variant):
    folder = write_checkpoint(tmp_path, model=random_model(variant).bfloat16())
    prompt = random_prompt(200)
    with LLM(folder) as llm:
        (result,) = run(llm, prompt, greedy(1, prompt_logprobs=0))
    ids = torch.tensor(prompt["prompt_token_ids"])

    def scores(model):
        logits = model(ids[None]).logits[0, :-1].float()
        return logits.log_softmax(-1).gather(1, ids[1:, None]).flatten()

    exact = scores(load_oracle(folder))
    theirs = scores(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))
    ours = torch.tensor([next(iter(each.values())).logprob for each in result.prompt_logprobs[1:]])
    assert (ours - exact).norm() < (theirs - exact).norm()
