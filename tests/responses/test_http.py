"""The Responses API of a running server."""

import json

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseItemList

from tests.responses.support import HOME, LIGHT, check_response, read_events, user
from tests.server.fuzz import posting
from tests.support.server import running_server

SHORT = {"model": "tiny", "max_output_tokens": 4, "temperature": 0}


def test_a_response_is_the_chat_completion(server, client):
    extra = {"top_k": 5, "seed": 3, "repetition_penalty": 1.3, "ignore_eos": True}
    shared = {"model": "tiny", "temperature": 1.5, "top_logprobs": 2, "extra_body": extra}
    chat = client.chat.completions.create(
        messages=[{"role": "system", "content": "Be brief."}, user("Hi")],
        max_tokens=8,
        logprobs=True,
        **shared,
    )
    fields = {"instructions": "Be brief.", "input": "Hi", "max_output_tokens": 8} | shared
    response = client.responses.create(**fields)
    check_response(response.to_dict())
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    logprobs = response.output[0].content[0].to_dict()["logprobs"]
    assert logprobs == chat.choices[0].logprobs.to_dict()["content"]

    del fields["extra_body"]
    *events, last = read_events(
        server.post("/v1/responses", fields | extra | {"stream": True}).text
    )
    assert last["response"]["output"][0]["content"][0]["logprobs"] == logprobs
    streamed = [each for event in events if "delta" in event for each in event["logprobs"]]
    assert [each["logprob"] for each in streamed] == [each["logprob"] for each in logprobs]


def test_a_conversation_hits_the_prefix_cache(client):
    first = client.responses.create(input="A long question. " * 20, **SHORT)
    second = client.responses.create(input="Why?", previous_response_id=first.id, **SHORT)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_retrieving_listing_and_deleting(server, client):
    first = client.responses.create(input=[user("a"), user("b")], metadata={"k": "v"}, **SHORT)
    second = client.responses.create(input="c", previous_response_id=first.id, **SHORT)
    stored = client.responses.retrieve(first.id)
    check_response(stored.to_dict())
    assert (stored.output_text, stored.usage) == (first.output_text, first.usage)
    assert stored.metadata == {"k": "v"}

    texts = ["a", "b", first.output_text, "c"]
    for options, expected in [({"order": "asc", "limit": 3}, texts), ({}, texts[::-1])]:
        items = client.responses.input_items.list(second.id, **options)
        assert [item.content[0].text for item in items] == expected
    path = f"/v1/responses/{second.id}"
    ResponseItemList.model_validate(server.get(f"{path}/input_items").json(), strict=True)
    for query in ("/input_items?limit=0", "/input_items?after=x", "/input_items?order=x"):
        assert server.get(path + query).status_code == 400
    with pytest.raises(openai.BadRequestError, match="stream"):
        client.responses.retrieve(second.id, stream=True)
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        client.responses.retrieve(second.id, include=["message.output_text.logprobs"])

    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    with pytest.raises(openai.NotFoundError, match=f"{first.id}, which is no longer stored"):
        client.responses.create(input="d", previous_response_id=second.id, **SHORT)


def test_overflow(server):
    body = {"input": "a" * 50_000}
    plain = server.post("/v1/responses", body)
    assert (plain.status_code, plain.json()["error"]["code"]) == (400, "context_length_exceeded")
    streamed = server.post("/v1/responses", body | {"stream": True})
    assert streamed.status_code == 200
    assert read_events(streamed.text)[-1]["response"]["error"]["code"] == "context_length_exceeded"


def test_codex_can_read_the_models(server):
    assert server.get("/v1/models?client_version=1.0.0").json()["models"] == []


@pytest.mark.slow
def test_keys_and_keep_alives(tiny):
    flags = ["--served-model-name", "tiny", "--sse-keep-alive-interval", "0.000001"]
    flags += ["--api-key", "A", "B", "--share-prefix-cache-across-keys"]
    with running_server(tiny, *flags) as server, server.client("A") as a, server.client("B") as b:
        with a.responses.stream(input="secret " * 100, **SHORT) as stream:
            events = list(stream)
        assert [event.type for event in events].count("response.in_progress") > 1

        mine = events[-1].response
        for attempt in [
            lambda client: client.responses.retrieve(mine.id),
            lambda client: client.responses.input_items.list(mine.id),
            lambda client: client.responses.input_tokens.count(previous_response_id=mine.id),
            lambda client: client.responses.create(previous_response_id=mine.id, **SHORT),
            lambda client: client.responses.create(input=[{"id": mine.output[0].id}], **SHORT),
            lambda client: client.responses.delete(mine.id),
        ]:
            with pytest.raises(openai.NotFoundError):
                attempt(b)
            attempt(a)


VALID = {
    "instructions": "Be brief.",
    "input": [
        user([{"type": "input_text", "text": "Hi"}]),
        {"type": "reasoning", "summary": [{"text": "a"}], "encrypted_content": "manyrail:YQ=="},
        {"role": "assistant", "content": [{"type": "output_text", "text": "", "annotations": []}]},
        {"type": "function_call", "call_id": "a", "name": "light", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "p", "namespace": "n", "input": ""},
        {"type": "tool_search_call", "call_id": "c", "arguments": {"room": "a"}},
        {"type": "function_call_output", "call_id": "a", "output": "on"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": []},
        {"type": "tool_search_output", "call_id": "c", "tools": [{"type": "custom", "name": "q"}]},
    ],
    "tools": [LIGHT, HOME, {"type": "web_search"}],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [LIGHT]},
    "text": {"format": {"type": "text"}},
    "reasoning": {"effort": "low", "context": "current_turn"},
    "include": ["reasoning.encrypted_content"],
    "metadata": {"a": "b"},
    "truncation": "auto",
    "previous_response_id": None,
    "top_logprobs": 1,
    "stream": False,
    "max_output_tokens": 2,
}
WRONG = [
    *(None, True, -1, 2**64, 10**400, float("nan"), "", "x", "\ud800", "manyrail:\xff"),
    *([], [None], [[]], {}, {"type": []}, {"\ud800": 1}, {"id": "msg_" + "0" * 33}),
    *("namespace", "tool_search", "input_image", "json_schema", [{"type": "input_image"}]),
]


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


@pytest.mark.parametrize("count", [15, pytest.param(400, marks=pytest.mark.slow)])
def test_a_malformed_body_is_never_the_servers_fault(server, count):
    statuses = []

    @settings(max_examples=count, suppress_health_check=[HealthCheck.too_slow])
    @given(st.sampled_from(list(paths_in(VALID))), st.sampled_from(WRONG))
    def attempt(path, wrong):
        response = post("/v1/responses", replaced(VALID, path, wrong))
        assert response.status_code in (200, 400, 404), response.text
        statuses.append(response.status_code)
        if response.status_code != 200:
            assert response.json()["error"]["param"] in VALID
            assert "messages" not in response.text
        elif path != ("stream",):
            stored = server.get(f"/v1/responses/{json.loads(response.text)['id']}/input_items")
            assert stored.status_code == 200

    with posting(server) as post:
        assert post("/v1/responses", VALID).status_code == 200
        attempt()
    assert {200, 400} <= set(statuses)
