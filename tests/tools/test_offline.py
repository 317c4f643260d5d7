"""A random model can keep to a format only if the grammar holds it there."""

import functools
import json
import re
from pathlib import Path

import jsonschema
import pytest

from manyrail import LLM, RequestError, SamplingParams, SettingsError, StructuredOutputsParams
from manyrail.discovery import discover
from manyrail.sdk import ToolParser
from tests.support.checkpoints import SMOLLM
from tests.tools.support import (
    ASK,
    MARKERS,
    STRICT_TOOLS,
    TOOLS,
    check_calls,
    custom,
    function,
    named,
)

PAGE = Path(__file__).parents[2] / "docs" / "tools.md"
ROUND_TRIP, PLUGIN = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
PARSERS = ["hermes", "llama3_json", "mistral"]


@pytest.fixture(scope="module")
def engines(marked, tiny):
    """By parser; with markers that are single tokens, or that are spelt out letter by letter."""

    @functools.cache
    def engine(parser, is_marked=True):
        settings = {"tool_call_parser": parser, "enable_auto_tool_choice": parser is not None}
        opened.append(LLM(marked if is_marked else tiny, reasoning_parser="qwen3", **settings))
        return opened[-1]

    opened = []
    yield engine
    for llm in opened:
        llm.close()


def ask(llm, sampling=None, messages=ASK, lead="<think></think>", **options):
    params = SamplingParams(**{"n": 6, "seed": 0, "max_tokens": 400} | (sampling or {}))
    options = {"tools": TOOLS, "chat_template_kwargs": {"lead": lead}} | options
    return llm.chat(messages, params, use_tqdm=False, **options)[0]


def favour(*markers, by=100):
    return {"logit_bias": {MARKERS[marker]: by for marker in markers}}


@pytest.mark.parametrize(
    ("parser", "is_marked"), [*((parser, True) for parser in [*PARSERS, None]), ("mistral", False)]
)
def test_required_calls_follow_their_schemas(engines, parser, is_marked):
    samples = ask(engines(parser, is_marked), {"n": 24}, tool_choice="required").outputs
    finished = [sample for sample in samples if sample.finish_reason == "stop"]
    for sample in finished:
        check_calls(sample.tool_calls)
        assert sample.text == ""
    assert {len(sample.tool_calls) > 1 for sample in finished} == {True, False}
    assert len({call.function.name for s in finished for call in s.tool_calls}) > 1
    assert bool(set(MARKERS.values()) & set(samples[0].token_ids)) == (
        is_marked and parser in ("hermes", "mistral")
    )


@pytest.mark.parametrize(
    "options",
    [{"tool_choice": named("set")}, {"tool_choice": "required", "parallel_tool_calls": False}],
)
def test_exactly_one_call(engines, options):
    for sample in ask(engines("mistral"), **options).outputs:
        check_calls(sample.tool_calls)
        assert (len(sample.tool_calls), sample.finish_reason) == (1, "stop")
        assert options["tool_choice"] in ("required", named(sample.tool_calls[0].function.name))


def test_auto_holds_calls_to_the_allowed_tools_and_their_grammars(engines):
    llm = engines("hermes")
    regex = r'["\\\n]{2}é.'
    tools = [*TOOLS, custom("say", regex, "regex")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[-1:]}}
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    for sample in ask(llm, favour("<tool_call>"), **options).outputs:
        (call,) = sample.tool_calls
        assert re.fullmatch(regex, call.custom.input)
    talk = [*ASK, {"role": "assistant", "tool_calls": [call]}]
    arguments = json.dumps({"input": call.custom.input}, ensure_ascii=False)
    assert f"say({arguments})" in ask(llm, {"max_tokens": 1}, talk, **options).prompt


def test_calls_go_back_into_a_template_that_checks_their_ids(engines):
    llm = engines("mistral")
    calls = ask(llm, tool_choice=named("reset")).outputs[0].tool_calls
    talk = [*ASK, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "ok"}]
    assert "reset({})\n[tool] ok\n" in ask(llm, {"max_tokens": 1}, talk, tool_choice="auto").prompt


@pytest.mark.parametrize("choice", [None, "none"])
def test_tools_alone_only_go_into_the_prompt(engines, choice):
    sampling = favour("<tool_call>") | {"max_tokens": 2, "skip_special_tokens": False}
    result = ask(engines(None), sampling, tool_choice=choice)
    assert result.prompt.startswith("[tools] set,set_level,reset\n")
    assert (result.outputs[0].text, result.outputs[0].tool_calls) == ("<tool_call>" * 2, [])


