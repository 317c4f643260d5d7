"""What the openai client makes of a reply whose tokens the test dictates."""

import openai
import pytest
from openai.types.responses import ResponseFailedEvent
from pydantic import BaseModel

from manyrail.sdk.scheduling import RequestUpdate
from manyrail.sdk.step import TokenLogprobs
from manyrail.server.errors import ApiError
from tests.responses.support import HOME, LIGHT, PATCH, SEARCH, Dictation, call, encode, read_events
from tests.support.serving import process

HALL = call("light", room="hall")
HALL_ITEM = ("function_call", "light", '{"room": "hall"}')


def summarize(item):
    """Returns an item's type, namespace, name and text, and its status unless it is completed."""
    texts = [part["text"] for part in item.get("content", [])]
    fields = [item.get(name) for name in ("type", "namespace", "name", "arguments", "input")]
    status = [] if item["status"] == "completed" else [item["status"]]
    return (*filter(None, fields), *texts, *status)


@pytest.mark.parametrize(
    ("reply", "fields", "status", "expected"),
    [
        ("Hi 🙂</s>", {}, "completed", [("message", "Hi 🙂")]),
        ("</s>", {}, "completed", []),
        (
            f"<think>Hm</think>OK.{HALL}{HALL}</s>",
            {},
            "completed",
            [("reasoning", "Hm"), ("message", "OK."), HALL_ITEM, HALL_ITEM],
        ),
        ("<think>Hm</think>OK</s>", {"include_reasoning": False}, "completed", [("message", "OK")]),
        (HALL + HALL, {"parallel_tool_calls": False}, "completed", [HALL_ITEM]),
        (
            call("home__patch", input='a\n"b"') + call("home__light") + "</s>",
            {},
            "completed",
            [
                ("custom_tool_call", "home", "patch", 'a\n"b"'),
                ("function_call", "home", "light", "{}"),
            ],
        ),
        (
            call("tool_search", room="a") + "</s>",
            {},
            "completed",
            [("tool_search_call", {"room": "a"})],
        ),
        ("Once upon", {}, "incomplete", [("message", "Once upon", "incomplete")]),
        ("<think>Hm", {}, "incomplete", [("reasoning", "Hm", "incomplete")]),
        (
            HALL + HALL[:-17],
            {},
            "incomplete",
            [HALL_ITEM, ("function_call", "light", '{"room": "hal', "incomplete")],
        ),
        (
            HALL,
            {"stop": 'll"'},
            "completed",
            [("function_call", "light", '{"room": "ha', "incomplete")],
        ),
    ],
)
def test_plain_and_streamed_agree(model, reply, fields, status, expected):
    fields = fields | {"tools": [LIGHT, PATCH, HOME, SEARCH]}
    plain = model.create(reply, **fields).to_dict()
    *events, last = model.stream(reply, **fields)
    assert last["type"] == f"response.{status}"
    assert last["response"]["usage"] == plain["usage"]
    for response in (plain, last["response"]):
        assert response["status"] == status
        assert list(map(summarize, response["output"])) == expected

    # Codex reads only the items that are done, and runs every call among them.
    output = last["response"]["output"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == [i for i in output if i["status"] == "completed" or "call_id" not in i]
    for index, item in enumerate(output):
        deltas = [e["delta"] for e in events if "delta" in e and e["output_index"] == index]
        assert "".join(deltas) in summarize(item) or item["type"] == "tool_search_call"


def test_the_order_of_events(model):
    events = model.stream(f"A{HALL}</s>", tools=[LIGHT])
    names = [event["type"].removeprefix("response.") for event in events]
    assert names[:2] == ["created", "in_progress"]
    assert [name for name in names[2:] if name != "in_progress" and "delta" not in name] == [
        *("output_item.added", "content_part.added"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.done", "output_item.done"),
        "completed",
    ]


def test_usage(model):
    usage = model.create("<think>Hmmm</think>OK</s>").usage
    assert usage.input_tokens == len(model.state.output.prompt_token_ids)
    assert usage.input_tokens == model.client.responses.input_tokens.count(input="Hi").input_tokens
    assert usage.output_tokens == len("<think>Hmmm</think>OK") + 1
    assert len("Hmmm") <= usage.output_tokens_details.reasoning_tokens < len("Hmmm</think>")
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


@pytest.mark.parametrize("tokens_per_read", [1, 1000])
def test_a_message_has_the_logprobs_of_its_own_tokens(model, tokens_per_read):
    body = {"input": "Hi", "tools": [LIGHT], "include": ["message.output_text.logprobs"]}
    builder = process(model.api.parse_response, body | {"stream": True})
    (state,) = builder.request_states
    tokenizer = model.frontend.client.model_metadata.tokenizer
    token_ids = tokenizer.encode(f"<think>Hm</think>A 🙂{HALL}B</s>", False)
    events = builder.opening_events()
    for count, token_id in enumerate(token_ids, start=1):
        logprobs = TokenLogprobs(token_id, -float(count), 1, [], [])
        ending = "stop" if count == len(token_ids) else None
        fields = {"token_ids": [token_id], "logprobs": [logprobs], "finish_reason": ending}
        state.apply(RequestUpdate(state.request_ids[0], **fields))
        if ending or count % tokens_per_read == 0:
            events += builder.new_events()
    *events, last = read_events(encode([*events, *builder.closing_events()]).decode())

    first, second = (i["content"][0]["logprobs"] for i in last["response"]["output"][1::2])
    assert bytes(byte for each in first for byte in each["bytes"]).decode() == "</think>A 🙂"
    assert "".join(each["token"] for each in second).endswith("</tool_call>B")
    assert second[-1]["logprob"] == 1 - len(token_ids)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    streamed = [each["logprob"] for event in deltas for each in event["logprobs"]]
    assert streamed == [each["logprob"] for each in first + second]


class Room(BaseModel):
    room: str


def test_the_client_parses_text_and_arguments(model):
    model.reply = '{"room": "hall"}</s>'
    response = model.client.responses.parse(model="", input="Where?", text_format=Room)
    assert response.output_parsed == Room(room="hall")
    assert model.state.requests[0].sampling.grammar is not None

    model.reply = call("Room", room="hall") + "</s>"
    tools = [openai.pydantic_function_tool(Room)]
    with model.client.responses.stream(model="", input="Where?", tools=tools) as stream:
        assert stream.get_final_response().output[0].parsed_arguments == Room(room="hall")


def test_a_stream_that_fails_keeps_its_output(model):
    builder = process(model.api.parse_response, {"input": "Hi", "stream": True})
    (state,) = builder.request_states
    events = builder.opening_events()
    state.apply(RequestUpdate(state.request_ids[0], token_ids=[64]))
    events += builder.new_events()
    state.apply(RequestUpdate(state.request_ids[0], finish_reason="error", stop_reason="on fire"))
    with pytest.raises(ApiError) as raised:
        builder.new_events()
    events += builder.error_events(raised.value)

    last = read_events(encode(events).decode())[-1]
    assert last["response"]["error"] == {"code": "server_error", "message": "on fire"}
    assert [item["status"] for item in last["response"]["output"]] == ["incomplete"]


@pytest.mark.parametrize("length", [2_000, 200_000])
def test_an_input_that_overflows(model, length):
    error = model.error(input="a" * length)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    last = model.stream(input="a" * length)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_the_client_parses_the_code_that_its_type_lacks(model):
    with model.client.responses.stream(model="", input="a" * 2000) as stream:
        *_, failed = stream
    assert isinstance(failed, ResponseFailedEvent)
    assert failed.response.error.code == "context_length_exceeded"


def test_an_aborted_reply_fails(model):
    builder = process(model.api.parse_response, {"input": "Hi"})
    (state,) = builder.request_states
    state.apply(RequestUpdate(state.request_ids[0], finish_reason="abort"))
    with pytest.raises(ApiError, match="aborted"):
        builder.full_response()


def test_a_reply_that_fills_the_context(tiny):
    model = Dictation(tiny, max_model_len=40)
    reply = "a" * (40 - model.create().usage.input_tokens)
    assert model.create(reply).incomplete_details.reason == "max_output_tokens"
    assert model.stream(reply)[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert model.stream(reply[1:])[-1]["type"] == "response.incomplete"
    assert model.stream(reply, max_output_tokens=999)[-1]["type"] == "response.incomplete"
