"""Rendering equals `apply_chat_template`, takes what clients send, and drops nothing."""

import copy
import dataclasses
import enum
import json

import numpy as np
import pydantic
import pytest
import transformers

from manyrail import CheckpointError, RequestError
from manyrail.checkpoints.source import ModelSource
from manyrail.text.chat.template import ChatTemplate, read_model_template
from tests.support.checkpoints import CHAT_TEMPLATE, SMOLLM, byte_tokenizer

RICH = """{{ bos_token }}
{% if documents is not none %}{{ raise_exception('no documents') }}{% endif %}
{% if tools %}
  {% for tool in tools %}
{{ tool | tojson(indent=1) }}
  {% endfor %}
{% endif %}
{% for m in messages %}
  {% if m.role == 'hidden' %}{% continue %}{% endif %}
<{{ m.role }}>{{ m.reasoning_content }}
  {%- generation %}{{ m.content | trim }}{% endgeneration %}
  {% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant {{ strftime_now('%%') }}{{ style }}>{% endif %}
"""
TOOL = {"type": "function", "function": {"name": "find", "description": "<é & 'q'>"}}
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": {"q": "é"}}}
USER = {"role": "user", "content": " {{ 7 * 7 }} <b>é</b> "}
TALK = [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "content": "So "}]
TOOL_TALK = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning": "Hm."},
    {"role": "tool", "content": "found", "tool_call_id": "1"},
]
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


def render(messages, source=RICH, **options):
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    return template.render(messages, **options)


def theirs(tokenizer, messages, template_kwargs=None, **options):
    options = {"add_generation_prompt": True} | options | (template_kwargs or {})
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


@pytest.mark.parametrize(
    ("source", "messages", "options"),
    [
        (RICH, TALK, {"template_kwargs": {"style": "terse"}}),
        (RICH, TALK, {"add_generation_prompt": False}),
        (RICH, TALK, CONTINUE),
        (CHAT_TEMPLATE, TALK, CONTINUE),
        (RICH, TOOL_TALK, {"tools": [TOOL]}),
    ],
    ids=["variables", "no prompt", "continued and trimmed", "continued", "tools"],
)
def test_as_transformers_renders(source, messages, options):
    before = copy.deepcopy(messages)
    expected = theirs(byte_tokenizer(), messages, chat_template=source, **options)
    assert render(messages, source, **options) == expected
    assert messages == before


@pytest.mark.real_model
def test_a_real_template():
    source = ModelSource.open(SMOLLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder)
    for messages, options in [([USER], {}), (TALK, {}), (TALK, CONTINUE)]:
        ours = render(messages, read_model_template(source), **options)
        assert ours == theirs(tokenizer, messages, **options)


@pytest.mark.parametrize("in_files", [True, False])
def test_a_second_template_for_tools(tmp_path, in_files):
    tokenizer = byte_tokenizer()
    macro = "\n{% macro show(x) %}({{ x }}){% endmacro %}{{ show(messages) }}\n  "
    tokenizer.chat_template = {"default": macro, "tool_use": RICH}
    tokenizer.save_pretrained(tmp_path, save_jinja_files=in_files)
    source = read_model_template(ModelSource(tmp_path))
    for tools in (None, [TOOL]):
        assert render(TALK, source, tools=tools) == theirs(tokenizer, TALK, tools=tools)


def test_where_a_models_template_is_found(tmp_path):
    source, config = ModelSource(tmp_path), tmp_path / "tokenizer_config.json"
    assert read_model_template(source) is None
    config.write_text('{"chat_template": ["text"]}')
    with pytest.raises(CheckpointError, match="chat_template must be"):
        read_model_template(source)
    config.write_text('{"chat_template": "old"}')
    assert read_model_template(source) == "old"
    (tmp_path / "chat_template.jinja").write_bytes("né\r\nw".encode("utf-8-sig"))
    assert read_model_template(source) == "né\nw"


AS_TEXT = CALL | {"function": {"name": "find", "arguments": json.dumps({"q": "é"})}}
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        *(
            ({"role": role, "content": PARTS}, {"role": role, "content": "a\nb"})
            for role in ("system", "user", "assistant", "tool")
        ),
        ({"role": "developer", "content": "a"}, {"role": "system", "content": "a"}),
        (USER | {"tool_calls": []}, USER),
        (USER | {"tool_calls": None, "function_call": None}, USER),
        (
            {"role": "assistant", "content": None, "tool_calls": [AS_TEXT]},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
        ),
    ],
)
def test_messages_as_clients_send_them(sent, meant):
    assert render([sent]) == theirs(byte_tokenizer(), [meant], chat_template=RICH)


