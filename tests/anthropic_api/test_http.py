"""The anthropic client against a real server, and the errors of the layers around the routes."""

import re
from collections import Counter
from types import SimpleNamespace

import anthropic
import pytest
from anthropic.types import ModelInfo
from starlette.testclient import TestClient

from manyrail.server.app import create_app
from manyrail.server.limits import CapacityLimiter
from manyrail.server.request_record import RequestTracker
from tests.anthropic_api.support import ASK, check_message, check_stream, without_ids
from tests.support.serving import frontend_for

BODY = {"model": "tiny", "max_tokens": 12, "messages": ASK}
COUNT = "/v1/messages/count_tokens"


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def guarded(tiny):
    """An application with keys and no engine."""
    frontend = frontend_for(tiny, api_key=["one", "two"], max_body_bytes=1000)
    frontend.client.pooling_processor = None
    metrics = SimpleNamespace(num_errors_by_status=Counter())
    app = create_app(frontend.client, frontend.settings, metrics, RequestTracker(), "127.0.0.1")
    return TestClient(app)


def test_a_message_is_the_chat_completion_streamed_or_not(claude, server):
    options = {"extra_body": {"seed": 3, "cache_salt": "messages"}, **BODY}
    plain = claude.messages.create(**options)
    with claude.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed)["content"] == without_ids(plain)["content"]
    chat = server.post("/v1/chat/completions", BODY | {"seed": 3}).json()
    assert plain.content[0].text == chat["choices"][0]["message"]["content"]
    assert plain.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert streamed.usage.output_tokens == chat["usage"]["completion_tokens"]
    check_message(server.post("/v1/messages", BODY).text)


def test_a_changing_billing_header_does_not_cost_the_cache(claude, server):
    for number in range(2):
        texts = [f"x-anthropic-billing-header: cch={number};", "Be brief. " * 40]
        fields = {"system": [{"type": "text", "text": text} for text in texts], "stream": True}
        headers = {"anthropic-beta": "unknown-2030-01-01"}
        reply = server.post("/v1/messages?beta=true", BODY | fields, headers=headers)
    start, *_, delta, _ = check_stream(reply.text)
    usage = delta["usage"]
    assert start["message"]["usage"] == usage | {"output_tokens": 0, "output_tokens_details": None}
    count = claude.messages.count_tokens(model="tiny", messages=ASK, system=fields["system"])
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count.input_tokens
    assert usage["cache_read_input_tokens"] > 0.9 * count.input_tokens


def test_a_forced_call_meets_its_schema(claude):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    options = BODY | {"max_tokens": 200, "tools": [{"name": "set", "input_schema": schema}]}
    choice = {"type": "tool", "name": "set"}
    with claude.messages.stream(**options, tool_choice=choice, extra_body={"seed": 0}) as stream:
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    assert message.content[0].input in ({"on": True}, {"on": False})


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_has_the_words_that_make_a_client_compact(claude, stream):
    messages = [{"role": "user", "content": "a" * 1500}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(**BODY | {"messages": messages}, stream=stream)
    message = raised.value.body["error"]["message"]
    assert re.fullmatch(r"prompt is too long: 15\d\d tokens > 1024 maximum", message)
    assert claude.messages.count_tokens(model="tiny", messages=messages).input_tokens > 1500


def test_models_are_listed(claude):
    models = [ModelInfo.model_validate(model.to_dict()) for model in claude.models.list()]
    assert [model.display_name for model in models] == ["tiny", "alias"]
    assert claude.models.retrieve("tiny").max_input_tokens == 1024


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "two"}, 200),
        ({"authorization": "Bearer one"}, 200),
        ({"x-api-key": "other", "authorization": "Bearer one"}, 200),
        ({"x-api-key": "one", "authorization": "Bearer other"}, 200),
        ({"x-api-key": "other", "authorization": "Basic one"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_a_key_comes_in_either_header(guarded, headers, status):
    assert guarded.post(COUNT, json={"messages": ASK}, headers=headers).status_code == status


@pytest.mark.parametrize(
    ("path", "key", "content", "status", "error_type"),
    [
        ("/v1/messages", "other", "{}", 401, "authentication_error"),
        ("/v1/messages", "one", "{", 400, "invalid_request_error"),
        ("/v1/messages", "one", "[]", 400, "invalid_request_error"),
        ("/v1/messages/batches", "one", "{}", 404, "not_found_error"),
        (COUNT, "one", " " * 1001, 413, "request_too_large"),
        (COUNT, "one", "{}", 429, "rate_limit_error"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_error_is_in_this_format(
    guarded, monkeypatch, path, key, content, status, error_type
):
    if status == 429:
        monkeypatch.setattr(CapacityLimiter, "capacity", property(lambda _: 0), raising=False)
    reply = guarded.post(path, content=content, headers={"x-api-key": key})
    body = reply.json()
    assert (reply.status_code, body["type"], body["error"]["type"]) == (status, "error", error_type)
    assert set(body["error"]) == {"type", "message"}
    assert body["request_id"] == reply.headers["request-id"]
