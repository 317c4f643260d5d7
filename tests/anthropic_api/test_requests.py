"""What a request's fields and blocks become, and how the wrong ones are refused."""

import copy
import json
import random
import re

import pytest
from anthropic.types import ToolParam, message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params

from manyrail import RequestError
from manyrail.server.agents.tool_media import OMITTED_FILE, OMITTED_IMAGE
from manyrail.server.anthropic.request import MessagesRequest
from manyrail.server.context import RequestContext
from manyrail.server.errors import ApiError
from tests.anthropic_api.support import ASK, BODY, SCHEMA, TOOLS
from tests.server.fuzz import EDGES
from tests.support.serving import process

FORMAT = {"type": "json_schema", "schema": SCHEMA}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Body"}, "title": "T"}


def read(body, max_images=16):
    return MessagesRequest(body, max_images)


def text(value):
    return {"type": "text", "text": value}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


def result(*blocks):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"system": "Be brief."}, "[system] Be brief.\n[user] Hi\n[assistant] "),
        (
            {"system": [text("x-anthropic-billing-header: cch=1;"), text("A"), text("B")]},
            "[system] A\nB\n[user] Hi\n[assistant] ",
        ),
        ({"system": "x-anthropic-billing-header: cch=1;"}, "[user] Hi\n[assistant] "),
        ({"messages": [*ASK, *ASK]}, "[user] Hi\nHi\n[assistant] "),
        ({"messages": [*ASK, assistant(text("So"))]}, "[user] Hi\n[assistant] So"),
        ({"messages": [*ASK, assistant(text(""))]}, "[user] Hi\n[assistant] "),
        (
            {"messages": [assistant({"type": "redacted_thinking", "data": "x"}, text("A")), *ASK]},
            "[assistant] A\n[user] Hi\n[assistant] ",
        ),
        ({"messages": [user(DOCUMENT, text("Hi"))]}, "[user] Title: T\nBody\nHi\n[assistant] "),
        (
            {"messages": [user(text("Next"), result(text("A"), text("B")))]},
            "[tool a] A\nB\n[user] Next\n[assistant] ",
        ),
        (
            {"messages": [system("Old", clear_at="next_user_message"), *ASK, system("New")]},
            "[user] Hi\n[system] New\n[assistant] ",
        ),
        ({"thinking": {"type": "disabled"}}, "[user] Hi\n[assistant] <think></think>"),
        ({"output_config": {"effort": "low"}}, "[user] Hi\n[effort] low\n[assistant] "),
        (
            {"messages": [*ASK, system([], output_config={"effort": "max"})]},
            "[user] Hi\n[effort] max\n[assistant] ",
        ),
        (
            {"thinking": {"type": "disabled"}, "chat_template_kwargs": {"enable_thinking": True}},
            "[user] Hi\n[assistant] ",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "[user] Hi\n[assistant] "),
    ],
)
def test_the_prompt_and_its_count(api, fields, expected):
    assert api.prompt(**fields) == expected
    assert process(api.api.parse_count_tokens, BODY | fields) == {"input_tokens": len(expected)}


def test_a_results_images_follow_the_results_and_keep_their_paths():
    linked = {"type": "image", "source": {"type": "url", "url": "data:image/png;base64,BBBB"}}
    messages = [user(result(text("A"), IMAGE), result(), linked)]
    request = read(BODY | {"system": "S", "messages": messages})
    roles = [message["role"] for message in request.chat.messages]
    assert roles == ["system", "tool", "tool", "user"]
    assert request.conversation.images() == [
        ("messages[0].content[0].content[1]", "data:;base64,AAAA"),
        ("messages[0].content[2]", "data:image/png;base64,BBBB"),
    ]


def test_a_result_that_the_model_cannot_take_becomes_a_note(api):
    pdf = DOCUMENT | {"source": {"type": "base64", "data": "AAAA"}}
    prompt = api.prompt(messages=[user(result(text("A"), IMAGE, pdf))])
    assert prompt == f"[tool a] A\n{OMITTED_IMAGE}\n{OMITTED_FILE}\n[assistant] "


@pytest.mark.parametrize(("num_results", "kept"), [(4, range(4)), (5, [2, 3, 4]), (6, range(2, 6))])
def test_the_oldest_images_of_tools_make_room_in_steps(num_results, kept):
    messages = [*[user(result(IMAGE))] * num_results, user(IMAGE)]
    images = read(BODY | {"messages": messages}, max_images=5).conversation.images()
    assert [image.where for image in images] == [
        *(f"messages[{index}].content[0].content[0]" for index in kept),
        f"messages[{num_results}].content[0]",
    ]


@pytest.mark.parametrize(
    ("fields", "has_grammar"),
    [
        ({"tools": TOOLS}, False),
        ({"tools": TOOLS, "tool_choice": {"type": "none"}}, False),
        ({"tools": TOOLS, "tool_choice": {"type": "any"}}, True),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}}, True),
        ({"tools": [TOOLS[0] | {"strict": True}]}, True),
        ({"output_config": {"format": FORMAT}}, True),
        ({"output_format": FORMAT}, True),
    ],
)
def test_what_is_enforced(api, fields, has_grammar):
    assert bool(api.state(**fields).requests[0].sampling.grammar) == has_grammar


def test_sampling_fields_pass_through(api):
    fields = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 7, "min_p": 0.1}
    params = api.state(**fields, thinking={"type": "enabled", "budget_tokens": 40}).params
    assert {name: getattr(params, name) for name in fields} == fields
    assert params.thinking_token_budget == 40
    assert api.state(cache_salt="s").requests[0].cache_salt == "s"


