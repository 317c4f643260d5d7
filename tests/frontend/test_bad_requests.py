"""A bad request is refused by the name of its field, and the engine carries on."""

import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from manyrail import LLM, RequestError, SamplingParams
from tests.support.checkpoints import EOS, VOCAB_SIZE, random_model, write_checkpoint
from tests.support.compare import bits, complete, greedy, record_plans, run

NOT_NUMBERS = [math.nan, math.inf, -math.inf, "1", None, True, [10**5000], 10**5000]
NOT_TOKENS = [[-1], [VOCAB_SIZE], [1.0], ["1"], [None], [[1]], [True], [10**5000], "1", 1]
BAD = {
    "n": [0, -1, 1025, 1.5, *NOT_NUMBERS],
    "temperature": [-0.1, *NOT_NUMBERS],
    "top_p": [-0.1, 1.1, *NOT_NUMBERS],
    "top_k": [-2, 1.5, "1", None],
    "min_p": [-0.1, 1.1, *NOT_NUMBERS],
    "presence_penalty": [-2.1, 2.1, *NOT_NUMBERS],
    "frequency_penalty": [-2.1, 2.1, *NOT_NUMBERS],
    "repetition_penalty": [0, -1, *NOT_NUMBERS],
    "seed": [2**64, -(2**63) - 1, 1.5, "1"],
    "stop": ["", [""], [1], 1, "\ud800", ["a"] * 257, "a" * 1025, b"a"],
    "stop_token_ids": NOT_TOKENS,
    "max_tokens": [-1, 1.5, "1", math.inf],
    "min_tokens": [-1, 17, *NOT_NUMBERS],
    "logprobs": [-1, 21, True, 1.5],
    "prompt_logprobs": [-1, 21, True],
    "logit_bias": [{-1: 1}, {VOCAB_SIZE: 1}, {"x": 1}, {1: 101}, {1: math.nan}, {1: "1"}, [1]],
    "allowed_token_ids": [[], *NOT_TOKENS],
    "bad_words": [[""], [1], ["\ud800"], 1],
    "logits_processors": ["name", ["unknown"], [5], [{"name": 5}]],
    "structured_outputs": [{"regex": "a"}],
    "truncate_prompt_tokens": [0, -2, 1.5, "1", True],
    "thinking_token_budget": [-2, 1.5, "1", True],
    "output_kind": ["delta", 1, None],
    "spaces_between_special_tokens": ["false", None],
    "ignore_eos": ["false", None],
    "detokenize": ["false", None],
    "skip_special_tokens": ["false", None],
    "include_stop_str_in_output": ["false", None],
}


def refusal(call, *args, **options):
    with pytest.raises(RequestError) as caught:
        call(*args, **options)
    message = str(caught.value)
    assert len(json.dumps(message, ensure_ascii=False).encode()) < 400
    return caught.value.param, message


PUBLIC_FIELDS = [f.name for f in dataclasses.fields(SamplingParams)]


@pytest.mark.parametrize("name", PUBLIC_FIELDS)
def test_bad_sampling_params(llm, name):
    for value in BAD[name]:
        param, message = refusal(run, llm, "Hi", SamplingParams(**{name: value}))
        assert param == name
        assert name in message


def test_bad_prompts(llm):
    prompts = [None, 5, b"Hi", "\ud800", {}, {"prompt": None}, {"prompt": 5}, {"text": "Hi"}]
    prompts += [{"prompt_token_ids": ids} for ids in [[], *NOT_TOKENS]]
    prompts += [{"prompt": "Hi", "prompt_embeds": []}, {"prompt": 5, "prompt_token_ids": [1]}]
    for prompt in prompts:
        assert refusal(run, llm, prompt)[0] == "prompt"
    for salt in ("", 5, "\ud800", "s" * 1025):
        assert refusal(run, llm, {"prompt": "Hi", "cache_salt": salt})[0] == "cache_salt"


def test_a_token_outside_the_vocabulary_is_told_the_range(llm):
    assert "token ids from 0 to 300, not 5000" in refusal(run, llm, {"prompt_token_ids": [5000]})[1]


