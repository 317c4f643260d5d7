"""What the openai client makes of a reply whose tokens the test dictates."""

import random

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from manyrail.server.openai.api import OpenAIApi
from tests.support.serving import dictate, frontend_for, process
from tests.tools.support import ASK, TOOLS

CALLS = [("set", '{"on": true, "où": "café"}'), ("reset", "{}")]
SET, RESET = (f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in CALLS)


@pytest.fixture(scope="module")
def answer(marked):
    given = {"tool_call_parser": "hermes", "enable_auto_tool_choice": True}
    frontend = frontend_for(marked, reasoning_parser="deepseek_r1", **given)
    api = OpenAIApi(frontend.client, frontend.processor)

    def run(text, fields, rng=None):
        """The plain reply; or with `rng`, a stream that is read after runs of random length."""
        reply = process(api.parse_chat, {"messages": ASK, "tools": TOOLS} | fields)
        state = ChatCompletionStreamState()
        for _ in dictate(frontend, reply, text, rng):
            for chunk in reply.chunks() if rng else ():
                state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
        whole = (
            state.current_completion_snapshot if rng else ChatCompletion(**reply.full_response())
        )
        message, calls = whole.choices[0].message, whole.choices[0].message.tool_calls or []
        assert len({call.id for call in calls if call.type == "function"}) == len(calls)
        return (
            getattr(message, "reasoning", None),
            message.content or None if rng else message.content,  # a stream opens with ""
            [(call.function.name, call.function.arguments) for call in calls],
            whole.choices[0].finish_reason,
        )

    return run


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("Hi 🙂 </s>", {}, (None, "Hi 🙂 ", [], "stop")),
        (f"{SET}\n{RESET}</s>", {}, (None, None, CALLS, "tool_calls")),
        (f"<think>Hm</think>\n\nOK.\n{SET}</s>", {}, ("Hm", "OK.", CALLS[:1], "tool_calls")),
        ("<think>Hm</think>OK</s>", {"include_reasoning": False}, (None, "OK", [], "stop")),
        (
            "Hm</think>OK</s>",
            {"chat_template_kwargs": {"lead": "<think>\n"}},
            ("Hm", "OK", [], "stop"),
        ),
        (SET + RESET, {"parallel_tool_calls": False}, (None, None, CALLS[:1], "tool_calls")),
        (SET + RESET, {"stop": "</tool_call>"}, (None, None, CALLS[:1], "tool_calls")),
        (SET[:52], {}, (None, None, [("set", '{"on": true')], "length")),
        ("<tool_call>oops<s></s>", {}, (None, "<tool_call>oops", [], "stop")),
    ],
)
def test_plain_and_streamed_agree(answer, text, fields, expected):
    assert answer(text, fields) == expected
    for seed in range(3):
        assert answer(text, fields, random.Random(seed)) == expected
