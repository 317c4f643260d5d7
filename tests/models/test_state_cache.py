"""Recurrent states in the engine: wherever one comes from, the bits are those of a cold request."""

import itertools
from dataclasses import replace

import pytest

from manyrail import SamplingParams, SettingsError, StructuredOutputsParams
from tests.models.support import CACHEABLE, PROMPTS, engine, families
from tests.support.compare import bits, greedy, num_computed, record_plans, run, stats
from tests.support.families import FAMILIES, RECURRENT_FAMILIES, family_model, write_family
from tests.support.platforms import Accelerator, entry, install, plugin

HYBRID = "qwen3.5"
STATES_ALONE = "codestral-mamba"
BOTH_KINDS = pytest.mark.parametrize("name", [HYBRID, STATES_ALONE])
EVERY_FAMILY = pytest.mark.parametrize(
    "name", families(HYBRID, STATES_ALONE, without=FAMILIES.keys() - RECURRENT_FAMILIES.keys())
)
ROOMY = {"max_model_len": 1024, "num_kv_blocks": 400}
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
# With so few tokens to choose from, a random model repeats itself.
REPETITIVE = SamplingParams(
    seed=7, max_tokens=26, ignore_eos=True, logprobs=2, allowed_token_ids=[64, 65, 66]
)
DROPS_REASONING = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "[assistant] (thinking)"
)


def cold(llm, prompts, params):
    results = []
    for prompt in prompts:
        llm.reset_prefix_cache()
        results += run(llm, prompt, params)
    llm.reset_prefix_cache()
    return list(map(bits, results))


def chat(llm, conversations):
    return llm.chat(
        conversations, greedy(9, logprobs=2), chat_template=DROPS_REASONING, use_tqdm=False
    )


def as_prompt(result):
    return {"prompt_token_ids": result.prompt_token_ids}


@EVERY_FAMILY
def test_chunked_anywhere(case):
    for budget in (1, 2, 3, 16):
        with engine(case.folder, max_num_batched_tokens=budget) as llm:
            (result,) = run(llm, PROMPTS[1], CACHEABLE)
        assert bits(result)[1] == bits(case.alone[1])[1]


@BOTH_KINDS
def test_a_conversation_whose_template_drops_the_reasoning(family_folder, name):
    messages = []
    results = []
    with engine(family_folder(name), num_state_blocks=8, **ROOMY) as llm:
        for turn in range(10):
            messages.append({"role": "user", "content": "Why?" * turn})
            results += chat(llm, messages)
            messages.append({"role": "assistant", "content": "Because."})
        assert list(map(bits, results)) == cold(llm, map(as_prompt, results), greedy(9, logprobs=2))
    for last, result in itertools.pairwise(results):
        num_shared = len(last.prompt_token_ids) - len("(thinking)")
        assert num_shared - 16 <= result.num_cached_tokens <= num_shared


def test_a_query_after_a_tool_loop_resumes_at_the_last_query(family_folder):
    query = [{"role": "system", "content": "Act."}, {"role": "user", "content": "Fix it. " * 9}]
    step = [{"role": "assistant", "content": "Looking."}, {"role": "tool", "content": "File. " * 5}]
    with engine(family_folder(HYBRID), num_state_blocks=10, **ROOMY) as llm:
        first, *_ = [chat(llm, query + step * count)[0] for count in range(10)]
        (last,) = chat(llm, [*query, {"role": "assistant", "content": "Done."}, query[1]])
    query_length = len(first.prompt_token_ids) - len("[assistant] (thinking)")
    assert query_length - 16 < last.num_cached_tokens


def breakpoints(llm):
    (end_of_turn,) = llm._model_metadata.eos_token_ids
    prompt = {"prompt_token_ids": [64, 65, end_of_turn, 66]}
    (request,) = llm._input_processor.process_inputs(prompt, None).requests
    return request.cache_breakpoints


@pytest.mark.parametrize(("prefix_caching", "expected"), [(True, (3,)), (False, ())])
def test_breakpoints_need_prefix_caching(family_folder, prefix_caching, expected):
    with engine(family_folder(HYBRID), enable_prefix_caching=prefix_caching) as llm:
        assert breakpoints(llm) == expected