def test_a_refused_conversation_is_named(llm):
    conversations = [[{"role": "user", "content": "a"}], [{"content": "b"}]]
    assert refusal(llm.chat, conversations)[1].startswith("conversation 1: messages[0]")


def test_params_that_contradict_each_other(llm):
    assert refusal(run, llm, "Hi", greedy(stop="a", detokenize=False))[0] == "stop"
    only_the_end = SamplingParams(allowed_token_ids=[EOS], min_tokens=1)
    assert refusal(run, llm, "Hi", only_the_end)[0] == "allowed_token_ids"


def test_bad_arguments(llm):
    assert "2 prompts, but sampling_params has 1" in refusal(run, llm, ["a", "b"], [greedy()])[1]
    assert refusal(run, llm, "a", {"temperature": 0})[0] == "sampling_params"
    assert refusal(run, llm, "a", lora_request=object())[0] == "lora_request"
    assert "scheduling_policy" in refusal(run, llm, "a", priority=1)[1]


def test_one_refused_prompt_is_named_and_none_runs(llm, monkeypatch):
    plans = record_plans(llm, monkeypatch)
    assert refusal(run, llm, ["a", "b" * 2000, "c"])[1].startswith("prompt 1: ")
    assert not plans


def test_numpy_and_torch_values_are_accepted(llm):
    plain = complete(llm, {"prompt_token_ids": [1, 2]}, greedy(4, logit_bias={3: 2.0}))
    params = greedy(np.int64(4), temperature=np.float32(0), logit_bias={"3": np.float16(2)})
    for ids in (np.array([1, 2]), torch.tensor([1, 2]), (1, np.int32(2))):
        assert complete(llm, {"prompt_token_ids": ids}, params) == plain


EDGES = {
    "temperature": [0, 1e-5, 1e6],
    "top_p": [5e-324, 1 - 1e-12],
    "top_k": [1, VOCAB_SIZE - 1],
    "min_p": [5e-324, 1],
    "presence_penalty": [-2, 2],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [1e-6, 1e6],
    "seed": [-(2**63), 2**64 - 1],
    "logit_bias": [{0: 100, VOCAB_SIZE - 1: -100}],
    "allowed_token_ids": [[VOCAB_SIZE - 1, 0, 0]],
    "bad_words": [[" ", "é"]],
    "min_tokens": [3],
    "logprobs": [0, 20],
    "prompt_logprobs": [0, 20],
    "n": [2],
}


@settings(max_examples=60)
@given(st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in EDGES.items()}))
def test_values_at_the_edge_of_their_range_generate(llm, options):
    (result,) = run(llm, "Hi", SamplingParams(max_tokens=3, **{"seed": 0} | options))
    assert {output.finish_reason for output in result.outputs} <= {"length", "stop"}
    json.dumps(dataclasses.asdict(result), allow_nan=False)


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("variant", ["llama", "mistral"])  # whose NaN leaves both layers' windows
def test_nan_fails_one_request_and_its_blocks_are_not_shared(
    tmp_path, platform, poison, variant, caplog
):
    model = random_model(variant)
    model.model.embed_tokens.weight[9] = poison
    healthy, sick = {"prompt_token_ids": [1] * 20}, {"prompt_token_ids": [2] * 17 + [9] + [2] * 50}
    params = greedy(20, logprobs=1)
    with LLM(write_checkpoint(tmp_path, model=model), platform=platform, num_kv_blocks=8) as llm:
        (alone,) = run(llm, healthy, params)
        for options in ({}, {"allowed_token_ids": [1]}, {"temperature": 1, "prompt_logprobs": 1}):
            failed, beside = run(llm, [sick, healthy], [greedy(**options), params])
            assert (failed.outputs[0].finish_reason, failed.num_cached_tokens) == ("error", 0)
            assert beside.outputs[0].token_ids == alone.outputs[0].token_ids
            assert platform == "reference" or bits(beside) == bits(alone)
    assert "not finite" in caplog.text
