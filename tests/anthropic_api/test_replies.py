"""Dictated replies, as the anthropic client reads them, streamed and plain."""

import pytest

from manyrail.sdk.scheduling import RequestUpdate
from manyrail.server.errors import ApiError
from tests.anthropic_api.support import ASK, TOOLS, call, check_stream, encode

PARIS = call('{"city": "Paris"}')


def update(builder, text="", **fields):
    (state,) = builder.request_states
    tokenizer = state._tokenizer
    token_ids = tokenizer.encode(text, False)
    state.apply(RequestUpdate(state.request_ids[0], token_ids=token_ids, **fields))


def test_a_tool_round_trip_extends_the_prompt_by_what_the_model_wrote(api):
    reply = f"<think>Look it up.</think>Wait.{PARIS}{call('{}')}"
    message = api.ask(f"{reply}</s>", tools=TOOLS)
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text) == ("Look it up.", "Wait.")
    assert thinking.signature
    assert (first.name, first.input, second.input) == ("weather", {"city": "Paris"}, {})
    assert message.stop_reason == "tool_use"

    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": "Sun"},
        {"type": "tool_result", "tool_use_id": second.id, "content": "Where?", "is_error": True},
    ]
    answer = {"role": "assistant", "content": [block.to_dict() for block in message.content]}
    prompt = api.prompt(messages=[*ASK, answer, {"role": "user", "content": results}], tools=TOOLS)
    assert prompt == (
        f"{api.prompt(tools=TOOLS)}{reply}\n"
        f"[tool {first.id}] Sun\n[tool {second.id}] Error: Where?\n[assistant] "
    )


def test_thinking_is_a_block_without_tools_or_a_named_parser(api):
    message = api.ask("<think>Hm é</think>Yes</s>")
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert (message.content[0].thinking, message.content[1].text) == ("Hm é", "Yes")
    assert message.stop_reason == "end_turn"
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


def test_omitted_thinking_comes_back_in_its_signature(api):
    thinking = {"type": "adaptive", "display": "omitted"}
    message = api.ask("<think>Hm é</think>Yes</s>", thinking=thinking)
    assert message.content[0].thinking == ""
    answer = {"role": "assistant", "content": [block.to_dict() for block in message.content]}
    assert "<think>Hm é</think>Yes\n" in api.prompt(messages=[*ASK, answer, *ASK])


@pytest.mark.parametrize(
    ("reply", "arguments", "stop_reason"),
    [
        (PARIS.partition("ris")[0], '{"city": "Pa', "max_tokens"),
        (call('{"city": Paris}') + "</s>", '{"city": Paris}', "tool_use"),
        (call(r'{"city": "\ud83d"}') + "</s>", r'{"city": "\ud83d"}', "tool_use"),
    ],
    ids=["cut off", "malformed", "half a character"],
)
def test_broken_arguments_are_an_object_and_go_back_as_written(api, reply, arguments, stop_reason):
    message = api.ask(reply, tools=TOOLS)
    (block,) = message.content
    assert (block.input, message.stop_reason) == ({"INVALID_JSON": arguments}, stop_reason)
    answer = {"role": "assistant", "content": [block.to_dict()]}
    assert call(arguments) in api.prompt(messages=[*ASK, answer, *ASK], tools=TOOLS)


def test_parallel_calls_can_be_disabled(api):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = api.ask(f"{PARIS}{PARIS}</s>", tools=TOOLS, tool_choice=choice)
    assert (len(message.content), message.stop_reason) == (1, "tool_use")


def test_a_stop_sequence_is_named_and_left_out(api):
    message = api.ask("one, two; three</s>", stop_sequences=["!", "; "])
    assert message.content[0].text == "one, two"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "; ")


def test_the_end_of_the_context_is_not_max_tokens(api):
    room = 1024 - len(api.state().output.prompt_token_ids)
    assert api.ask("a" * room, max_tokens=2000).stop_reason == "model_context_window_exceeded"
    assert api.ask("a" * room, max_tokens=room).stop_reason == "max_tokens"


def test_an_empty_reply_has_no_blocks(api):
    assert api.ask("</s>").content == []


@pytest.mark.parametrize("is_slow", [False, True], ids=["quick", "slow"])
def test_usage_leaves_cache_hits_out_of_input_tokens(api, is_slow):
    builder = api.builder(stream=True)
    num_tokens = len(builder.request_states[0].output.prompt_token_ids)
    text = encode([*builder.opening_events(), *builder.new_events()])
    if is_slow:
        text += encode([*builder.keep_alive_events(), *builder.keep_alive_events()])
    update(builder, "ab", num_cached_tokens=16, finish_reason="length")
    start, *middle, delta, _ = check_stream(text + encode(builder.new_events()))

    def counts(usage):
        return usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]

    known_hits = 0 if is_slow else 16
    assert counts(start["message"]["usage"]) == (num_tokens - known_hits, known_hits, 0)
    assert counts(delta["usage"]) == (num_tokens - 16, 16, 2)
    assert middle.count({"type": "ping"}) == (2 if is_slow else 0)


def test_a_long_call_is_kept_alive_by_events_that_reach_the_caller(api):
    builder = api.builder(stream=True, tools=TOOLS)
    head, _, tail = PARIS.partition("ris")
    update(builder, head)
    text = encode(builder.new_events()) + encode(builder.keep_alive_events())
    update(builder, f"ris{tail}</s>", finish_reason="stop")
    events = check_stream(text + encode(builder.new_events()))
    pieces = [e["delta"]["partial_json"] for e in events if e["type"] == "content_block_delta"]
    assert pieces == ["", '{"city":"Paris"}']


def test_a_failed_reply_ends_with_an_error_event(api):
    builder = api.builder(stream=True)
    update(builder, finish_reason="error", stop_reason="the logits are not finite")
    with pytest.raises(ApiError) as raised:
        list(builder.new_events())
    (event,) = check_stream(encode(builder.error_events(raised.value)))
    assert event["error"] == {"type": "api_error", "message": "the logits are not finite"}
    assert event["request_id"]
