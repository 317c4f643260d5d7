"""The openai client in front of the Responses API, with dictated replies and no engine."""

import json
import random

import httpx2
import openai
from openai.types.responses import Response, ResponseCustomToolCall, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from manyrail.server import streaming_json
from manyrail.server.context import RequestContext
from manyrail.server.errors import as_api_error
from manyrail.server.responses.api import ResponsesApi
from tests.support.serving import dictate, frontend_for

# It writes a reply back just as a model would have written it.
TEMPLATE = """\
{% for tool in tools or [] %}[tool] {{ tool.function | tojson }}
{% endfor %}{% for m in messages %}[{{ m.role }}] {% if m.reasoning_content %}<think>\
{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% for call in m.tool_calls or [] %}\
<tool_call>{{ '\\n' }}{"name": "{{ call.function.name }}", "arguments": \
{{ call.function.arguments | tojson }}}{{ '\\n' }}</tool_call>{% endfor %}</s>
{% endfor %}[assistant] {{ lead }}{{ reasoning_effort }}"""

ROOM = {"type": "object", "properties": {"room": {"type": "string"}}, "required": ["room"]}
LIGHT = {"type": "function", "name": "light", "parameters": ROOM}
PATCH = {"type": "custom", "name": "patch"}
HOME = {"type": "namespace", "name": "home", "description": "At home.", "tools": [LIGHT, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": ROOM}

_EVENT = TypeAdapter(ResponseStreamEvent)
_EXTRA_FIELDS = {Response: {"store"}, ResponseCustomToolCall: {"status"}}
"""The client has these only in the request, and in the listed form of the same item."""


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def user(content):
    return {"role": "user", "content": content}


def check_response(fields):
    _check_no_unknown_fields(Response.model_validate(_as_documented(fields), strict=True))


def read_events(text):
    """Returns a stream's events, each of which has been checked against the client's types."""
    events = []
    for number, block in enumerate(text.removesuffix("\n\n").split("\n\n")):
        name, data = block.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        response = {"response": _as_documented(event["response"])} if "response" in event else {}
        _check_no_unknown_fields(_EVENT.validate_python(event | response, strict=True))
        events.append(event)
    return events


def _as_documented(response):
    """OpenAI sends the code for an overflow, and Codex reads it, but the client's list lacks it."""
    if response["error"] and response["error"]["code"] == "context_length_exceeded":
        return response | {"error": response["error"] | {"code": "invalid_prompt"}}
    return response


def _check_no_unknown_fields(value):
    if isinstance(value, BaseModel):
        assert (value.model_extra or {}).keys() <= _EXTRA_FIELDS.get(type(value), set()), value
        value = list(value.__dict__.values())
    for child in value if isinstance(value, list) else ():
        _check_no_unknown_fields(child)


class Dictation:
    """`client` gets `reply` as the model's. `state` and `events` are of its latest request."""

    def __init__(self, model, **given):
        given = {"chat_template": TEMPLATE, "tool_call_parser": "hermes"} | given
        self.frontend = frontend_for(model, enable_auto_tool_choice=True, **given)
        frontend = self.frontend
        self.api = ResponsesApi(frontend.client, frontend.processor, frontend.settings)
        self.reply = "OK</s>"
        self.api_key_index = None
        self._rng = random.Random(0)
        self.client = openai.OpenAI(
            base_url="http://localhost/v1",
            api_key="none",
            max_retries=0,
            http_client=httpx2.Client(transport=httpx2.MockTransport(self._handle)),
        )

    @property
    def prompt(self):
        return self.state.output.prompt

    def create(self, reply="OK</s>", **fields):
        self.reply = reply
        return self.client.responses.create(extra_body={"input": "Hi"} | fields)

    def stream(self, reply="OK</s>", **fields):
        self.reply = reply
        with self.client.responses.stream(model="", input="Hi", extra_body=fields) as stream:
            stream.until_done()
        return self.events

    def error(self, **fields):
        response = self.post("/v1/responses", {"input": "Hi"} | fields)
        assert response.status_code in (400, 404), response.text
        return response.json()["error"]

    def post(self, path, body):
        context = RequestContext(api_key_index=self.api_key_index)
        context.error_response = self.api.error_response
        parse = {**self.api.generation_routes(), **self.api.json_routes()}[path]
        try:
            result = parse(body, context).process(())
        except Exception as error:
            sent = context.error_response(as_api_error(error))
            return httpx2.Response(sent.status_code, headers=sent.headers, content=sent.body)
        if isinstance(result, dict):
            return httpx2.Response(200, json=result)
        (self.state,) = result.request_states
        return self._stream(result) if result.streaming else self._whole(result)

    def _handle(self, request):
        response = self.post(request.url.path, json.loads(request.content))
        if "event-stream" in response.headers["content-type"]:
            self.events = read_events(response.text)
        elif response.json().get("object") == "response":
            check_response(response.json())
        return response

    def _whole(self, builder):
        list(dictate(self.frontend, builder, self.reply))
        content = b"".join(streaming_json.encode(builder.lazy_full_response()))
        return httpx2.Response(200, headers={"content-type": "application/json"}, content=content)

    def _stream(self, builder):
        """Has a keep-alive after each step, since the client must accept one anywhere."""
        content = encode(builder.opening_events())
        for _ in dictate(self.frontend, builder, self.reply, self._rng):
            content += encode(builder.new_events())
            if not self.state.output.finished:
                content += encode(builder.keep_alive_events())
        content += encode(builder.closing_events())
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=content)


def encode(events):
    return b"".join(piece for event in events for piece in event.encode())