HONOURED = {
    "max_tokens": 3,
    "messages": [*ASK, *ASK],
    "model": "other",
    "output_config": {"effort": "low"},
    "stop_sequences": ["a"],
    "stream": True,
    "system": "S",
    "thinking": {"type": "adaptive"},
    "tool_choice": {"type": "none"},
    "tools": TOOLS,
}
REFUSED = {
    "compaction": {},
    "container": "c",
    "mcp_servers": [{}],
    "resumption": {"type": "enabled"},
    "thread": {"type": "create"},
}
# They are about billing, routing, time limits or Anthropic's own cache, or are sent as headers.
NO_EFFECT = {
    *("betas", "billing_policy", "cache_control", "context_management", "diagnostics"),
    *("fallback_credit_token", "fallbacks", "inference_geo", "metadata", "server_timeout_minutes"),
    *("service_tier", "speed", "user_profile_id", "workspace_id"),
}


def test_no_field_of_the_client_is_ignored_by_accident():
    params = (
        message_create_params.MessageCreateParamsStreaming,
        message_count_tokens_params.MessageCountTokensParams,
        beta_params.MessageCreateParamsStreaming,
    )
    assert {name for p in params for name in p.__annotations__} == {*HONOURED, *REFUSED, *NO_EFFECT}
    plain = read(BODY).chat
    for name, value in HONOURED.items():
        assert read(BODY | {name: value}).chat != plain, name
    for name, value in REFUSED.items():
        with pytest.raises(RequestError, match=f"^{name} is not supported"):
            read(BODY | {name: value})
    assert read(BODY | {name: {"a": 1} for name in NO_EFFECT}).chat == plain


def test_no_field_of_a_tool_is_ignored_by_accident():
    honoured = {
        "allowed_callers": ["code_execution_20250825"],
        "description": "Other.",
        "input_examples": [{"city": "Rome"}],
        "input_schema": {},
        "name": "other",
        "strict": True,
        "type": "bash_20250124",
    }
    no_effect = {"cache_control", "defer_loading", "eager_input_streaming"}
    assert set(ToolParam.__annotations__) == {*honoured, *no_effect}
    plain = read(BODY | {"tools": TOOLS}).chat
    for name, value in honoured.items():
        assert read(BODY | {"tools": [TOOLS[0] | {name: value}]}).chat != plain, name


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": []}, "messages must be a list"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role must be one of"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text must be text"),
        ({"messages": [user({"type": "container_upload"})]}, "not 'container_upload'"),
        ({"messages": [assistant(USE | {"input": "{}"})]}, "content[0].input must be an object"),
        ({"messages": [user(DOCUMENT | {"source": {"type": "url"}})]}, "source: PDF and file"),
        ({"messages": [user(DOCUMENT | {"citations": {"enabled": True}})]}, "citations is not"),
        ({"messages": [user(IMAGE | {"source": {"type": "file"}})]}, "source.type must be one of"),
        ({"system": "S", "messages": [assistant(USE | {"name": ""})]}, "messages[0] has a tool"),
        ({"system": [IMAGE]}, "system[0].type must be"),
        ({"tools": [{"type": "web_search_20250305"}, *TOOLS, *TOOLS]}, "tools[2] repeats"),
        ({"tools": [{"name": "f", "input_schema": {"type": "array"}}]}, "as input_schema"),
        ({"tool_choice": {"type": "any"}}, 'tool_choice "any" needs tools'),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name must be text"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens must be"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type must be one of"),
        ({"output_config": {"format": FORMAT | {"schema": {"type": 1}}}}, "output_config.format"),
        ({"stop_sequences": [1]}, "stop_sequences"),
        ({"n": 2}, "n is not supported"),
        ({"logprobs": True}, "logprobs is not supported"),
    ],
)
def test_an_error_names_the_requests_own_field(api, fields, expected):
    with pytest.raises(RequestError, match=re.escape(expected)):
        api.builder(**fields)


def places(value):
    """Yields each container in JSON data with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_no_malformed_body_is_the_servers_fault(api):
    found = {"type": "search_result", "source": "s", "title": "t", "content": [text("F")]}
    thinking = {"type": "thinking", "thinking": "", "signature": "manyrail:SG0="}
    valid = BODY | {
        "system": [text("S")],
        "messages": [
            user(DOCUMENT, text("Hi")),
            assistant(thinking, text("A"), USE),
            user(result(text("R"), found) | {"is_error": False}),
            system("Go", clear_at="never", output_config={"effort": "low"}),
        ],
        "tools": [TOOLS[0] | {"input_examples": [{}], "allowed_callers": ["direct"]}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 9, "display": "omitted"},
        "stop_sequences": ["x"],
        "chat_template_kwargs": {},
    }
    wrong = [*EDGES, None, True, [], {}, [[]], [{}], {"type": []}, "manyrail:é", "image", "user"]
    rng = random.Random(0)
    outcomes = []
    for _ in range(400):
        body = json.loads(json.dumps(valid))
        for container, key in rng.sample(list(places(body)), rng.randint(1, 2)):
            container[key] = copy.deepcopy(rng.choice(wrong))
        try:
            api.api.parse_messages(body, RequestContext()).process(())
            outcomes.append(200)
        except (RequestError, ApiError) as error:
            outcomes.append(getattr(error, "status", 400))
    assert set(outcomes) <= {200, 400, 404}
    assert min(outcomes.count(200), outcomes.count(400)) > 30
