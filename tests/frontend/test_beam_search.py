"""`LLM.beam_search`, against transformers' search and an exhaustive one."""

import pytest
import torch

from manyrail import LLM, RequestError
from manyrail.sampling_params import BeamSearchParams
from tests.support.checkpoints import EOS, VOCAB_SIZE, edit_json
from tests.support.compare import (
    TOLERANCE,
    complete,
    greedy,
    load_oracle,
    num_computed,
    random_prompt,
    record_plans,
)


@pytest.fixture(scope="module")
def oracle(tiny):
    return load_oracle(tiny)


@pytest.fixture(scope="module")
def exact(tiny):
    """With a float32 cache, as transformers has."""
    with LLM(tiny, dtype="float32", max_logprobs=VOCAB_SIZE) as llm:
        yield llm


def transformers_search(oracle, prompt, params, **options):
    return oracle.generate(
        input_ids=torch.tensor([prompt["prompt_token_ids"]]),
        do_sample=False,
        num_beams=params.beam_width,
        num_return_sequences=params.beam_width,
        max_new_tokens=params.max_tokens,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )


def assert_matches_transformers(output, oracle, prompt, params):
    # A score is then a sum of logprobs, and no token is EOS.
    expected = transformers_search(
        oracle, prompt, params, length_penalty=0.0, eos_token_id=VOCAB_SIZE
    )
    assert [sequence.tokens for sequence in output.sequences] == expected.sequences.tolist()
    scores = [sequence.cum_logprob for sequence in output.sequences]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=TOLERANCE)


def test_it_matches_transformers_however_prompts_are_grouped(exact, oracle):
    prompts = [random_prompt(5), random_prompt(40, seed=1)]
    params = BeamSearchParams(beam_width=4, max_tokens=6, ignore_eos=True)
    outputs = exact.beam_search(prompts, params)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_matches_transformers(output, oracle, prompt, params)
    assert exact.beam_search(prompts, params, concurrency_limit=1) == outputs
    assert exact.beam_search([], params) == []


@pytest.mark.parametrize("length_penalty", [0.0, 1.0])
def test_a_search_as_wide_as_the_vocabulary_is_exhaustive(exact, oracle, length_penalty):
    prompt = random_prompt(3)["prompt_token_ids"]
    pairs = torch.tensor([[*prompt, token_id] for token_id in range(VOCAB_SIZE)])
    logprobs = oracle(pairs).logits.log_softmax(-1)
    first = logprobs[0, -2]
    scores = (first[:, None] + logprobs[:, -1]) / 2**length_penalty
    scores[EOS] = -torch.inf
    scores[EOS, 0] = first[EOS]  # the one sequence of a single token
    best = scores.flatten().topk(VOCAB_SIZE)

    params = BeamSearchParams(VOCAB_SIZE, max_tokens=2, length_penalty=length_penalty)
    (output,) = exact.beam_search([prompt], params)
    new_tokens = [sequence.tokens[len(prompt) :] for sequence in output.sequences]
    found = [scores[tokens[0], tokens[1] if tokens[1:] else 0].item() for tokens in new_tokens]
    assert found == pytest.approx(best.values.tolist(), abs=TOLERANCE)
    assert len(set(map(tuple, new_tokens))) == VOCAB_SIZE


def test_eos_ends_a_beam_and_the_search_ends_when_none_can_do_better(llm, tiny_copy, monkeypatch):
    prompt = random_prompt(5)
    (likeliest,) = complete(llm, prompt, greedy(1)).token_ids
    edit_json(tiny_copy / "generation_config.json", eos_token_id=likeliest)
    with LLM(tiny_copy) as stopping:
        plans = record_plans(stopping, monkeypatch)
        (output,) = stopping.beam_search(prompt, BeamSearchParams(1, 8, length_penalty=0))
        assert len(plans) == 1
        (ignored,) = stopping.beam_search(prompt, BeamSearchParams(1, 8, ignore_eos=True))
    (sequence,) = output.sequences
    assert (sequence.tokens[5:], sequence.finish_reason) == ([likeliest], "stop")
    assert ignored.sequences[0].tokens[5:] == complete(llm, prompt, greedy(8)).token_ids


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
def test_with_eos_it_finds_what_transformers_does_or_better(
    exact, oracle, tiny_copy, length_penalty
):
    """transformers drops a beam that ends unless it is among its step's `beam_width` likeliest."""
    prompt = random_prompt(5)
    (unended,) = exact.beam_search(prompt, BeamSearchParams(4, 3, ignore_eos=True))
    eos = unended.sequences[0].tokens[-1]
    edit_json(tiny_copy / "generation_config.json", eos_token_id=eos)
    with LLM(tiny_copy, dtype="float32") as llm:
        params = BeamSearchParams(4, 6, length_penalty=length_penalty)
        (output,) = llm.beam_search(prompt, params)
    ours = {tuple(each.tokens): each for each in output.sequences}
    scores = [each.cum_logprob / len(each.logprobs) ** length_penalty for each in ours.values()]
    assert scores == sorted(scores, reverse=True)

    expected = transformers_search(
        oracle,
        prompt,
        params,
        length_penalty=length_penalty,
        eos_token_id=[eos, EOS],
        early_stopping="never",
    )
    reasons = []
    for tokens, score in zip(expected.sequences.tolist(), expected.sequences_scores, strict=True):
        if eos in tokens[5:]:
            tokens = tokens[: tokens.index(eos, 5) + 1]
        if found := ours.get(tuple(tokens)):
            scale = len(found.logprobs) ** length_penalty
            assert found.cum_logprob == pytest.approx(score.item() * scale, abs=TOLERANCE)
            reasons.append(found.finish_reason)
        else:
            assert score < scores[-1]
    assert ("stop" if length_penalty <= 0 else "length") in reasons


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_beams_run_together_share_the_prompt_and_end_with_the_context(
    tiny, monkeypatch, enable_prefix_caching
):
    settings = {"max_model_len": 132, "enable_prefix_caching": enable_prefix_caching}
    with LLM(tiny, block_size=16, **settings) as llm:
        plans = record_plans(llm, monkeypatch)
        (output,) = llm.beam_search(random_prompt(128), BeamSearchParams(3, 50, ignore_eos=True))
    assert [len(plan.chunks) for plan in plans] == [1, 3, 3, 3]
    assert num_computed(plans) == 128 + 3 * (1 + 2 + 3)
    assert [(len(s.tokens), s.finish_reason) for s in output.sequences] == [(132, "length")] * 3


def test_the_text_begins_with_the_prompt(llm):
    (output,) = llm.beam_search({"prompt": "Hello"}, BeamSearchParams(2, 2))
    assert [sequence.text[:5] for sequence in output.sequences] == ["Hello"] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("beam_width", 0), ("beam_width", 11), ("max_tokens", 0), ("length_penalty", float("nan"))],
)
def test_bad_parameters_are_named(llm, name, value):
    params = BeamSearchParams(**{"beam_width": 2, "max_tokens": 2, name: value})
    with pytest.raises(RequestError, match=name):
        llm.beam_search("Hi", params)
