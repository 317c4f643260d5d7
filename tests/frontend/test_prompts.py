"""The forms of a prompt, truncation, and copies of `SamplingParams`."""

import numpy as np
import pytest

from manyrail import RequestError, SamplingParams
from manyrail.inputs import TextPrompt, TokensPrompt
from tests.support.checkpoints import BOS
from tests.support.compare import greedy, run

HELLO = [{"role": "user", "content": "Hello"}]


def prompt_ids(results):
    return [result.prompt_token_ids for result in results]


def test_token_ids_are_a_prompt(llm):
    for one in ([1, 2, 3], np.array([1, 2, 3]), TokensPrompt(prompt_token_ids=[1, 2, 3])):
        assert prompt_ids(run(llm, one)) == [[1, 2, 3]]
    mixed = run(llm, [[1, 2], TextPrompt(prompt="a"), np.array([3])])
    assert prompt_ids(mixed) == [[1, 2], *prompt_ids(run(llm, "a")), [3]]


@pytest.mark.parametrize(
    ("params", "kwargs"),
    [
        ({"truncate_prompt_tokens": 3}, None),
        ({}, {"truncate_prompt_tokens": 3, "truncation_side": "left"}),
        ({}, {"truncation": True, "max_length": 3}),
    ],
)
def test_truncation_keeps_the_last_tokens(llm, params, kwargs):
    prompts = ["Hello", [1, 2, 3, 4], "a"]
    results = run(llm, prompts, greedy(1, **params), tokenization_kwargs=kwargs)
    assert prompt_ids(results) == [ids[-3:] for ids in prompt_ids(run(llm, prompts))]
    assert [result.prompt for result in results] == [None, None, "a"]

    (whole,) = prompt_ids(llm.chat(HELLO, greedy(1)))
    cut = llm.chat(HELLO, greedy(1, **params), tokenization_kwargs=kwargs)
    assert prompt_ids(cut) == [whole[-3:]]


def test_truncating_to_fit_leaves_room_for_the_output(llm):
    max_model_len = llm._core.info.max_model_len
    (result,) = run(llm, "a" * 5 * max_model_len, greedy(5, truncate_prompt_tokens=-1))
    assert len(result.prompt_token_ids) == max_model_len - 5
    assert len(result.outputs[0].token_ids) == 5


def test_special_tokens_can_be_left_out(llm):
    (bare,) = prompt_ids(run(llm, "Hi", tokenization_kwargs={"add_special_tokens": False}))
    assert prompt_ids(run(llm, "Hi")) == [[BOS, *bare]]


@pytest.mark.parametrize(
    "kwargs", [{"padding": True}, {"truncation_side": "right"}, {"max_length": 3}]
)
def test_other_tokenization_kwargs_are_refused_by_name(llm, kwargs):
    with pytest.raises(RequestError, match=next(iter(kwargs))):
        run(llm, "Hi", tokenization_kwargs=kwargs)


def test_a_clone_shares_nothing():
    params = SamplingParams(stop=["a"], n=2)
    clone = params.clone()
    assert clone == params
    clone.stop.append("b")
    assert params.stop == ["a"]


def test_from_optional_takes_none_for_a_default():
    params = SamplingParams.from_optional(n=None, temperature=None, top_k=3, max_tokens=None)
    assert params == SamplingParams(top_k=3, max_tokens=None)
