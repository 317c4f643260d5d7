import json

import jsonschema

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


def named(name):
    return {"type": "function", "function": {"name": name}}


def check_calls(calls):
    assert calls
    for call in calls:
        schema = {"type": "object", "additionalProperties": False}
        schema |= SCHEMAS[call.function.name] or {}
        jsonschema.validate(json.loads(call.function.arguments), schema)
