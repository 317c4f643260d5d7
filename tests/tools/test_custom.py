"""Custom tools and `allowed_tools`, from a request to its response and back into the history."""

import json
import random

import pytest
from openai.types.chat import ChatCompletion

from manyrail import RequestError
from manyrail.server.openai.api import OpenAIApi
from manyrail.text.grammar.compiler import GrammarCompiler
from manyrail.text.tools.custom import InputDecoder
from tests.support.serving import dictate, frontend_for, process
from tests.tools.support import ASK, EDITS, STRICT_TOOLS, TOOLS, custom, function, named

INPUT = 'a "b"\\\n\té🙂'
TEMPLATE = """{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>{% endfor %}[assistant]"""


def hermes(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.fixture(scope="module")
def frontend(marked):
    return frontend_for(marked, 8192, chat_template=TEMPLATE, max_grammar_length=20_000)


def start(frontend, **fields):
    body = {"messages": ASK, "tools": [*TOOLS, custom("say")]} | fields
    return process(OpenAIApi(frontend.client, frontend.processor).parse_chat, body)


def complete(frontend, text, **fields):
    builder = start(frontend, **fields)
    list(dictate(frontend, builder, f"{text}</s>"))
    return builder


def prompt_of(frontend, builder):
    token_ids = builder.request_states[0].output.prompt_token_ids
    return frontend.client.model_metadata.tokenizer.backend.decode(token_ids, False)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (json.dumps({"input": INPUT}), INPUT),
        (json.dumps({"input": INPUT, "more": "x"}, ensure_ascii=False, indent=1), INPUT),
        (json.dumps({"path": "x", "input": INPUT}), INPUT),
        (json.dumps({"patch": INPUT}), INPUT),
        ('{"input": "\\d\n\\ud83d!\\u12"}', "\\d\n\ufffd!\\u12"),
        ('{"input": "ab\\u00', "ab"),
        ('{"inp', ""),
        ("{}", ""),
        ('{"input": [1]}', '{"input": [1]}'),
        ("*** raw {}", "*** raw {}"),
    ],
)
def test_the_input_is_decoded_however_it_is_cut(arguments, expected):
    for chunks in ([arguments], arguments):
        decoder = InputDecoder()
        assert "".join(map(decoder.feed, chunks)) + decoder.finish() == expected


def test_a_response_has_custom_calls_beside_functions(frontend):
    text = hermes("say", input=INPUT) + hermes("reset")
    response = complete(frontend, text).full_response()
    (choice,) = ChatCompletion.model_validate(response).choices
    said, reset = choice.message.tool_calls
    assert said.model_dump(exclude={"id"}) == {
        "type": "custom",
        "custom": {"name": "say", "input": INPUT},
    }
    assert (reset.function.name, reset.function.arguments) == ("reset", "{}")
    assert choice.finish_reason == "tool_calls"


def test_the_input_streams(frontend):
    builder = start(frontend)
    deltas = []
    for _ in dictate(frontend, builder, hermes("say", input=INPUT * 5) + "</s>", random.Random(0)):
        for chunk in builder.chunks():
            deltas += chunk["choices"][0]["delta"].get("tool_calls", [])
    assert (deltas[0]["type"], deltas[0]["custom"]["name"]) == ("custom", "say")
    assert len(deltas) > 5
    assert "".join(delta["custom"]["input"] for delta in deltas) == INPUT * 5


def test_a_call_goes_back_as_the_model_wrote_it(frontend):
    text = hermes("say", input=INPUT)
    first = complete(frontend, text)
    over_http = first.full_response()["choices"][0]["message"]
    offline = first.request_states[0].output.outputs[0].tool_calls
    prompt = prompt_of(frontend, start(frontend, messages=[*ASK, over_http]))
    assert prompt.startswith(f"{prompt_of(frontend, first)}{text}</s>")

    normalize = frontend.client.model_metadata.get_chat_template().normalize
    assert normalize([{"role": "assistant", "tool_calls": offline}]) == normalize([over_http])


