"""The fields of `SamplingParams` that shape the distribution, against transformers' processors."""

from collections import Counter

import pytest
import torch
import transformers as hf

from manyrail import LLM, SamplingParams
from tests.support import platforms
from tests.support.checkpoints import EOS, VOCAB_SIZE, byte_tokenizer
from tests.support.compare import (
    complete,
    greedy,
    load_oracle,
    random_prompt,
    record_plans,
    run,
    stats,
)

PROMPT = random_prompt(12)
IDS = PROMPT["prompt_token_ids"]


@pytest.fixture(scope="module", params=["cpu", "reference"])
def exact(request, tiny):
    with LLM(tiny, dtype="float32", platform=request.param, max_n=4000) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle(tiny):
    return load_oracle(tiny)


def processed(oracle, token_ids, processors):
    history = torch.tensor([token_ids])
    scores = oracle(history).logits[:, -1]
    for process in processors:
        scores = process(history, scores)
    return scores[0]


def decode_greedily(oracle, *processors, count=40):
    token_ids = list(IDS)
    for _ in range(count):
        token_ids.append(processed(oracle, token_ids, processors).argmax().item())
    return token_ids[len(IDS) :]


def penalize(presence, frequency):
    def process(history, scores):
        counts = history[0, len(IDS) :].bincount(minlength=VOCAB_SIZE)
        return scores - frequency * counts - presence * (counts > 0)

    return process


def bias(values):
    return hf.SequenceBiasLogitsProcessor([[[token], value] for token, value in values.items()])


def allow(token_ids):
    return hf.PrefixConstrainedLogitsProcessor(lambda *_: token_ids, 1)


FEW, BIAS = list(range(0, VOCAB_SIZE, 20)), {20: 3.0, 300: 4.5, 7: -100.0}
EDITS = {
    "repetition": ({"repetition_penalty": 1.8}, [hf.RepetitionPenaltyLogitsProcessor(1.8)]),
    "repetition<1": ({"repetition_penalty": 0.5}, [hf.RepetitionPenaltyLogitsProcessor(0.5)]),
    "presence": ({"presence_penalty": -1.5}, [penalize(-1.5, 0)]),
    "frequency": ({"frequency_penalty": 0.9}, [penalize(0, 0.9)]),
    "bias": ({"logit_bias": BIAS}, [bias(BIAS)]),
    "allowed": ({"allowed_token_ids": FEW}, [allow(FEW)]),
    "all": (
        {"allowed_token_ids": FEW, "logit_bias": BIAS, "repetition_penalty": 1.3}
        | {"presence_penalty": 0.4, "frequency_penalty": 0.3},
        [allow(FEW), bias(BIAS), hf.RepetitionPenaltyLogitsProcessor(1.3), penalize(0.4, 0.3)],
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_masks_bias_and_penalties(exact, oracle, name):
    options, processors = EDITS[name]
    edited, plain = run(exact, [PROMPT] * 2, [greedy(40, **options), greedy(40)])
    assert edited.outputs[0].token_ids == decode_greedily(oracle, *processors)
    assert edited.outputs[0].token_ids != plain.outputs[0].token_ids


@pytest.mark.parametrize("speculates", [False, True])
def test_penalized_steps_overlap(tiny, oracle, monkeypatch, speculates):
    device = platforms.Accelerator(steps_in_flight=3, token_buckets=(4, 16))
    platforms.install(monkeypatch, platforms.plugin([platforms.entry("test", lambda: device)]))
    settings = {"dtype": "float32", "num_kv_blocks": 7, "max_num_batched_tokens": 16}
    if speculates:
        settings["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 3}
    penalties = [1.8, 0.5, 1.05]
    options, processors = EDITS["all"]
    params = [greedy(40, repetition_penalty=each) for each in penalties] + [greedy(40, **options)]
    with LLM(tiny, platform="test", **settings) as llm:
        plans = record_plans(llm, monkeypatch)
        results = run(llm, [PROMPT] * len(params), params)
        assert stats(llm).num_preemptions > 0
        assert speculates == (0 < stats(llm).num_accepted_tokens < stats(llm).num_draft_tokens)
    assert speculates or any(not chunk.token_ids for plan in plans for chunk in plan.chunks)

    greedily = {"do_sample": False, "max_new_tokens": 40, "eos_token_id": None}
    expected = [
        oracle.generate(torch.tensor([IDS]), repetition_penalty=each, **greedily)[0, -40:].tolist()
        for each in penalties
    ]
    expected.append(decode_greedily(oracle, *processors))
    assert [result.outputs[0].token_ids for result in results] == expected


def test_bad_words_are_banned_with_and_without_a_space(exact, oracle):
    tokenizer = byte_tokenizer()
    letters = tokenizer.encode("ab c", add_special_tokens=False)
    words = [tokenizer.encode(w, add_special_tokens=False) for w in ("ab", " ab", "c", " c")]
    free = complete(exact, PROMPT, greedy(40, allowed_token_ids=letters))
    banned = complete(exact, PROMPT, greedy(40, allowed_token_ids=letters, bad_words=["ab", "c"]))
    assert "c" in free.text
    expected = decode_greedily(oracle, allow(letters), hf.NoBadWordsLogitsProcessor(words))
    assert banned.token_ids == expected
    only_c = decode_greedily(oracle, allow(letters), hf.NoBadWordsLogitsProcessor(words[2:]))
    assert expected != only_c


def test_min_tokens_holds_the_end_back(exact, oracle):
    params = greedy(20, ignore_eos=False, logit_bias={EOS: 100}, min_tokens=5)
    at_least = hf.MinNewTokensLengthLogitsProcessor(len(IDS), 5, EOS)
    expected = decode_greedily(oracle, bias({EOS: 100.0}), at_least, count=6)
    assert complete(exact, PROMPT, params).token_ids == expected
    assert expected.index(EOS) == 5


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4},
        {"top_k": 7},
        {"top_p": 0.35},
        {"min_p": 0.3},
        {"temperature": 1.7, "min_p": 0.3, "top_k": 20, "top_p": 0.7},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(exact, oracle, options):
    warpers = {
        "temperature": hf.TemperatureLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
    }
    processors = [warp(options[name]) for name, warp in warpers.items() if name in options]
    expected = 2000 * processed(oracle, IDS[:1], processors).softmax(-1)
    params = SamplingParams(n=2000, seed=5, max_tokens=1, detokenize=False, **options)
    (result,) = run(exact, {"prompt_token_ids": IDS[:1]}, params)
    drawn = torch.tensor([output.token_ids[0] for output in result.outputs])
    counts = drawn.bincount(minlength=VOCAB_SIZE)
    assert counts[expected == 0].sum() == 0
    common = expected > 10
    assert common.sum() >= 3
    assert ((counts - expected).abs() < 4 * expected.sqrt())[common].all()
    assert counts[common].all()


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}], ids=str
)
def test_extremes_are_greedy(exact, options):
    params = SamplingParams(max_tokens=8, ignore_eos=True, **options)
    assert complete(exact, PROMPT, params).token_ids == complete(exact, PROMPT).token_ids


