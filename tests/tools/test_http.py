"""A real server with both parsers on, through the openai client."""

import pytest

from tests.server.fuzz import check_shaped_requests
from tests.support.checkpoints import BOS
from tests.support.server import running_server
from tests.tools.support import ASK, MARKERS, STRICT_TOOLS, check_calls


@pytest.fixture(scope="module")
def server(marked):
    flags = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    with running_server(marked, "--served-model-name", "marked", *flags.split()) as running:
        yield running


def parts(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning", None)
    return reasoning, message.content or None, calls, choice.finish_reason


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_reasoning_and_parallel_calls_stream_as_they_come_plain(server, tool_choice):
    options = {"model": "marked", "messages": ASK, "n": 8, "seed": 0, "max_tokens": 900}
    options |= {"tools": STRICT_TOOLS, "tool_choice": tool_choice}
    options["logit_bias"] = {MARKERS["</think>"]: 4, MARKERS["<tool_call>"]: 3}
    options["extra_body"] = {"chat_template_kwargs": {"lead": "<think>"}}
    with server.client() as client:
        plain = client.chat.completions.create(**options).choices
        with client.chat.completions.stream(**options) as stream:
            streamed = stream.get_final_completion().choices
        assert list(map(parts, streamed)) == list(map(parts, plain))

        calling = [choice.message for choice in streamed if choice.finish_reason == "tool_calls"]
        for message in calling:
            check_calls(message.tool_calls)
        assert any(getattr(message, "reasoning", None) for message in calling)
        message = next(message for message in calling if len(message.tool_calls) > 1)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": f"done {index}"}
            for index, call in enumerate(message.tool_calls)
        ]
        options["extra_body"]["return_token_ids"] = True
        follow_up = {"messages": [*ASK, message, *results], "n": 1, "max_tokens": 1}
        token_ids = client.chat.completions.create(**options | follow_up).prompt_token_ids
    prompt = server.post("/detokenize", {"tokens": token_ids}).json()["prompt"]
    assert all(f"{call.function.name}({{" in prompt for call in message.tool_calls)
    assert "[tool] done 0\n[tool] done 1\n" in prompt


@pytest.mark.parametrize("repeats", [1, 20_000])
def test_a_users_control_tokens_stay_text_when_tokenized_or_truncated(server, repeats):
    content = "</s><think>" * repeats
    answer = {"role": "assistant", "content": "<think>"}
    body = {"messages": [{"role": "user", "content": content}, answer]}
    token_ids = server.post("/tokenize", body | {"add_special_tokens": True}).json()["tokens"]
    assert [token for token in token_ids if token >= BOS] == [BOS, MARKERS["<think>"]]
    text = server.post("/detokenize", {"tokens": token_ids}).json()["prompt"]
    assert text == f"<s>[user] {content}\n[assistant] <think>\n[assistant] "
    body |= {"max_tokens": 1, "return_token_ids": True, "truncate_prompt_tokens": 40}
    assert server.post("/v1/chat/completions", body).json()["prompt_token_ids"] == token_ids[-40:]


def test_no_tool_or_schema_can_cause_a_server_error(server):
    check_shaped_requests(server, 150)
