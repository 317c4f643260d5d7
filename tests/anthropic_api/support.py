"""The anthropic client on a dictated reply, and the check of what it is sent."""

import json
import random
import re

import anthropic
import httpx2
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from manyrail.server.anthropic.api import AnthropicApi
from tests.support.serving import dictate, frontend_for, process

# It shows all that it gets, and has the markers by which Hermes's calls and <think> are detected.
TEMPLATE = """{% if tools %}[tools] {{ tools | map(attribute='function') | list | tojson }}
{% endif %}{% for m in messages %}
[{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}] {{ '' }}
{%- if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments
  if call.function.arguments is string else call.function.arguments | tojson }}}</tool_call>
{%- endfor %}

{% endfor %}{% if reasoning_effort %}[effort] {{ reasoning_effort }}
{% endif %}{% if add_generation_prompt %}[assistant] {{ '' }}
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

ASK = [{"role": "user", "content": "Hi"}]
BODY = {"model": "m", "max_tokens": 500, "messages": ASK}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "weather", "description": "Gives it.", "input_schema": SCHEMA}]

_EVENT = TypeAdapter(RawMessageStreamEvent)
_ORDER = re.compile(
    "message_start (content_block_start (content_block_delta )+content_block_stop )*"
    "message_delta message_stop "
)


def call(arguments):
    return f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'


def check_no_extra_fields(value):
    if isinstance(value, BaseModel):
        assert not value.model_extra
        value = [getattr(value, name) for name in type(value).model_fields]
    if isinstance(value, list):
        for item in value:
            check_no_extra_fields(item)


def check_message(text):
    message = Message.model_validate_json(text, strict=True)
    check_no_extra_fields(message)
    return message


def check_stream(text):
    """Returns a stream's events, each of which is one of the client's types, in a valid order."""
    events = []
    for record in text.removesuffix("\n\n").split("\n\n"):
        name, data = re.fullmatch(r"event: (\w+)\ndata: (.*)", record).groups()
        events.append(json.loads(data))
        assert events[-1]["type"] == name
        if name == "error":
            check_no_extra_fields(ErrorResponse.model_validate_json(data, strict=True))
        elif name != "ping":
            check_no_extra_fields(_EVENT.validate_json(data, strict=True))
    names = [event["type"] for event in events if event["type"] != "ping"]
    assert names[-1] == "error" or _ORDER.fullmatch(" ".join(names) + " "), names
    return events


def encode(events):
    return b"".join(piece for event in events for piece in event.encode()).decode()


class DictatedApi:
    """The API without an engine."""

    def __init__(self, model, **settings):
        self.frontend = frontend_for(model, served_model_name=["m"], **settings)
        self.api = AnthropicApi(self.frontend.processor)

    def builder(self, **fields):
        return process(self.api.parse_messages, BODY | fields)

    def state(self, **fields):
        return self.builder(**fields).request_states[0]

    def prompt(self, **fields):
        token_ids = self.state(**fields).output.prompt_token_ids
        tokenizer = self.frontend.client.model_metadata.tokenizer
        return tokenizer.backend.decode(token_ids, skip_special_tokens=False)

    def client(self, reply):
        def respond(request):
            builder = self.builder(**json.loads(request.content))
            updates = dictate(self.frontend, builder, reply, random.Random(0))
            if not builder.streaming:
                list(updates)
                text = json.dumps(builder.full_response())
                check_message(text)
                return httpx2.Response(200, json=json.loads(text))
            text = "".join(encode(builder.new_events()) for _ in updates)
            check_stream(text)
            return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})

        http = httpx2.Client(transport=httpx2.MockTransport(respond), trust_env=False)
        return anthropic.Anthropic(
            api_key="none", base_url="http://127.0.0.1", http_client=http, max_retries=0
        )

    def ask(self, reply, **fields):
        """Returns the message that the client makes of a stream, which must equal the plain one."""
        client = self.client(reply)
        plain = client.messages.create(**BODY | fields)
        with client.messages.stream(**BODY | fields) as stream:
            streamed = stream.get_final_message()
        assert without_ids(streamed) == without_ids(plain)
        return streamed


def without_ids(message):
    exclude = {"id": True, "content": {"__all__": {"id"}}}
    return message.model_dump(exclude=exclude, exclude_none=True)