def tokens(llm, **options):
    params = SamplingParams(ignore_eos=True, **options)
    return [tuple(output.token_ids) for output in run(llm, PROMPT, params)[0].outputs]


@pytest.mark.parametrize("top_k", [-1, VOCAB_SIZE, 10**30])
def test_a_huge_top_k_is_off(llm, top_k):
    assert tokens(llm, seed=1, top_k=top_k) == tokens(llm, seed=1)


def test_seeds(llm):
    seeds = [0, 1, 2**32, 2**64 - 1, -2, None, None, -1, -1]
    assert max(Counter(tokens(llm, seed=seed)[0] for seed in seeds).values()) == 1
    three = tokens(llm, seed=1, n=3)
    assert len(set(three)) == 3
    assert three[:2] == tokens(llm, seed=1, n=2)


def test_a_seed_draws_the_same_on_every_platform(tiny, exact):
    with LLM(tiny, dtype="float32", platform_options={"cpu.isa": "portable"}) as other:
        assert tokens(other, seed=2**40 + 3, n=4) == tokens(exact, seed=2**40 + 3, n=4)


def test_the_engines_seed_repeats_unseeded_requests_in_order(tiny):
    with LLM(tiny, seed=3) as first, LLM(tiny, seed=3) as second:
        runs = [[tokens(llm), tokens(llm)] for llm in (first, second)]
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def test_logprobs_are_of_the_raw_logits_and_hold_the_chosen_token(exact, oracle):
    options = {"temperature": 0.3, "repetition_penalty": 2.0, "allowed_token_ids": [5, 6]}
    output = complete(exact, PROMPT, greedy(3, logprobs=2, **options))
    rows = oracle(torch.tensor([IDS + output.token_ids])).logits[0, len(IDS) - 1 : -1]
    for chosen, entries, row in zip(output.token_ids, output.logprobs, rows, strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(entries) == [chosen, *order[:2]]
        for token, entry in entries.items():
            assert entry.logprob == pytest.approx(row.log_softmax(-1)[token].item(), abs=1e-4)
            assert entry.rank == order.index(token) + 1
    chosen = [next(iter(entries.values())) for entries in output.logprobs]
    assert output.cumulative_logprob == sum(entry.logprob for entry in chosen)
    assert "".join(entry.decoded_token for entry in chosen) == output.text


def test_each_request_gets_its_own_number_of_logprobs(llm):
    counts = [None, 0, 1, 20]
    params = [greedy(2, logprobs=count, prompt_logprobs=count) for count in counts]
    none, *results = run(llm, [PROMPT] * 4, params)
    output = none.outputs[0]
    assert (none.prompt_logprobs, output.logprobs, output.cumulative_logprob) == (None,) * 3
    for count, result in zip(counts[1:], results, strict=True):
        assert [len(entries) for entries in result.outputs[0].logprobs] == [max(count, 1)] * 2
        assert result.prompt_logprobs[0] is None
        for token, entries in zip(IDS[1:], result.prompt_logprobs[1:], strict=True):
            assert len(entries) == count + (entries[token].rank > count)