def test_the_template_gets_a_function_that_quotes_the_grammar(frontend):
    tool = custom("edit", EDITS)
    tool["custom"]["description"] = "Edits files."
    prompt = prompt_of(frontend, start(frontend, tools=[tool]))
    ([shown], _) = json.JSONDecoder().raw_decode(prompt, prompt.index("["))
    assert shown["function"]["parameters"]["required"] == ["input"]
    assert shown["function"]["description"].startswith("Edits files.\n")
    assert shown["function"]["description"].endswith(EDITS)


@pytest.mark.parametrize(
    ("choice", "finish_reason"),
    [(custom("say"), "stop"), (allowed("required", custom("say")), "tool_calls")],
)
def test_a_choice_leaves_every_tool_in_the_prompt(frontend, choice, finish_reason):
    builder = complete(frontend, hermes("say", input="x"), tool_choice=choice)
    assert prompt_of(frontend, builder) == prompt_of(frontend, start(frontend))
    assert builder.full_response()["choices"][0]["finish_reason"] == finish_reason


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [custom("edit", EDITS)]},
        {"tools": STRICT_TOOLS},
        {"tools": [], "response_format": {"type": "json_object"}},
    ],
)
def test_under_auto_only_a_strict_tools_schema_has_to_compile(frontend, fields):
    broken = function("f", {"properties": {"a": {"type": "x"}}})
    fields = fields | {"tools": [*fields["tools"], broken]}
    builder = complete(frontend, hermes("f", b=1), **fields)
    assert builder.full_response()["choices"][0]["finish_reason"] == "tool_calls"
    broken["function"]["strict"] = True
    with pytest.raises(RequestError, match=r"^tools\.f does not compile"):
        start(frontend, **fields)


@pytest.mark.parametrize("other_type", ["string", "unknown"])
@pytest.mark.parametrize(
    ("fields", "is_enforced"),
    [
        ({"tools": STRICT_TOOLS[:1]}, True),
        ({"tools": [], "response_format": {"type": "json_object"}}, True),
        ({"tools": [custom("edit", EDITS)]}, False),
    ],
)
def test_under_auto_one_schema_enforces_all_that_compile(frontend, fields, is_enforced, other_type):
    count = function("count", {"properties": {"n": {"type": "integer"}}})
    other = function("other", {"properties": {"a": {"type": other_type}}})
    tools = [*fields["tools"], other, count]
    (state,) = start(frontend, **fields | {"tools": tools}).request_states
    metadata = frontend.client.model_metadata
    matcher = GrammarCompiler(metadata.vocabulary()).compile(
        state.params.structured_outputs.grammar
    )

    def accepts(text):
        token_ids = metadata.tokenizer.encode(text, False)
        return matcher.deep_copy().try_consume_tokens(token_ids) == len(token_ids)

    assert accepts(hermes("count", n=1)) and accepts(hermes("other", a="x"))
    assert accepts(hermes("count", n="x")) != is_enforced


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tools": [custom("t", "a", "gbnf")]}, r"tools\[0\] needs as its format.*'t'"),
        ({"tools": [custom("t", "a{2,1}", "regex")]}, r"^tools\.t does not compile: invalid"),
        ({"tools": [custom("t", "[a&&b]", "regex")]}, r"^tools\.t does not compile"),
        ({"tools": [custom("t", "." * 2000, "regex")]}, r"^tools\.t .*max_grammar_length"),
        ({"tools": [*TOOLS, custom("set")]}, "repeats the name"),
        ({"tool_choice": named("say")}, "not a function tool"),
        ({"tool_choice": allowed("auto", custom("other"))}, "not among the tools"),
        ({"tool_choice": allowed("any")}, "needs allowed_tools"),
        ({"tool_choice": allowed("required")}, "needs tools"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [custom("say")]}]},
            "without a name and an input",
        ),
    ],
)
def test_refused(frontend, fields, reason):
    with pytest.raises(RequestError, match=reason):
        start(frontend, **fields)
