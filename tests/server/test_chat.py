import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from manyrail import LLM, SamplingParams
from tests.server.sockets import events
from tests.support.checkpoints import BOS, SMOLLM
from tests.support.server import running_server

HELLO = [{"role": "user", "content": "안녕 🙂"}]


def chat(client, **options):
    raw = client.chat.completions.with_raw_response.create(**{"model": "tiny"} | options)
    return ChatCompletion.model_validate(json.loads(raw.text))


def test_offline_plain_and_streamed_agree(client, server, llm):
    options = {"messages": HELLO, "n": 2, "seed": 1, "max_completion_tokens": 30}
    options |= {"logprobs": True, "top_logprobs": 3}
    (offline,) = llm.chat(HELLO, SamplingParams(n=2, seed=1, max_tokens=30))
    plain = chat(client, **options)
    raw = events(server.post("/v1/chat/completions", options | {"stream": True}))
    pieces = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in raw]

    assert plain.usage.prompt_tokens == len(offline.prompt_token_ids)
    for sample, choice in zip(offline.outputs, plain.choices, strict=True):
        own = [piece for piece in pieces if piece.index == choice.index]
        assert sample.text == choice.message.content == "".join(p.delta.content for p in own)
        assert [p.delta.role for p in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [p.finish_reason for p in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        entries = [entry.model_dump() for p in own[1:] for entry in p.logprobs.content]
        assert entries == [entry.model_dump() for entry in choice.logprobs.content]
        assert all(len(entry["top_logprobs"]) == 3 for entry in entries)


def test_the_clients_own_accumulator_gets_the_plain_reply(client):
    options = {"messages": HELLO, "n": 3, "seed": 1, "max_tokens": 5, "logprobs": True}
    with client.chat.completions.stream(model="tiny", **options) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot.choices
    for mine, plain in zip(joined, chat(client, **options).choices, strict=True):
        assert mine.message.content == plain.message.content
        assert [e.bytes for e in mine.logprobs.content] == [e.bytes for e in plain.logprobs.content]


def test_a_real_model_streams_korean_and_emoji():
    messages = [
        {"role": "user", "content": "Repeat."},
        {"role": "assistant", "content": "안녕하세요 🙂 안녕하세요 🙂 안녕하세요 🙂"},
    ]
    continuing = {"continue_final_message": True, "add_generation_prompt": False}
    with LLM(SMOLLM) as llm:
        params = SamplingParams(temperature=0, max_tokens=24, min_tokens=24)
        expected = llm.chat(messages, params, **continuing)[0].outputs[0].text
    options = {"model": SMOLLM, "messages": messages, "temperature": 0, "max_tokens": 24}
    options |= {"logprobs": True, "extra_body": continuing | {"min_tokens": 24}}
    with running_server(SMOLLM) as server, server.client() as client:
        (plain,) = chat(client, **options).choices
        with client.chat.completions.stream(**options | {"logprobs": False}) as stream:
            pieces = [event.delta for event in stream if event.type == "content.delta"]

    assert "안녕하세요 🙂" in expected
    assert plain.message.content == "".join(pieces) == expected
    assert "\ufffd" not in "".join(pieces[:-1])
    raw = [bytes(entry.bytes) for entry in plain.logprobs.content]
    assert b"".join(raw).decode(errors="replace") == expected
    assert any("\ufffd" in piece.decode(errors="replace") for piece in raw)


def test_messages_as_clients_send_them(server):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "be brief"}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
    ]
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True, "tools": []}
    ids = server.post("/v1/chat/completions", body).json()["prompt_token_ids"]
    assert ids.count(BOS) == 1
    assert server.post("/tokenize", {"messages": messages}).json()["tokens"] == ids
    assert server.post("/detokenize", {"tokens": ids}).json() == {
        "prompt": "<s>[system] be brief\n[assistant] \n[user] a\nb\n[assistant] "
    }


def test_max_tokens_defaults_to_the_rest_of_the_context(client):
    messages = [{"role": "user", "content": "x" * 950}]
    reply = chat(client, messages=messages, extra_body={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (1024, "length")


def test_tools_are_never_dropped_silently(client):
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    with pytest.raises(openai.BadRequestError, match="tool calls are not supported"):
        chat(client, messages=HELLO, tools=tools)
    with pytest.raises(openai.BadRequestError, match="no place for tools"):
        chat(client, messages=HELLO, tools=tools, tool_choice="none")


def test_the_models_defaults_and_its_templates_errors(tiny_copy):
    (tiny_copy / "generation_config.json").write_text('{"top_k": 1}')
    template = "{{ messages[0].content if polite else raise_exception('say please') }}"
    with running_server(tiny_copy, "--chat-template", template) as server:
        body = {"messages": HELLO, "max_tokens": 20, "n": 2}
        refused = server.post("/v1/chat/completions", body)
        assert refused.status_code == 400
        assert "say please" in refused.json()["error"]["message"]

        def distinct(**extra):
            extra |= {"chat_template_kwargs": {"polite": True}, "seed": 0}
            choices = server.post("/v1/chat/completions", body | extra).json()["choices"]
            return len({choice["message"]["content"] for choice in choices})

        assert (distinct(), distinct(top_k=0)) == (1, 2)