def test_a_template_that_knows_the_developer_role_gets_it():
    source = "{% if messages[0].role == 'developer' %}{{ messages[0].content }}!{% endif %}"
    assert render([{"role": "developer", "content": "a"}], source) == "a!"


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ([], {}, "at least one message"),
        ("Hi", {}, "must be a list"),
        ([{"content": "Hi"}], {}, r"messages\[0\] must be an object with a role"),
        ([USER | {"content": 5}], {}, "text or a list of parts"),
        ([USER | {"content": [{"type": "input_audio"}]}], {}, "'input_audio'; only text"),
        ([USER | {"tool_calls": [{}]}], {}, "without a function's name"),
        ([USER, USER | {"role": "hidden"}], {}, r"no place for messages\[1\] \(role 'hidden'\)"),
        ([USER], {"source": CHAT_TEMPLATE, "tools": [TOOL]}, "no place for tools"),
        (TOOL_TALK, {"source": CHAT_TEMPLATE}, r"no place for the tool calls of messages\[1\]"),
        ([USER], {"tools": TOOL}, "tools must be a list"),
        ([USER], {"tools": [len]}, "tools must be a list"),
        ([USER], {"template_kwargs": ["a"]}, "must be a mapping"),
        ([USER], {"template_kwargs": {"messages": []}}, "cannot set messages"),
        ([USER], {"template_kwargs": {"documents": []}}, "failed: no documents"),
        ([USER], {"continue_final_message": True}, "add_generation_prompt to be false"),
        ([USER], {"source": "{{ 1 / 0 }}"}, "failed: division by zero"),
        ([USER], {"source": "{% for %}"}, "not valid"),
        ([USER], {"source": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        ([USER], {"source": "{{ messages.pop() }}"}, "unsafe"),
        ([USER], {"source": "{{ dict.update(messages[0], a=1) }}{{ messages }}"}, "no attribute"),
        ([USER], {"source": "{{ namespace(__html__=1) }}{{ messages }}"}, "unsafe"),
        ([USER], {"source": "{{ namespace({'_a': 1}) }}{{ messages }}"}, "unsafe"),
        ([USER], {"source": "{% set n = namespace() %}{% set n._a = 1 %}{{ messages }}"}, "unsafe"),
        ([USER], {"source": "{{ messages | tojson(default=range) }}"}, "unexpected keyword"),
    ],
)
def test_refused(messages, options, reason):
    with pytest.raises(RequestError, match=reason):
        render(messages, **options)


def test_a_message_that_the_template_rewrites_is_not_taken_for_dropped():
    assert render([{"role": "user", "content": "hi"}], "{{ messages[0].content | upper }}") == "HI"


@pytest.mark.parametrize(
    ("reach", "inputs"),
    [
        ("path", lambda path: {"template_kwargs": {"path": path}}),
        ("documents[0].path", lambda path: {"template_kwargs": {"documents": [{"path": path}]}}),
        ("tools[0].path", lambda path: {"tools": [TOOL | {"path": path}]}),
        ("messages[0].path", lambda path: {"messages": [USER | {"path": path}]}),
    ],
)
def test_a_template_cannot_call_the_methods_of_its_inputs(tmp_path, reach, inputs):
    options = {"messages": [USER]} | inputs(tmp_path / "file")
    with pytest.raises(RequestError, match="only JSON data, not a PosixPath"):
        render(source=f"{{{{ {reach}.touch() }}}}{RICH}", **options)
    assert not (tmp_path / "file").exists()
    assert USER["content"] in render(source="{{ messages[0].content }}{{ tools }}", **options)


def test_data_in_other_types_and_the_helpers_render_as_in_transformers():
    class Effort(str, enum.Enum):  # noqa: UP042 - this kind prints as its name
        LOW = "low"

    class Note(pydantic.BaseModel):
        text: str

    point = dataclasses.make_dataclass("Point", ["x"])((1, 2))
    variables = {"data": [Effort.LOW, Note(text="a"), point, np.float64(0.5), np.bool_(False)]}
    source = """{% set n = namespace({'a': 1}, self=2) %}{% set n.a = dict(b=n.self) %}
{{ n.a }}{{ dict.fromkeys('ab', 0) | tojson(false, 1) }}{{ data }}{{ messages[0].content }}"""
    expected = theirs(byte_tokenizer(), [USER], variables, chat_template=source)
    assert render([USER], source, template_kwargs=variables) == expected


def test_data_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(RequestError, match="chat_template_kwargs is nested too deeply"):
        render([USER], template_kwargs={"loop": loop})
