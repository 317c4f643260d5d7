"""What the plugin is for. `manyrail conformance` checks that it is correct."""

import asyncio
import json

import pytest

from manyrail import LLM, AsyncLLM, SamplingParams, SettingsError, sdk
from manyrail_fair_share import FairShareScheduler, FrequencyBlockPool
from tests.support.scheduling import Harness

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}


@pytest.mark.parametrize(("scheduler_cls", "place"), [(None, 40), (FairShareScheduler, 2)])
def test_a_tenant_does_not_wait_for_anothers_burst(scheduler_cls, place):
    harness = Harness(seqs=2, scheduler_cls=scheduler_cls)
    for index in range(40):
        harness.add([index, 1, 2], max_tokens=5, salt="burst")
    harness.step()
    late = harness.add([1, 2, 3], salt="quiet")
    harness.drain()
    assert harness.admitted.index(late) == place


def test_tenants_get_equal_tokens_whatever_the_size_of_their_requests():
    harness = Harness(seqs=2, scheduler_cls=FairShareScheduler)
    sizes = {"small": 4, "large": 16}
    for salt, size in sizes.items():
        for index in range(80):
            harness.add([index] * size, salt=salt)
    for _ in range(25):
        harness.step()
    salts = [harness.requests[request_id].cache_salt for request_id in harness.admitted]
    assert [salts.count(salt) * size for salt, size in sizes.items()] == [160, 160]


@pytest.mark.parametrize(
    ("new_pool", "num_scans", "num_cached"),
    [(sdk.LruBlockPool, 8, 0), (FrequencyBlockPool, 8, 16), (FrequencyBlockPool, 40, 0)],
)
def test_a_system_prompt_outlasts_a_scan_but_not_for_ever(new_pool, num_scans, num_cached):
    harness = Harness(num_blocks=16, new_pool=new_pool)

    def ask(prompt):
        request_id = harness.add(prompt)
        harness.drain()
        return harness.first_updates[request_id].num_cached_tokens

    for question in range(4):
        ask([0] * 16 + [question])
    for document in range(1, num_scans + 1):
        ask([document] * 17)
    assert ask([0] * 16 + [4]) == num_cached


@pytest.mark.parametrize("num_replicas", [1, 2])
def test_engine_processes_give_the_defaults_logprobs(tmp_path, num_replicas):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    model = {"model": tmp_path, "load_format": "dummy", "skip_tokenizer_init": True}
    params = SamplingParams(max_tokens=30, seed=1, logprobs=0, detokenize=False)
    prompts = [{"prompt_token_ids": list(range(40)), "cache_salt": salt} for salt in "aabc"]
    with LLM(**model) as llm:
        expected = [result.outputs[0].logprobs for result in llm.generate(prompts, params)]

    async def generate():
        chosen = {"scheduler_cls": "fair_share", "block_pool_cls": "frequency"}
        sizes = {"num_kv_blocks": 8, "data_parallel_size": num_replicas}
        async with AsyncLLM(**model, **sizes, **chosen) as engine:

            async def one(prompt):
                outputs = [output async for output in engine.generate(prompt, params)]
                return outputs[-1].outputs[0].logprobs

            return await asyncio.gather(*map(one, prompts))

    assert asyncio.run(generate()) == expected
    assert [len(logprobs) for logprobs in expected] == [30] * 4
    with pytest.raises(SettingsError, match="does not support pipeline_parallel"):
        LLM(**model, scheduler_cls="fair_share", pipeline_parallel_size=2)
