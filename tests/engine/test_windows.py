"""Sequences far longer than the pool of their sliding-window layers."""

import functools

import pytest

from manyrail import LLM, SamplingParams
from tests.support.compare import (
    TOLERANCE,
    bits,
    difference,
    greedy,
    load_oracle,
    random_prompt,
    record_plans,
    run,
    stats,
)
from tests.support.platforms import Accelerator, entry, install, plugin

SMALL = {
    "qwen2-windowed": {"num_kv_blocks": 13, "max_model_len": 336},
    "mistral": {"num_kv_blocks": 5},
}
"""Each leaves the windowed group 5 blocks, which is 80 tokens."""
PROMPTS = [random_prompt(260), random_prompt(30, 1), random_prompt(100, 2), random_prompt(5, 3)]
PARAMS = [
    greedy(40, logprobs=2, prompt_logprobs=1),
    greedy(120, logprobs=1, repetition_penalty=1.3),
    SamplingParams(seed=1, n=3, max_tokens=30, logprobs=0, ignore_eos=True),
    greedy(150, logprobs=0),
]


def open_small(checkpoint, variant, **settings):
    return LLM(checkpoint(variant), max_num_batched_tokens=32, **SMALL[variant], **settings)


@pytest.fixture(scope="module")
def expected(checkpoint):
    """From a cache so large that no block is used twice."""

    @functools.cache
    def generate(variant):
        with LLM(checkpoint(variant), num_kv_blocks=256) as llm:
            return list(map(bits, run(llm, PROMPTS, PARAMS)))

    return generate


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("variant", SMALL)
def test_blocks_are_reused_and_no_bit_changes(checkpoint, expected, monkeypatch, variant, depth):
    device = Accelerator(steps_in_flight=depth, token_buckets=(2, 8))
    install(monkeypatch, plugin([entry("test", lambda: device)]))
    with open_small(checkpoint, variant, platform="test") as llm:
        assert llm._core.info.pools[-1].num_blocks == 5
        plans = record_plans(llm, monkeypatch)
        assert list(map(bits, run(llm, PROMPTS[:1], PARAMS[:1]))) == expected(variant)[:1]
        taken = [block for plan in plans for block in plan.chunks[0].new_blocks[-1]]
        assert (len(taken), set(taken), stats(llm).num_preemptions) == (19, set(range(5)), 0)

        assert list(map(bits, run(llm, PROMPTS, PARAMS))) == expected(variant)
        assert stats(llm).cache_usage == 0


@pytest.mark.parametrize("variant", SMALL)
def test_a_prefix_is_found_though_its_start_has_been_evicted(checkpoint, variant):
    with open_small(checkpoint, variant) as llm:
        cold, cached = (run(llm, PROMPTS[0], greedy(logprobs=1))[0] for _ in range(2))
    assert (cold.num_cached_tokens, cached.num_cached_tokens) == (0, 256)
    assert bits(cached) == bits(cold)


@pytest.mark.parametrize("platform", ["cpu", "reference"])
def test_a_small_pool_matches_transformers(checkpoint, platform):
    with open_small(checkpoint, "qwen2-windowed", platform=platform, dtype="float32") as llm:
        (result,) = run(llm, PROMPTS[0], PARAMS[0])
    largest, is_greedy = difference(load_oracle(checkpoint("qwen2-windowed")), result)
    assert largest < TOLERANCE
    assert is_greedy
