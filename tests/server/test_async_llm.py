import asyncio
import contextlib

import psutil
import pytest

from manyrail import (
    AsyncEngineArgs,
    AsyncLLM,
    EngineError,
    RequestError,
    SamplingParams,
    SettingsError,
)
from manyrail.sampling_params import RequestOutputKind
from tests.support.compare import greedy
from tests.support.server import wait_for

ENDLESS = SamplingParams(n=50, max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    args = AsyncEngineArgs(model=tiny, max_num_seqs=4)
    with contextlib.closing(AsyncLLM.from_engine_args(args)) as opened:
        yield opened


async def collect(outputs):
    return [output async for output in outputs]


def test_outputs_grow_to_the_offline_result_even_under_one_request_id(engine, llm):
    prompts, params = ["one", "둘"], SamplingParams(seed=3, max_tokens=50, logprobs=1, stop="zz")

    async def run():
        return await asyncio.gather(*(collect(engine.generate(p, params, "same")) for p in prompts))

    for history, expected in zip(asyncio.run(run()), llm.generate(prompts, params), strict=True):
        assert history[-1].outputs == expected.outputs
        assert [output.finished for output in history] == [False] * (len(history) - 1) + [True]
        lengths = [len(output.outputs[0].token_ids) for output in history]
        assert lengths == sorted(set(lengths))
        assert all(expected.outputs[0].text.startswith(o.outputs[0].text) for o in history)


def test_deltas_add_up_to_the_final_output(engine):
    def outputs(kind):
        params = SamplingParams(
            n=2, seed=3, max_tokens=30, logprobs=1, prompt_logprobs=0, output_kind=kind
        )
        kwargs = {"truncate_prompt_tokens": 2}
        return asyncio.run(collect(engine.generate([1, 2, 3], params, tokenization_kwargs=kwargs)))

    (final,) = outputs(RequestOutputKind.FINAL_ONLY)
    assert (final.finished, final.prompt_token_ids) == (True, [2, 3])
    deltas = outputs(RequestOutputKind.DELTA)
    assert [d.prompt_logprobs for d in deltas if d.prompt_logprobs] == [final.prompt_logprobs]
    for whole in final.outputs:
        parts = [part for delta in deltas for part in delta.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [each for part in parts for each in part.token_ids] == whole.token_ids
        assert [each for part in parts for each in part.logprobs] == whole.logprobs
        assert [part.finish_reason for part in parts if part.finished()] == [whole.finish_reason]


def test_the_tokenizer_is_the_models(engine, llm):
    assert engine.get_tokenizer().encode("Hi") == llm.generate("Hi")[0].prompt_token_ids


def test_abort_by_request_id(engine):
    async def run():
        async for output in engine.generate("a", ENDLESS, "mine"):
            await engine.abort("mine")
            last = output
        return last

    last = asyncio.run(run())
    assert (last.finished, last.outputs[-1].finish_reason) == (True, "abort")


def test_abort_reaches_a_request_that_is_being_tokenized(engine):
    async def run():
        doomed = asyncio.create_task(collect(engine.generate("a", ENDLESS, "mine")))
        await asyncio.sleep(0)  # it runs until it waits for the tokenizer's thread
        await engine.abort("mine")
        return await doomed, await collect(engine.generate("a", greedy(2), "mine"))

    (aborted,), later = asyncio.run(run())
    assert {(each.finish_reason, each.text) for each in aborted.outputs} == {("abort", "")}
    assert later[-1].outputs[0].finish_reason == "length"


def test_leaving_early_aborts(engine):
    async def run():
        async with contextlib.aclosing(engine.generate("a", ENDLESS)) as outputs:
            return await anext(outputs)

    queried = engine._client.stats.num_queried_tokens
    prompt_length = len(asyncio.run(run()).prompt_token_ids)
    wait_for(lambda: not engine._client.stats.num_running, "the scheduler to empty")
    assert (engine._client.stats.num_queried_tokens - queried) / prompt_length < ENDLESS.n / 2
    assert engine._client.stats.cache_usage == 0


def test_a_bad_request_is_refused(engine):
    with pytest.raises(RequestError, match="top_p"):
        asyncio.run(collect(engine.generate("a", SamplingParams(top_p=2))))


def test_closing_ends_the_process_and_fails_waiters(tiny):
    async def run():
        async with AsyncLLM(tiny, max_num_seqs=1) as engine:
            await engine.check_health()
            outputs = engine.generate("a", ENDLESS)
            await anext(outputs)
        for attempt in (collect(outputs), collect(engine.generate("a")), engine.check_health()):
            with pytest.raises(EngineError, match="closed"):
                await attempt
        engine.close()

    before = psutil.Process().children()
    asyncio.run(run())
    assert psutil.Process().children() == before


def test_the_childs_refusal_is_raised_in_the_parent(tiny):
    before = psutil.Process().children()
    with pytest.raises(SettingsError, match="block_size is 7"):
        AsyncLLM(tiny, block_size=7)
    assert psutil.Process().children() == before


def test_a_parser_is_checked_before_the_model_is_looked_for(tmp_path):
    with pytest.raises(SettingsError, match="did you mean 'llama3_json'"):
        AsyncLLM(tmp_path / "absent", tool_call_parser="llama3")
