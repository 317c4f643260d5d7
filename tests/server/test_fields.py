"""Fields that change the result are honoured, or refused by name."""

import json
from functools import partial

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from manyrail import SamplingParams
from manyrail.sdk.errors import RequestError
from manyrail.server import protocol
from manyrail.server.openai.api import OpenAIApi
from tests.support.serving import frontend_for, process

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {"/v1/completions": {"prompt": "Hello"}, "/v1/chat/completions": {"messages": HELLO}}
NO_EFFECT_ON_THE_RESULT = {
    *("metadata", "prediction", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


def route_for(model, path, **given):
    frontend = frontend_for(model, **given)
    routes = OpenAIApi(frontend.client, frontend.processor).generation_routes()
    return partial(process, routes[path])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (completion_create_params, protocol.CompletionRequest),
        (chat_create_params, protocol.ChatCompletionRequest),
    ],
)
def test_no_field_of_the_openai_client_is_ignored(theirs, ours):
    fields = theirs.CompletionCreateParamsBase.__annotations__.keys()
    for name in fields - ours.model_fields.keys() - NO_EFFECT_ON_THE_RESULT:
        with pytest.raises(RequestError, match=f"^{name} is not supported"):
            ours.from_json({"prompt": "a", "messages": HELLO, name: "something"})


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("name", ["max_new_tokens", "max_completion_tokens"])
def test_other_names_for_max_tokens(server, path, name):
    reply = server.post(path, ROUTES[path] | {name: 3, "ignore_eos": True})
    assert reply.json()["usage"]["completion_tokens"] == 3


def test_openais_names_for_max_tokens_come_first():
    body = protocol.CompletionRequest.from_json(
        {"prompt": "a", "max_tokens": 3, "max_new_tokens": 900}
    )
    assert body.sampling_kwargs() == {"max_tokens": 3}


@pytest.mark.parametrize("path", ROUTES)
def test_spaces_between_special_tokens_are_refused_where_they_would_show(server, path):
    def post(spaces, skip):
        fields = {"spaces_between_special_tokens": spaces, "skip_special_tokens": skip}
        return server.post(path, ROUTES[path] | fields | {"max_tokens": 1})

    assert post(True, False).json()["error"]["param"] == "spaces_between_special_tokens"
    for spaces, skip in [(True, True), (True, None), (False, False), (None, False)]:
        assert post(spaces, skip).status_code == 200


@pytest.mark.parametrize("path", ROUTES)
def test_the_generation_config_gives_the_default_length(tiny_copy, path):
    (tiny_copy / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    route = route_for(tiny_copy, path)
    for fields, expected in [({}, 3), ({"max_tokens": 40}, 40), ({"min_tokens": 5}, 5)]:
        assert route(ROUTES[path] | fields).request_states[0].requests[0].max_tokens == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "Hello||"),
        ({"reasoning_effort": "none"}, "Hello|none|False"),
        ({"reasoning_effort": "low"}, "Hello|low|True"),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
            "Hello|none|True",
        ),
    ],
)
def test_reasoning_effort_switches_thinking(tiny, fields, expected):
    template = "{{ messages[0].content }}|{{ reasoning_effort }}|{{ enable_thinking }}"
    reply = route_for(tiny, "/v1/chat/completions", chat_template=template)(
        {"messages": HELLO} | fields
    )
    assert reply.request_states[0].output.prompt == expected


def test_top_p_0_is_greedy(server, llm):
    (greedy,) = llm.generate("Hello", SamplingParams(temperature=0))
    (offline,) = llm.generate("Hello", SamplingParams(temperature=2, top_p=0))
    body = {"prompt": "Hello", "temperature": 2, "top_p": 0, "return_token_ids": True}
    (online,) = server.post("/v1/completions", body).json()["choices"]
    assert online["token_ids"] == offline.outputs[0].token_ids == greedy.outputs[0].token_ids