def test_breakpoints_need_recurrent_states(llm):
    assert breakpoints(llm) == ()


@EVERY_FAMILY
def test_a_turn_resumes_after_the_last_reply(family_folder, name):
    with engine(family_folder(name)) as llm:
        (first,) = run(llm, PROMPTS[0], greedy(60))
        prompt = {"prompt_token_ids": [*first.prompt_token_ids, *first.outputs[0].token_ids, 1, 2]}
        (second,) = run(llm, prompt, CACHEABLE)
        assert second.num_cached_tokens == 64
        assert [bits(second)] == cold(llm, [prompt], CACHEABLE)


@BOTH_KINDS
@pytest.mark.parametrize("together", [True, False])
def test_32_requests_compute_their_system_prompt_once(family_folder, name, together, monkeypatch):
    system = {"role": "system", "content": "Be brief. " * 20}
    questions = [{"role": "user", "content": f"{chr(65 + index)}?" * 30} for index in range(32)]
    conversations = [[system, question] for question in questions]
    with engine(family_folder(name), **ROOMY) as llm:
        plans = record_plans(llm, monkeypatch)
        if together:
            results = chat(llm, conversations)
        else:
            results = [chat(llm, conversation)[0] for conversation in conversations]
    assert [result.num_cached_tokens for result in results] == [0] + [208] * 31
    assert num_computed(plans) == 208 + 32 * (len(results[0].prompt_token_ids) - 208 + 8)


@EVERY_FAMILY
def test_snapshots_return_from_the_host(case):
    with engine(case.folder, num_state_blocks=3, host_cache_bytes=64 << 20) as llm:
        for _ in range(2):
            results = [run(llm, prompt, CACHEABLE)[0] for prompt in PROMPTS]
            case.assert_same_bits(results)
        assert [result.num_cached_tokens for result in results] == [0, 32, 64, 96]
        assert stats(llm).num_restored_tokens


@pytest.mark.parametrize("name", [HYBRID])
@pytest.mark.parametrize("host_cache_bytes", [0, 64 << 20])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preempted(case, host_cache_bytes, prefix_caching, monkeypatch):
    settings = {"host_cache_bytes": host_cache_bytes, "enable_prefix_caching": prefix_caching}
    with engine(case.folder, num_kv_blocks=9, **settings) as llm:
        plans = record_plans(llm, monkeypatch)
        case.assert_same_bits(run(llm, PROMPTS, CACHEABLE))
        assert stats(llm).num_preemptions
    if host_cache_bytes:
        assert num_computed(plans) == 9 + 37 + 70 + 100 + 4 * 19


@EVERY_FAMILY
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_rejected_drafts_restore_the_state(family_folder, name, method, tmp_path):
    config = NGRAM
    if method == "draft_model":  # which is recurrent too, and often disagrees
        draft = family_model(name)
        draft.get_output_embeddings().weight.neg_()
        config = {"model": write_family(tmp_path, name, model=draft)}
    with engine(family_folder(name)) as plain:
        expected = cold(plain, PROMPTS, REPETITIVE)
    with engine(family_folder(name), speculative_config=config, num_state_blocks=9) as llm:
        for _ in range(2):
            assert list(map(bits, run(llm, PROMPTS, REPETITIVE))) == expected
        assert 0 < stats(llm).num_accepted_tokens < stats(llm).num_draft_tokens
        assert stats(llm).cache_usage == 0


@BOTH_KINDS
def test_a_token_whose_mask_came_late_is_computed_again(family_folder, name, monkeypatch):
    grammar = StructuredOutputsParams(regex="[ab]{30}")
    params = SamplingParams(seed=1, max_tokens=25, logprobs=2, structured_outputs=grammar)
    with engine(family_folder(name), speculative_config=NGRAM) as llm:
        expected = cold(llm, PROMPTS, params)
        manager = llm._core._structured_output
        on_time = manager.grammar_bitmasks
        is_late = itertools.cycle([True, False, False])

        def sometimes_late(plan):
            masks, late = on_time(plan)
            return ({}, [*late, *masks]) if next(is_late) else (masks, late)

        monkeypatch.setattr(manager, "grammar_bitmasks", sometimes_late)
        assert list(map(bits, run(llm, PROMPTS, params))) == expected


