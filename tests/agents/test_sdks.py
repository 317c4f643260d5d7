"""The agents' own client libraries finish a tool round trip against a real model."""

import asyncio
import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from tests.support.server import running_server

pytestmark = pytest.mark.real_model

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = "What is the weather in Paris?"
FORECAST = "Sunny, and 23 degrees Celsius."
DESCRIPTION = "Get the current weather in a city."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": DESCRIPTION}
RESPONSES_TOOL = FUNCTION | {"type": "function", "parameters": SCHEMA, "strict": True}
MESSAGES_TOOL = FUNCTION | {"input_schema": SCHEMA}
# An agent's instructions are long beside one turn.
INSTRUCTIONS = " ".join(f"Rule {number}: answer in one short sentence." for number in range(100))


@pytest.fixture(scope="module")
def granite():
    flags = ["--max-model-len", 2048, "--kv-cache-memory-bytes", "512M", "--api-key", "secret"]
    greedy = ["--override-generation-config", '{"temperature": 0}']
    with running_server(MODEL, *flags, *greedy) as server:
        yield server


@pytest.fixture
def responses(granite):
    with granite.client("secret") as client:
        yield client.responses


@pytest.fixture
def messages(granite):
    with anthropic.Anthropic(base_url=granite.url, api_key="secret", max_retries=0) as client:
        yield client.messages


def test_responses_stream(responses):
    def ask(**fields):
        with responses.stream(model=MODEL, tools=[RESPONSES_TOOL], **fields) as stream:
            return stream.get_final_response()

    first = ask(input=QUESTION)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    assert "23" in ask(input=[result], previous_response_id=first.id).output_text


def test_responses_parse(responses):
    class Weather(pydantic.BaseModel):
        city: str
        degrees_celsius: int

    history = [{"role": "user", "content": QUESTION}]
    first = responses.parse(model=MODEL, input=history, tools=[RESPONSES_TOOL])
    (call,) = first.output
    assert call.parsed_arguments == {"city": "Paris"}

    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}]
    second = responses.parse(model=MODEL, input=history, text_format=Weather)
    assert second.output_parsed == Weather(city="Paris", degrees_celsius=23)


def test_a_custom_tool_follows_its_grammar(responses):
    grammar = {
        "type": "grammar",
        "syntax": "lark",
        "definition": 'start: "GET \\"" CITY "\\"\\n"\nCITY: /[A-Z][a-z]{2,9}/',
    }
    tool = FUNCTION | {"type": "custom", "format": grammar}
    (call,) = responses.create(model=MODEL, input=QUESTION, tools=[tool]).output
    assert (call.type, call.input) == ("custom_tool_call", 'GET "Paris"\n')


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_agents_sdk(granite, is_streamed):
    import agents

    agents.set_tracing_disabled(True)  # it would send its traces to OpenAI
    cities = []

    @agents.function_tool(description_override=DESCRIPTION)
    def get_weather(city: str) -> str:
        cities.append(city)
        return FORECAST

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="secret") as client:
            model = agents.OpenAIResponsesModel(MODEL, client)
            agent = agents.Agent("Forecaster", model=model, tools=[get_weather])
            if not is_streamed:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result

    assert "23" in asyncio.run(run()).final_output
    assert cities == ["Paris"]


def test_messages_stream(messages):
    def ask(history):
        fields = {"max_tokens": 100, "tools": [MESSAGES_TOOL], "messages": history}
        with messages.stream(model=MODEL, **fields) as stream:
            return stream.get_final_message()

    history = [{"role": "user", "content": QUESTION}]
    first = ask(history)
    (call,) = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    history += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    second = ask(history)
    assert second.stop_reason == "end_turn"
    assert "23" in second.content[0].text


@pytest.mark.parametrize(
    ("path", "fields", "event_type"),
    [
        ("/v1/responses", {"input": QUESTION, "tools": [RESPONSES_TOOL]}, ResponseStreamEvent),
        ("/v1/responses", {"input": QUESTION, "max_output_tokens": 16}, ResponseStreamEvent),
        (
            "/v1/messages",
            {
                "messages": [{"role": "user", "content": QUESTION}],
                "tools": [MESSAGES_TOOL],
                "max_tokens": 100,
            },
            RawMessageStreamEvent,
        ),
    ],
)
def test_every_event_has_the_clients_type(granite, path, fields, event_type):
    reply = granite.post(path, fields | {"stream": True}, headers={"x-api-key": "secret"})
    lines = [line for line in reply.text.splitlines() if line.startswith("data: ")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert len(events) > 5
    for event in events:
        if event["type"] != "ping":  # the client has no type for it
            pydantic.TypeAdapter(event_type).validate_python(event)


def responses_session(responses):
    """Yields each turn's share of cached prompt tokens."""
    history = []
    for city in ["Paris", "Rome"]:
        history.append({"role": "user", "content": f"What is the weather in {city}?"})
        for _ in ["call", "answer"]:
            fields = {"instructions": INSTRUCTIONS, "tools": [RESPONSES_TOOL], "input": history}
            reply = responses.create(model=MODEL, max_output_tokens=60, **fields)
            yield reply.usage.input_tokens_details.cached_tokens / reply.usage.input_tokens
            history += reply.output
            history += [
                {"type": "function_call_output", "call_id": item.call_id, "output": FORECAST}
                for item in reply.output
                if item.type == "function_call"
            ]


def messages_session(messages):
    history = []
    for city in ["Oslo", "Lima"]:
        history.append({"role": "user", "content": f"What is the weather in {city}?"})
        for _ in ["call", "answer"]:
            billing = f"x-anthropic-billing-header: cch={len(history)};"
            system = [{"type": "text", "text": text} for text in (billing, INSTRUCTIONS)]
            fields = {"system": system, "tools": [MESSAGES_TOOL], "messages": history}
            reply = messages.create(model=MODEL, max_tokens=60, **fields)
            num_cached = reply.usage.cache_read_input_tokens
            yield num_cached / (num_cached + reply.usage.input_tokens)
            history.append({"role": "assistant", "content": reply.content})
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": FORECAST}
                for block in reply.content
                if block.type == "tool_use"
            ]
            if results:
                history.append({"role": "user", "content": results})


def test_a_session_keeps_hitting_the_prefix_cache(responses, messages):
    for session in (responses_session(responses), messages_session(messages)):
        _first, _second, *later = session
        assert min(later) > 0.9
