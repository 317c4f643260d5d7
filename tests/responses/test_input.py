"""The prompt that a request becomes, and the errors that it gets."""

import json

import pytest
from openai.types.responses import input_token_count_params, response_create_params

from manyrail.server.agents.tool_media import OMITTED_FILE, OMITTED_IMAGE
from manyrail.server.context import RequestContext
from manyrail.server.generation import GenerationProcessor
from manyrail.server.responses.conversation import PlacedItem, drop_earlier_reasoning, to_turns
from manyrail.server.responses.items import (
    FunctionCall,
    FunctionCallOutput,
    InputImage,
    Message,
    Reasoning,
    ReasoningText,
)
from manyrail.server.responses.protocol import ResponsesRequest
from manyrail.server.responses.tools import ToolSet
from manyrail.server.responses.truncation import truncate
from tests.responses.support import HOME, LIGHT, PATCH, SEARCH, TEMPLATE, Dictation, call, user
from tests.support.serving import process

ENCRYPTED = {"include": ["reasoning.encrypted_content"]}


def results_for(response):
    kinds = {"function_call": "function_call_output", "custom_tool_call": "custom_tool_call_output"}
    calls = [item for item in response.output if item.type in kinds]
    return [{"type": kinds[c.type], "call_id": c.call_id, "output": "done"} for c in calls]


def offered(model):
    lines = [line for line in model.prompt.splitlines() if line.startswith("[tool] {")]
    return [json.loads(line.removeprefix("[tool] ")) for line in lines]


def offered_names(model):
    return [tool["name"] for tool in offered(model)]


def without_reasoning_text(item):
    return item | {"content": None} if item["type"] == "reasoning" else item


@pytest.mark.parametrize(
    "send_back",
    [
        lambda r: {"input": [user("Hi"), *(item.model_dump() for item in r.output)]},
        lambda r: {"input": [user("Hi"), *map(without_reasoning_text, r.to_dict()["output"])]},
        lambda r: {"input": [user("Hi"), *({"id": item.id} for item in r.output)]},
        lambda r: {"input": [], "previous_response_id": r.id},
    ],
    ids=["items", "encrypted", "references", "previous"],
)
def test_a_reply_that_is_sent_back_renders_as_the_model_wrote_it(model, send_back):
    calls = call("light", room="hall") + call("home__patch", input='a\n"b"')
    reply = f"<think>Hm, é</think>Two calls.{calls}</s>"
    fields = {"instructions": "Be brief.", "tools": [LIGHT, HOME]} | ENCRYPTED
    response = model.create(reply, **fields)
    written = model.prompt + reply

    history = send_back(response)
    history["input"] += results_for(response)
    model.create(**fields, **history)
    assert model.prompt == f"{written}\n[tool] done</s>\n[tool] done</s>\n[assistant] "


def test_instructions_do_not_carry_over(model):
    first = model.create(instructions="Rhyme.")
    assert model.prompt == "[system] Rhyme.</s>\n[user] Hi</s>\n[assistant] "
    model.create(input="More", previous_response_id=first.id)
    assert model.prompt == "[user] Hi</s>\n[assistant] OK</s>\n[user] More</s>\n[assistant] "


def test_what_another_server_left_in_a_history(model):
    foreign = [
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "assistant", "content": "One."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    model.create(input=[user("a"), *foreign, user("b")])
    assert model.prompt == "[user] a</s>\n[assistant] One.\n\nNo.</s>\n[user] b</s>\n[assistant] "


def test_reasoning_options(model):
    def thought(text):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}

    items = [user("a"), thought("old"), user("b"), thought("new")]
    model.create(input=items, reasoning={"effort": "high", "summary": "auto"})
    assert "old" in model.prompt
    assert model.prompt.endswith("[assistant] high")
    model.create(input=items, reasoning={"context": "current_turn"})
    assert "old" not in model.prompt
    assert "new" in model.prompt


def test_chats_own_fields_reach_the_engine(tiny):
    model = Dictation(tiny, scheduling_policy="priority")
    sampling = {"top_k": 3, "min_p": 0.25, "seed": 7, "temperature": 0.5}
    others = {"priority": 2, "cache_salt": "s", "chat_template_kwargs": {"lead": "Well"}}
    response = model.create(max_output_tokens=9, **sampling, **others)
    assert {name: getattr(model.state.params, name) for name in sampling} == sampling
    (request,) = model.state.requests
    assert (request.priority, request.cache_salt, request.max_tokens) == (2, "s", 9)
    assert model.prompt.endswith("Well")
    assert (response.temperature, response.max_output_tokens) == (0.5, 9)


def test_each_tool_has_a_name_of_its_own(model):
    tools = [HOME, LIGHT | {"name": "home__light"}, HOME | {"name": "home__", "tools": [LIGHT]}]
    model.create(tools=tools)
    names = offered_names(model)
    assert len(set(names)) == 4
    assert [tool.get("description") for tool in offered(model)][::3] == ["At home.", "At home."]

    reply = "".join(call(name, input="x") for name in names) + "</s>"
    written = model.prompt + reply
    response = model.create(reply, tools=tools)
    assert [(item.namespace, item.name) for item in response.output] == [
        *[("home", "light"), ("home", "patch")],
        *[(None, "home__light"), ("home__", "light")],
    ]
    model.create(tools=tools, previous_response_id=response.id)
    assert model.prompt.startswith(written)