@pytest.mark.parametrize("name", [HYBRID])
def test_samples_share_their_prompts_state(case, monkeypatch):
    params = replace(REPETITIVE, n=3)
    with engine(case.folder, enable_prefix_caching=False) as llm:
        plans = record_plans(llm, monkeypatch)
        (result,) = run(llm, PROMPTS[2], params)
        assert num_computed(plans) == 64 + 3 * (6 + 25)
        (first,) = run(llm, PROMPTS[2], REPETITIVE)
    assert bits(result)[1][0] == bits(first)[1][0]


@pytest.mark.parametrize(("prefix_caching", "num_seqs"), [(True, 7), (False, 8)])
def test_the_summary_counts_the_sequences_that_run_at_once(
    family_folder, prefix_caching, num_seqs, monkeypatch
):
    settings = {"num_state_blocks": 8, "max_num_seqs": 16, "enable_prefix_caching": prefix_caching}
    with engine(family_folder(HYBRID), **settings) as llm:
        plans = record_plans(llm, monkeypatch)
        run(llm, [PROMPTS[0]] * 10, greedy(2))
        assert max(len(plan.chunks) for plan in plans) == num_seqs
        assert f"up to {num_seqs} sequences" in llm._core.info.summary()


@BOTH_KINDS
def test_captured_steps_give_the_bits_of_eager_ones(case):
    with engine(case.folder, enforce_eager=True) as llm:
        case.assert_same_bits(run(llm, PROMPTS, CACHEABLE))


@BOTH_KINDS
def test_with_static_shapes_and_steps_in_flight(case, monkeypatch):
    capabilities = {"token_buckets": (4, 16, 64), "static_shapes": True, "steps_in_flight": 2}
    install(monkeypatch, plugin([entry("fast", lambda: Accelerator(**capabilities))]))
    with engine(case.folder, platform="fast", max_num_batched_tokens=64) as llm:
        for _ in range(2):
            case.assert_same_bits(run(llm, PROMPTS, CACHEABLE))


class TestOneMemoryBudget:
    def plan(self, folder, **settings):
        with engine(folder, **{"num_kv_blocks": None, "max_model_len": None} | settings) as llm:
            return llm._core.info

    def sizes(self, info):
        states = info.state_pool.num_blocks * info.bytes_per_state
        return states, info.num_blocks * info.bytes_per_block

    def test_states_get_half(self, family_folder):
        info = self.plan(family_folder(HYBRID), kv_cache_memory_bytes=1 << 20)
        states, keys_and_values = self.sizes(info)
        assert 0 <= (1 << 19) - states < info.bytes_per_state
        assert 0 <= (1 << 20) - states - keys_and_values < info.bytes_per_block
        assert f"= {info.state_pool.num_blocks} blocks;" in info.summary()

    def test_or_all_without_attention(self, family_folder):
        info = self.plan(family_folder(STATES_ALONE), kv_cache_memory_bytes=1 << 20)
        assert info.state_pool.num_blocks == (1 << 20) // info.bytes_per_state
        assert (info.pools, info.max_model_len) == ([], 262_144)

    def test_a_context_that_was_asked_for_comes_first(self, family_folder):
        usual = self.plan(family_folder(HYBRID))
        size = 64 * usual.bytes_per_block + 4 * usual.bytes_per_state
        info = self.plan(family_folder(HYBRID), kv_cache_memory_bytes=size, max_model_len=1024)
        assert (info.num_blocks, info.state_pool.num_blocks) == (64, 4)

    def test_the_host_is_split_alike(self, family_folder):
        settings = {"kv_cache_memory_bytes": 1 << 20, "host_cache_bytes": 3 << 20}
        info = self.plan(family_folder(HYBRID), **settings)
        states = info.state_pool.num_host_blocks * info.bytes_per_state
        assert states == pytest.approx(3 << 19, rel=0.05)
        assert states + info.pools[0].num_host_blocks * info.bytes_per_block <= 3 << 20

    @BOTH_KINDS
    def test_too_many_states_are_refused(self, family_folder, name):
        with pytest.raises(SettingsError, match=r"1000 recurrent states .* lower num_state_blocks"):
            self.plan(family_folder(name), kv_cache_memory_bytes=1 << 20, num_state_blocks=1000)