@pytest.mark.parametrize(
    ("parser", "marker"),
    [("hermes", "<tool_call>"), ("llama3_json", "<|python_tag|>"), ("mistral", "[TOOL_CALLS]")],
)
def test_strict_tools_hold_only_once_a_call_begins(engines, parser, marker):
    options = {"tools": STRICT_TOOLS, "tool_choice": "auto", "parallel_tool_calls": False}
    for sample in ask(engines(parser), favour(marker), **options).outputs:
        check_calls(sample.tool_calls)
    sampling = favour(marker, by=-100) | {"max_tokens": 8}
    assert any(
        s.text and not s.tool_calls for s in ask(engines(parser), sampling, **options).outputs
    )


@pytest.mark.parametrize("parser", PARSERS)
def test_auto_with_a_structure_gives_calls_or_that_answer(engines, parser):
    schema = {"type": "object", "properties": {"nap": {"type": "boolean"}}, "required": ["nap"]}
    schema["additionalProperties"] = False
    sampling = {"structured_outputs": StructuredOutputsParams(json=schema), "n": 24}
    options = {"tool_choice": "auto", "parallel_tool_calls": False}
    samples = ask(engines(parser), sampling | {"temperature": 100}, **options).outputs
    assert {bool(sample.tool_calls) for sample in samples} == {True, False}
    for sample in samples:
        if sample.tool_calls:
            check_calls(sample.tool_calls)
        else:
            jsonschema.validate(json.loads(sample.text), schema)


@pytest.mark.parametrize(
    "structure",
    [
        {"choice": ["\nyes", "no"]},
        {"regex": r"\nyes|no"},
        {"grammar": 'start: "\\nyes" | "no"'},
        {"grammar": 'root ::= "\\nyes" | "no"'},
    ],
    ids=str,
)
@pytest.mark.parametrize("lead", ["", "<think>\n", "<think></think>"])
def test_a_grammar_holds_the_answer_and_not_the_reasoning(engines, structure, lead):
    bias = {MARKERS["<think>"]: 100, MARKERS["</think>"]: 4}
    sampling = {"structured_outputs": StructuredOutputsParams(**structure), "logit_bias": bias}
    samples = ask(engines("hermes"), sampling, lead=lead, tools=None).outputs
    assert {sample.text for sample in samples} <= {"\nyes", "no"}
    assert any(sample.reasoning for sample in samples) == (lead != "<think></think>")


def test_enforced_calls_come_after_reasoning(engines):
    sampling = favour("</think>", by=4)
    samples = ask(engines("hermes"), sampling, lead="<think>", tool_choice=named("set")).outputs
    assert any(sample.reasoning for sample in samples)
    for sample in samples:
        check_calls(sample.tool_calls)


def test_a_template_without_tools_is_told_of_them_in_its_messages(llm):
    call = {"id": "a", "function": {"name": "set_level", "arguments": '{"level": 3}'}}
    talk = [
        {"role": "system", "content": "Help."},
        *ASK,
        {"role": "assistant", "content": "Sure.", "tool_calls": [call, call | {"id": "b"}]},
        {"role": "tool", "tool_call_id": "b", "content": "dim"},
        {"role": "tool", "tool_call_id": "unknown", "content": "lit"},
    ]
    written = '{"name": "set_level", "arguments": {"level": 3}}'
    assert ask(llm, {"max_tokens": 1}, talk, tools=TOOLS[2:], tool_choice="required").prompt == (
        "<s>[system] Help.\n\nThese tools exist:\n"
        '{"tool": "reset", "description": "", "parameters": {}}\n'
        "Answer with a call in JSON. Take its arguments from the conversation.\n"
        f"[user] Lights!\n[assistant] Sure.\n{written}\n{written}\n"
        "[user] set_level returned: dim\n\nThe tool returned: lit\n[assistant] "
    )
    prompt = ask(llm, {"max_tokens": 1}, talk, tool_choice="none").prompt
    assert prompt.endswith(
        "lit\n\nNow answer my question in words, using this result.\n[assistant] "
    )
    with pytest.raises(RequestError, match="no place for tools"):
        ask(llm, tool_choice="auto")


def with_schema(schema):
    return [function("f", schema)]


