"""The neutral events of a reply."""

import random

import pytest

from manyrail import CompletionOutput
from manyrail.frontend.reply import PartDelta, PartEnded, PartStarted, Reply, ReplyReader
from manyrail.text.tools.output_parser import Function, ToolCall

WRITTEN = [
    ("reasoning", "Let me see."),
    ("text", "First"),
    ("tool_call", '{"a": 1}'),
    ("tool_call", ""),
    ("text", " and then"),
    ("tool_call", "{}"),
]


def write(completion):
    """Writes the parts one character at a time, and yields after each."""
    for index, (kind, text) in enumerate(WRITTEN):
        if kind == "tool_call":
            completion.tool_calls.append(ToolCall(str(index), Function("f")))
            yield
        for char in text:
            if kind == "reasoning":
                completion.reasoning = (completion.reasoning or "") + char
            elif kind == "text":
                completion.text += char
            else:
                completion.tool_calls[-1].function.arguments += char
            yield
    completion.finish_reason = "stop"


@pytest.mark.parametrize("read_probability", [0, 0.1, 0.5, 1])
def test_the_parts_do_not_depend_on_when_they_are_read(read_probability):
    rng = random.Random(0)
    reply = Reply(CompletionOutput(0))
    reader = ReplyReader(reply)
    events = []
    for _ in write(reply.completion):
        reply.update()
        if rng.random() < read_probability:
            events += reader.read()
    *events, finished = events + reader.read()

    parts = []
    for event in events:
        match event:
            case PartStarted(part):
                open_part, text = part, ""
            case PartDelta(part, delta):
                assert part is open_part and delta
                text += delta
            case PartEnded(part):
                assert part is open_part and part.text == text
                parts.append((part.kind, text))
                open_part = None
    assert parts == WRITTEN
    assert finished.finish_reason == "stop"
    assert reader.read() == []


def test_text_amid_arguments_follows_the_call():
    call = ToolCall("0", Function("f"))
    reply = Reply(CompletionOutput(0, tool_calls=[call]))
    reply.update()
    for text, arguments in [("", '{"a"'), ("Hm", ""), ("", ": 1}")]:
        reply.completion.text += text
        call.function.arguments += arguments
        reply.update()
    assert [part.text for part in reply.parts] == ['{"a": 1}', "Hm"]