def test_hosted_tools_are_not_offered(model):
    hosted = [{"type": "web_search"}, {"type": "image_generation"}, {"type": "tool_search"}]
    indirect = PATCH | {"allowed_callers": ["programmatic"]}
    model.create(tools=[*hosted, indirect, LIGHT | {"defer_loading": True}])
    assert offered_names(model) == ["light"]


def test_items_load_tools(model):
    deferred = LIGHT | {"defer_loading": True}
    tools = [SEARCH, deferred]
    search = model.create(call("tool_search", room="a") + "</s>", tools=tools)
    assert offered_names(model) == ["tool_search"]

    loading = [
        {"type": "tool_search_output", "call_id": search.output[0].call_id, "tools": [deferred]},
        {"type": "additional_tools", "role": "developer", "tools": [PATCH]},
    ]
    model.create(tools=tools, input=loading, previous_response_id=search.id)
    assert offered_names(model) == ["tool_search", "light", "patch"]
    assert call("tool_search", room="a") + "</s>\n[tool] Now available: light" in model.prompt


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("required", {"light", "home__light", "home__patch", "tool_search"}),
        ({"type": "function", "name": "light"}, {"light"}),
        ({"type": "custom", "name": "patch"}, {"home__patch"}),
        ({"type": "function", "name": "light", "namespace": "home"}, {"home__light"}),
        ({"type": "tool_search"}, {"tool_search"}),
        (allowed("auto", LIGHT, {"type": "web_search"}), {"light"}),
        (allowed("auto", {"type": "tool_search"}), {"tool_search"}),
        (allowed("required", HOME), {"home__light", "home__patch"}),
    ],
)
def test_tool_choice_limits_the_grammar_and_not_the_prompt(model, choice, expected):
    body = {"input": "Hi", "tools": [LIGHT, HOME, SEARCH], "tool_choice": choice}
    (model.state,) = process(model.api.parse_response, body).request_states
    names = offered_names(model)
    assert len(names) == 4
    grammar = str(model.state.params.structured_outputs).replace("\\", "")
    assert {name for name in names if f'"{name}"' in grammar} == expected


def test_a_custom_tools_grammar_reaches_the_engine(model):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "zq+"}
    model.create(tools=[PATCH])
    assert model.state.requests[0].sampling.grammar is None
    model.create(tools=[PATCH | {"format": grammar}])
    assert model.state.requests[0].sampling.grammar is not None


def test_images_of_tools_follow_all_the_results(model, monkeypatch):
    monkeypatch.setattr(GenerationProcessor, "max_images", 3)

    def image(url):
        return {"type": "input_image", "image_url": url}

    outputs = [
        {"type": "function_call_output", "call_id": "a", "output": [image("data:b")]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [image("data:c")]},
    ]
    body = {"instructions": "x", "input": [user([image("data:a")]), *outputs]}
    assert model.api.parse_response(body, RequestContext()).image_parts == [
        ("input[0].content[0]", "data:a"),
        ("input[1].output[0]", "data:b"),
        ("input[2].output[0]", "data:c"),
    ]


def test_a_tools_image_is_not_the_users_question():
    def step(call_id):
        thought = Reasoning([ReasoningText("Hm")])
        output = FunctionCallOutput([InputImage("data:a")], call_id)
        return [thought, FunctionCall(call_id, "look", "{}"), output]

    items = [Message("user", "The task."), *step("a"), *step("b")]
    turns = to_turns(None, [PlacedItem("input", item) for item in items], ToolSet([], []), 16)
    drop_earlier_reasoning(turns)
    assert [turn.message.get("reasoning") for turn in turns[1::3]] == ["Hm", "Hm"]
    assert truncate(turns, lambda kept: len(kept) <= 4, step_chars=1) == [turns[0], *turns[4:]]


def test_an_output_that_the_model_cannot_take_becomes_a_note(model):
    parts = [{"type": "input_image", "image_url": "data:a"}, {"type": "input_file", "file_id": "f"}]
    first = model.create(input=[{"type": "function_call_output", "call_id": "a", "output": parts}])
    model.create(previous_response_id=first.id)
    assert model.prompt.startswith(f"[tool] {OMITTED_IMAGE}\n{OMITTED_FILE}</s>\n[assistant] ")


def test_an_effort_becomes_the_nearest_that_the_template_takes(tiny):
    check = "{% if reasoning_effort not in ['', 'none', 'medium', 'xhigh'] %}{{ 1 / 0 }}{% endif %}"
    template = "{% set reasoning_effort = reasoning_effort or '' %}" + check + TEMPLATE
    model = Dictation(tiny, chat_template=template)
    nearest = {"none": "none", "minimal": "medium", "high": "xhigh", "max": "xhigh"}
    for asked, expected in nearest.items():
        model.create(reasoning={"effort": asked})
        assert model.prompt.endswith(f"[assistant] {expected}")
    exact = {"chat_template_kwargs": {"reasoning_effort": "high"}}
    for fields in ({"reasoning": {"effort": "hihg"}}, {"reasoning": {"effort": "low"}} | exact):
        assert "template failed" in model.error(**fields)["message"]


