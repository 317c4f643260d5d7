"""`thinking_token_budget` ends the reasoning, in every format and under any traffic."""

import json
from dataclasses import replace

import pytest

from manyrail import LLM, RequestError, SamplingParams, SettingsError, StructuredOutputsParams
from manyrail.server.openai.api import OpenAIApi
from manyrail.text.tools.parsers import REASONING_PARSERS
from manyrail.text.tools.thinking_budget import ThinkingBudgetTracker
from tests.parallel.threads import split_llm
from tests.support.checkpoints import byte_tokenizer
from tests.support.compare import bits, complete, record_plans, run, stats
from tests.support.mtp import MTP, write_family_with_head
from tests.support.platforms import Accelerator, entry, install, plugin
from tests.support.serving import dictate, frontend_for, process
from tests.tools.frontend import Frontend
from tests.tools.support import ASK, TEMPLATE, TOOLS, check_calls

OPENED = {"lead": "<think>"}
LETTERS = dict.fromkeys([64, 65, 66], 100)  # a, b and c: with so few, a random model repeats itself
PARAMS = SamplingParams(seed=3, max_tokens=40, logit_bias=LETTERS, logprobs=1)


def start(frontend, budget, lead="", **params):
    rendered = frontend.render(ASK, tool_choice="none", lead=lead)
    prompt = {"prompt_token_ids": [1]}
    params = SamplingParams(thinking_token_budget=budget, **params)
    return frontend._chat.process_inputs(rendered, prompt, params, 0, None).requests[0]


def play(frontend, request, *intentions):
    """The output of a model that writes each text in turn, until it is interrupted in that."""
    tracker = ThinkingBudgetTracker(request.thinking_budget, frontend.tokenizer)
    output, promises = [], []

    def add(token_id):
        promises.append(tracker.first_forcible_index)
        output.append(token_id)
        tracker.add_token(token_id)

    for text in intentions:
        for token_id in frontend.tokenizer.encode(text, False):
            if tracker.forced_token_id is not None:
                break
            add(token_id)
        while tracker.forced_token_id is not None:
            assert max(promises, default=0) <= len(output)
            add(tracker.forced_token_id)
    return frontend.tokenizer.decode(output)


@pytest.fixture
def frontend_of(tiny, tmp_path):
    def make(parser, has_marker_tokens=True, **settings):
        markers = list(REASONING_PARSERS[parser].markers) if has_marker_tokens else []
        return Frontend(
            tiny, tmp_path / parser, TEMPLATE, markers, reasoning_parser=parser, **settings
        )

    return make


