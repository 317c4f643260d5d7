import json
from itertools import pairwise

import jsonschema

from manyrail import CompletionOutput
from manyrail.text.tools.reply_format import ReplyFormat
from manyrail.text.tools.tool_choice import ToolChoice
from tests.support.checkpoints import EOS

_MARKERS = "<think> </think> <tool_call> </tool_call> <|python_tag|> [TOOL_CALLS] [ARGS]"
MARKERS = {marker: token_id for token_id, marker in enumerate(_MARKERS.split(), EOS + 1)}

# Like Mistral's, it takes back only ids of nine letters and digits.
TEMPLATE = """{% if tools %}[tools] {{ tools | map(attribute='function.name') | join(',') }}
{% endif %}{% for m in messages %}[{{ m.role }}] {{ m.content }}
{%- for call in m.tool_calls or [] %}
{% if call.id | length != 9 or not call.id.isalnum() %}{{ raise_exception('bad id') }}{% endif %}
{{ call.function.name }}({{ call.function.arguments | tojson }})
{%- endfor %}

{% endfor %}[assistant] {{ lead }}"""

SCHEMAS = {
    "set": {
        "type": "object",
        "properties": {"on": {"type": "boolean"}, "où": {"$ref": "#/$defs/room"}},
        "required": ["on", "où"],
        "$defs": {"room": {"enum": ["hall", "café"]}},
    },
    "set_level": {
        "properties": {"level": {"type": "integer", "minimum": 1, "maximum": 9}},
        "required": ["level"],
    },
    "reset": None,
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
ASK = [{"role": "user", "content": "Lights!"}]

# It has the features of the grammar that Codex sends for its patches.
EDITS = """
start: "== Edits" LF edit+ footer
footer: "== Done" LF?

edit: removal | rewrite
removal: "! " path LF
rewrite: "@ " path LF lines?
path: /(.+)/
lines: (added | ("-" | " ") /(.+)/ LF)+
added: "+" /(.*)/ LF -> line

%import common.LF
"""
EDITS_REGEX = r"== Edits\n(! .+\n|@ .+\n(\+.*\n|[- ].+\n)*)+== Done\n?"


def named(name):
    return {"type": "function", "function": {"name": name}}


def function(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def custom(name, definition=None, syntax="lark"):
    fields = {"name": name}
    if definition is not None:
        grammar = {"syntax": syntax, "definition": definition}
        fields["format"] = {"type": "grammar", "grammar": grammar}
    return {"type": "custom", "custom": fields}


def check_calls(calls):
    assert calls
    for call in calls:
        schema = {"type": "object", "additionalProperties": False}
        schema |= SCHEMAS[call.function.name] or {}
        jsonschema.validate(json.loads(call.function.arguments), schema)


def cut(text, places):
    """Cuts text into chunks, at fractions of its length."""
    ends = sorted(round(place * len(text)) for place in places)
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


def parse_reply(
    chunks, parser, schemas, reasoning=None, is_open=False, is_parallel=True, finish_reason="stop"
):
    """Returns a reply's reasoning, its content, and each call's name and arguments."""
    reply_format = ReplyFormat(ToolChoice("auto", schemas, is_parallel), parser, reasoning, is_open)
    output = CompletionOutput(0)
    reader = reply_format.create_parser(output)
    for chunk in chunks:
        reader.feed(chunk)
    output.finish_reason = finish_reason
    reader.finish()
    calls = [(call.function.name, call.function.arguments) for call in output.tool_calls]
    return output.reasoning, output.text, calls