@pytest.mark.parametrize(
    ("options", "param", "reason"),
    [
        ({"tool_choice": "auto"}, "tool_choice", "needs a tool_call_parser"),
        ({"tool_choice": "any"}, "tool_choice", "must be"),
        ({"tool_choice": named("other")}, "tool_choice", "'other', which is not among"),
        ({"tools": []}, "tool_choice", "needs tools"),
        ({"tools": TOOLS * 2}, "tools", r"tools\[3\] repeats"),
        ({"tools": [{"type": "web_search"}]}, "tools", "must be"),
        ({"tools": [named('a"b')]}, "tools", "needs a name"),
        ({"tools": with_schema({"type": "array"})}, "tools", "schema of an object"),
        (
            {"tools": TOOLS + with_schema({"properties": {"a": {"type": "x"}}})},
            "tools",
            r"^tools\.f does not compile: \D*$",
        ),
        ({"tools": with_schema({"default": object()})}, "tools", "JSON"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls", "true or false"),
        ({"sampling": {"detokenize": False}}, "detokenize", "tool calls need"),
    ],
)
def test_refused(engines, options, param, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        ask(engines(None), **{"tool_choice": "required"} | options)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tool_call_parser": "hermse"}, "did you mean 'hermes'"),
        ({"reasoning_parser": "qwen"}, "did you mean 'qwen3'"),
        ({"tool_call_parser": "openai", "reasoning_parser": "qwen3"}, "to be openai_gptoss"),
        ({"reasoning_parser": "qwen3", "skip_tokenizer_init": True}, "needs a tokenizer"),
    ],
)
def test_settings_are_checked_before_the_model_is_looked_for(tmp_path, settings, reason):
    with pytest.raises(SettingsError, match=reason):
        LLM(tmp_path / "absent", **settings)


def test_auto_tool_choice_is_refused_at_start_up_if_no_parser_is_found(marked):
    with pytest.raises(SettingsError, match="needs a tool_call_parser"):
        LLM(marked, enable_auto_tool_choice=True)


@pytest.fixture
def plugins(monkeypatch):
    found = discover()
    monkeypatch.setattr("manyrail.frontend.llm.discover", lambda: found)
    return found


def test_the_manuals_parser(marked, plugins):
    plugin = type(re)("plugin")
    exec(PLUGIN, vars(plugin))
    plugins.register(plugin)
    with LLM(marked, tool_call_parser="tags") as llm:
        for sample in ask(llm, tool_choice=named("set")).outputs:
            check_calls(sample.tool_calls)
            assert llm.get_tokenizer().decode(sample.token_ids).startswith("<function=set>{")


def test_a_parser_that_raises_fails_its_own_sample(marked, plugins):
    class Fussy(ToolParser):
        def feed(self, text):
            return [("content", str(1 // int(text)))]

        def finish(self):
            return []

    plugins.tool_parsers["fussy"] = Fussy
    with LLM(marked, tool_call_parser="fussy", enable_auto_tool_choice=True) as llm:
        digits = llm.get_tokenizer().convert_tokens_to_ids(["0", "1"])
        sampling = {"allowed_token_ids": digits, "max_tokens": 2, "n": 20, "temperature": 100}
        samples = ask(llm, sampling, tool_choice="auto").outputs
    assert {(s.finish_reason, s.text) for s in samples} == {
        ("length", "11"),
        ("error", "1"),
        ("error", ""),
    }
    assert all("ZeroDivision" in s.stop_reason for s in samples if s.finish_reason == "error")


def test_no_progress_bar_goes_to_a_stderr_that_is_no_terminal(llm, capsys, monkeypatch):
    llm.chat(ASK, SamplingParams(max_tokens=1))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    llm.chat(ASK, SamplingParams(max_tokens=1))
    assert "Generating" in capsys.readouterr().err


@pytest.mark.real_model
def test_a_forced_call_takes_its_arguments_from_the_conversation():
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    function = {"name": "Person", "parameters": {"properties": fields, "required": list(fields)}}
    options = {"tools": [{"type": "function", "function": function}], "use_tqdm": False}
    texts = ["Extract: John is 25 years old.", "Maria turned 41 last week."]
    conversations = [[{"role": "user", "content": text}] for text in texts]
    params = SamplingParams(temperature=0, max_tokens=40)
    with LLM(SMOLLM, max_model_len=256) as llm:
        results = llm.chat(conversations, params, tool_choice=named("Person"), **options)
    people = [json.loads(r.outputs[0].tool_calls[0].function.arguments) for r in results]
    assert people == [{"name": "John", "age": 25}, {"name": "Maria", "age": 41}]


@pytest.mark.real_model
def test_the_manuals_round_trip(capsys):
    scope = {}
    exec(ROUND_TRIP, scope)
    assert scope["messages"][-1]["content"] == "19 degrees in Lima"
    assert "19" in capsys.readouterr().out