@pytest.mark.parametrize("has_marker_tokens", [True, False])
@pytest.mark.parametrize(
    ("parser", "opening", "closing"),
    [
        ("qwen3", "<think>", "</think>"),
        ("mistral", "[THINK]", "[/THINK]"),
        ("minimax_m3", "<mm:think>", "</mm:think>"),
        ("gemma4", "<|channel>thought\n", "<channel|>"),
        ("openai_gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        ("muse_glimmer", " to=self<|message|>", "<|eom|><|start|>assistant"),
    ],
)
def test_every_format_is_ended(frontend_of, parser, opening, closing, has_marker_tokens):
    frontend = frontend_of(parser, has_marker_tokens)
    answer = REASONING_PARSERS[parser].answer_header + "Yes. " * 20

    def said(budget, *intentions):
        return play(frontend, start(frontend, budget), *intentions)

    assert said(4, opening + "abcdefgh", answer) == f"{opening}abcd{closing}{answer}"
    assert said(0, opening + "abcdefgh", answer) == f"{opening}{closing}{answer}"
    assert said(4, opening + "abc€def", answer) == f"{opening}abc€{closing}{answer}"
    assert said(0, answer) == answer
    for budget in (3, 4, 40):  # even if it runs out inside the marker
        assert said(budget, f"{opening}ab{closing}", answer) == f"{opening}ab{closing}{answer}"


def test_a_model_that_goes_back_to_reasoning_is_made_to_answer(frontend_of):
    frontend = frontend_of("openai_gptoss")
    analysis, again = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
    said = play(frontend, start(frontend, 2), analysis + "abc", analysis + "def", "Yes")
    assert said == f"{analysis}ab{again}{analysis}{again}<|channel|>final<|message|>Yes"

    preamble = f"<|channel|>commentary<|message|>Wait{again}{analysis}"
    said = play(frontend, start(frontend, 2), preamble + "x" * 99)
    assert said.endswith(f"x{again}")
    assert said.count("x") <= 32


def test_reasoning_config_gives_the_last_words(frontend_of):
    config = {"reasoning_start_str": "<think>", "reasoning_end_str": " Done.</think>"}
    frontend = frontend_of("qwen3", reasoning_config=config)
    assert play(frontend, start(frontend, 2, "<think>"), "abc", "Yes") == "ab Done.</think>Yes"


@pytest.mark.parametrize(
    ("parser", "config", "cause"),
    [
        (None, {"reasoning_end_str": "</think>"}, "needs a reasoning_parser"),
        ("qwen3", {"reasoning_end_str": "Done."}, "must end with '</think>'"),
        ("qwen3", {"reasoning_start_str": "<a>"}, "must be the model's, '<think>'"),
    ],
)
def test_a_reasoning_config_that_does_not_fit_stops_the_start(tiny, parser, config, cause):
    with pytest.raises(SettingsError, match=cause):
        frontend_for(tiny, reasoning_parser=parser, reasoning_config=config)


def test_it_applies_where_the_reasoning_stays_in_the_content(tiny, tmp_path):
    frontend = Frontend(tiny, tmp_path / "model", TEMPLATE + "{# </think> #}", [])
    assert play(frontend, start(frontend, 1), "<think>abc", "Yes") == "<think>a</think>Yes"
    assert start(frontend, 1, "<think></think>").thinking_budget is None
    assert start(frontend, -1).thinking_budget is None
    choice = StructuredOutputsParams(choice=["a"])
    assert start(frontend, 1, "<think>", structured_outputs=choice).thinking_budget is None


def test_without_reasoning_a_chat_ignores_it_and_a_completion_is_refused(llm):
    params = replace(PARAMS, max_tokens=6)
    budgeted = replace(params, thinking_token_budget=1)
    plain, limited = llm.chat([ASK, ASK], [params, budgeted], use_tqdm=False)
    assert bits(plain) == bits(limited)
    with pytest.raises(RequestError, match="thinking_token_budget needs a reasoning_parser"):
        run(llm, "<think>", budgeted)


@pytest.fixture(scope="module")
def reasoner(tiny):
    with LLM(tiny, reasoning_parser="qwen3", chat_template=TEMPLATE) as engine:
        yield engine


@pytest.mark.parametrize(
    "changes",
    [
        {"thinking_token_budget": -2},
        {"thinking_token_budget": 1.5},
        {"allowed_token_ids": [64]},
        {"bad_words": ["ink"]},
        {"structured_outputs": StructuredOutputsParams(regex="a+")},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(reasoner, changes):
    with pytest.raises(RequestError, match="thinking_token_budget") as refusal:
        run(reasoner, "<think>", replace(PARAMS, **{"thinking_token_budget": 1} | changes))
    assert refusal.value.param == "thinking_token_budget"


def test_the_output_is_that_of_a_prompt_with_the_marker_written_in(reasoner):
    free = complete(reasoner, "<think>a", PARAMS).text
    limited = complete(reasoner, "<think>a", replace(PARAMS, thinking_token_budget=7)).text
    written = f"{free[:7]}</think>"
    rest = complete(reasoner, f"<think>a{written}", replace(PARAMS, max_tokens=40 - len(written)))
    assert limited == written + rest.text
    closed = complete(reasoner, "<think>a</think>", replace(PARAMS, thinking_token_budget=0))
    assert "<" not in closed.text


@pytest.mark.parametrize("has_marker_tokens", [True, False])
def test_a_forced_call_follows_the_budget(reasoner, marked, has_marker_tokens):
    params = SamplingParams(seed=0, n=4, max_tokens=300, thinking_token_budget=9)
    options = {"tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": OPENED}
    options |= {"parallel_tool_calls": False, "use_tqdm": False}
    if has_marker_tokens:
        with LLM(marked, reasoning_parser="qwen3", tool_call_parser="hermes") as engine:
            (result,) = engine.chat(ASK, params, **options)
    else:
        (result,) = reasoner.chat(ASK, params, **options)
    for output in result.outputs:
        assert output.finish_reason == "stop"
        assert 0 < len(output.reasoning) <= 9 * len("<tool_call>")
        check_calls(output.tool_calls)


def test_a_call_in_a_new_message_follows_the_budget(tiny):
    analysis_first = dict.fromkeys(byte_tokenizer().encode("a", add_special_tokens=False), 100)
    params = SamplingParams(
        seed=0, max_tokens=300, thinking_token_budget=3, logit_bias=analysis_first
    )
    choice = {"type": "function", "function": {"name": "set_level"}}
    with LLM(tiny, tool_call_parser="openai", chat_template=TEMPLATE) as engine:
        (result,) = engine.chat(
            ASK, params, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, use_tqdm=False
        )
    assert result.outputs[0].reasoning == "aaa"
    check_calls(result.outputs[0].tool_calls)


def test_a_schema_follows_the_budget(reasoner):
    schema = StructuredOutputsParams(json={"type": "boolean"})
    params = replace(PARAMS, thinking_token_budget=5, structured_outputs=schema)
    (result,) = reasoner.chat(ASK, params, chat_template_kwargs=OPENED, use_tqdm=False)
    assert len(result.outputs[0].reasoning) == 5
    assert json.loads(result.outputs[0].text) in (True, False)


NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
BUDGETS = [0, 1, 2, 9, 20, None]


def run_budgets(engine):
    params = [replace(PARAMS, n=2, thinking_token_budget=budget) for budget in BUDGETS]
    return run(engine, [f"{budget} <think>" for budget in BUDGETS], params)


def assert_budgets_are_kept(results):
    for budget, result in zip(BUDGETS, results, strict=True):
        for output in result.outputs:
            assert output.text.find("</think>") == (-1 if budget is None else budget)


@pytest.mark.parametrize(
    ("settings", "counter"),
    [
        ({}, None),
        ({"speculative_config": NGRAM}, "num_accepted_tokens"),
        ({"num_kv_blocks": 10, "block_size": 16, "max_model_len": 64}, "num_preemptions"),
    ],
)
def test_overlap_drafts_and_preemption_change_nothing(
    tiny, reasoner, monkeypatch, settings, counter
):
    expected = run_budgets(reasoner)
    assert_budgets_are_kept(expected)

    install(monkeypatch, plugin([entry("overlapping", lambda: Accelerator(steps_in_flight=3))]))
    options = {"platform": "overlapping", "reasoning_parser": "qwen3"}
    with LLM(tiny, **options, **settings) as engine:
        assert list(map(bits, run_budgets(engine))) == list(map(bits, expected))
        if counter:
            assert getattr(stats(engine), counter) > 0
            return
        # Steps overlap before the budget, and after the marker.
        plans = record_plans(engine, monkeypatch)
        complete(engine, "<think>", replace(PARAMS, thinking_token_budget=12))
        overlaps = [not plan.chunks[0].token_ids for plan in plans]
        assert overlaps == [False] + [True] * 11 + [False] * 9 + [True] * 19


def test_a_draft_model_changes_nothing(tiny, reasoner):
    config = {"model": tiny, "num_speculative_tokens": 3, "max_step_tokens": 64}
    with LLM(tiny, reasoning_parser="qwen3", speculative_config=config) as engine:
        assert list(map(bits, run_budgets(engine))) == list(map(bits, run_budgets(reasoner)))
        assert stats(engine).num_accepted_tokens > 0


def test_an_mtp_head_changes_nothing(tmp_path):
    folder = write_family_with_head(tmp_path, "glm-4.5")
    with split_llm(folder, reasoning_parser="qwen3") as engine:
        expected = run_budgets(engine)
    assert_budgets_are_kept(expected)
    config = MTP | {"max_step_tokens": 64}
    with split_llm(folder, reasoning_parser="qwen3", speculative_config=config) as engine:
        assert list(map(bits, run_budgets(engine))) == list(map(bits, expected))
        assert stats(engine).num_accepted_tokens > 0


def test_pipeline_stages_change_nothing(tiny):
    with split_llm(tiny, reasoning_parser="qwen3") as engine:
        expected = run_budgets(engine)
    assert_budgets_are_kept(expected)
    with split_llm(tiny, stages=2, reasoning_parser="qwen3") as engine:
        assert list(map(bits, run_budgets(engine))) == list(map(bits, expected))


def test_budgets_and_grammars_share_one_tokenizer(tiny):
    schema = StructuredOutputsParams(json={"type": "boolean"})
    params = replace(PARAMS, thinking_token_budget=1, structured_outputs=schema)
    with LLM(tiny, reasoning_parser="qwen3", chat_template=TEMPLATE) as engine:
        engine.chat(ASK, params, chat_template_kwargs=OPENED, use_tqdm=False)
        _, of_grammars = engine._core._structured_output._backend._load_tokenizer()
        assert engine._core._thinking_budgets._tokenizer.result().backend is of_grammars


@pytest.mark.slow
def test_tensor_parallel_ranks_force_the_marker(tiny):
    with LLM(tiny, reasoning_parser="qwen3", tensor_parallel_size=2) as engine:
        output = complete(engine, "<think>", replace(PARAMS, thinking_token_budget=5))
    assert output.text.find("</think>") == 5


def test_usage_counts_the_reasoning(marked):
    frontend = frontend_for(marked, reasoning_parser="qwen3")
    parse = OpenAIApi(frontend.client, frontend.processor).generation_routes()
    eos = byte_tokenizer().eos_token
    for reply, count in [(f"<think>a€</think>Yes{eos}", 4), ("<think>ab", 2), (f"Yes{eos}", 0)]:
        builder = process(parse["/v1/chat/completions"], {"messages": ASK})
        list(dictate(frontend, builder, reply))
        usage = builder.full_response()["usage"]
        assert usage["completion_tokens_details"] == {"reasoning_tokens": count}