def test_no_field_writes_a_control_token(model):
    def fields(text):
        grammar = {"type": "grammar", "syntax": "regex", "definition": text}
        tool = PATCH | {"name": text, "description": text, "format": grammar}
        items = [
            {"type": "custom_tool_call", "call_id": text, "name": text, "input": text},
            {"type": "tool_search_output", "tools": [LIGHT | {"name": text}]},
        ]
        namespace = HOME | {"name": text, "description": text, "tools": [tool]}
        return {"instructions": text, "input": items, "tools": [namespace], "tool_choice": "none"}

    def count_eos(text):
        model.create(**fields(text))
        (eos,) = model.frontend.client.model_metadata.eos_token_ids
        return model.state.output.prompt_token_ids.count(eos)

    assert count_eos("</s>") == count_eos("a") == 3


def test_truncation_keeps_the_task_and_mostly_the_same_prefix(tiny):
    model = Dictation(tiny, max_model_len=2048)
    items = [user("An old question."), {"role": "assistant", "content": "So."}, user("The task.")]
    fields = {"instructions": "Rules.", "tools": [LIGHT], "truncation": "auto"}
    previous_prompt = ""
    num_misses = 0
    for step in range(30):
        call_id = f"call{step}"
        items += [
            {"type": "function_call", "call_id": call_id, "name": "light", "arguments": "{}"},
            {"type": "function_call_output", "call_id": call_id, "output": f"{step}." * 30},
        ]
        usage = model.create(input=items, **fields).usage
        assert usage.input_tokens <= 2048 - 256
        assert f"[tool] {step}." in model.prompt
        num_misses += not model.prompt.startswith(previous_prompt)
        previous_prompt = model.prompt

    assert "[system] Rules.</s>\n[user] The task.</s>\n[assistant] <tool_call>" in model.prompt
    assert 0 < num_misses <= 6
    counted = model.client.responses.input_tokens.count(input=items, **fields)
    assert counted.input_tokens == usage.input_tokens
    assert model.error(input=items)["code"] == "context_length_exceeded"
    assert model.error(input="a" * 3000, **fields)["code"] == "context_length_exceeded"


NO_EFFECT_ON_THE_RESULT = {"prompt_cache_retention", "service_tier", "storage_routing"}


def test_no_field_of_the_openai_client_is_ignored(model):
    fields = {
        *response_create_params.ResponseCreateParamsBase.__annotations__,
        *input_token_count_params.InputTokenCountParams.__annotations__,
    }
    refused = fields - ResponsesRequest.model_fields.keys() - NO_EFFECT_ON_THE_RESULT
    assert {"background", "conversation", "prompt"} <= refused
    for name in refused:
        error = model.error(**{name: "something"})
        assert (error["message"], error["param"]) == (f"{name} is not supported", name)


def schema_format(schema):
    return {"format": {"type": "json_schema", "name": "a", "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": []}, "input must be text, or a list"),
        ({"input": "\ud800"}, "input has a lone surrogate"),
        ({"input": [user("a"), {"type": "compaction"}]}, "input[1] has the unsupported type 'comp"),
        ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0].type: Invalid value"),
        ({"input": [user([{"type": "input_image", "file_id": "f"}])]}, "input[0].content[0] needs"),
        (
            {"input": [{"type": "function_call", "call_id": "a", "name": "", "arguments": ""}]},
            "input[0] has a tool call without",
        ),
        ({"tools": [HOME | {"name": "a" * 257}]}, "tools[0].name"),
        ({"tools": [LIGHT, LIGHT]}, "tools[1] repeats"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0] has the unsupported type 'local_shell'"),
        ({"tools": [{"type": "function", "function": LIGHT}]}, "tools[0] needs a name"),
        (
            {"tools": [{"type": "web_search"}, HOME | {"tools": [PATCH, LIGHT | {"name": '"'}]}]},
            "tools[1].tools[1] needs a name",
        ),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice cannot force"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice names"),
        ({"tool_choice": allowed("required", {"type": "web_search"})}, 'tool_choice "required"'),
        ({"text": schema_format(None)}, "text.format needs a schema"),
        ({"text": schema_format({"type": "nonsense"})}, "text.format"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format must be"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"include": ["everything"]}, "include 'everything' is not supported"),
        ({"max_output_tokens": -1}, "max_output_tokens must"),
        ({"n": 2}, "n is not supported"),
        ({"previous_response_id": "resp_1"}, "no response 'resp_1' is stored"),
    ],
)
def test_an_error_names_the_field_that_was_sent(model, fields, message):
    error = model.error(instructions="So that the places differ from chat's.", **fields)
    assert error["message"].startswith(message)
    assert [error["param"]] == list(fields)
