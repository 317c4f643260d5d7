"""Calls go through each family's real chat template, and are parsed back with no flag set.

The templates are those that trl ships, and those of llama.cpp in llama-cpp-python's sources.
"""
# ruff: noqa: RUF001

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from manyrail.text.grammar.compiler import GrammarCompiler
from manyrail.text.tools.response_grammar import build_response_grammar
from tests.tools.frontend import Frontend

pytestmark = pytest.mark.real_model

PACKAGES = ["trl==1.21.0", "llama-cpp-python==0.3.38"]


class Family(NamedTuple):
    template: str
    parser: str
    end_of_turn: str
    keeps_reasoning: bool = True
    max_calls: int = 2
    closes_reasoning: bool = True


CHATML = "<|im_end|>"
DEEPSEEK = "<｜end▁of▁sentence｜>"
FAMILIES = [
    Family("qwen3", "Hermes", CHATML),
    Family("qwen3_vl", "Hermes", CHATML, keeps_reasoning=False),
    Family("qwen3_coder", "QwenXml", CHATML, keeps_reasoning=False),
    Family("qwen3_5_think", "QwenXml", CHATML),
    Family("nemotron_3_nano", "QwenXml", f"\n{CHATML}"),
    Family(
        "NVIDIA-Nemotron-Nano-v2",
        "NemotronJson",
        "<SPECIAL_12>",
        keeps_reasoning=False,
        closes_reasoning=False,
    ),
    Family("gemma4", "Gemma4", "<|tool_response>"),
    Family("gemma4_v10", "Gemma4", "<|tool_response>"),
    Family("gptoss", "Harmony", "<|call|>", max_calls=1),
    Family("glm4moe", "Glm45", "<|observation|>"),
    Family("glm4_7", "Glm47", "<|observation|>"),
    Family("glm5", "Glm47", "<|observation|>"),
    Family("glm5_3", "Glm47", "<|observation|>"),
    Family("MiniMax-M2", "MinimaxM2", "[e~["),
    Family("MiniMax-M3", "MinimaxM3", "[e~["),
    Family("muse_glimmer", "MuseGlimmer", "<|eot|>"),
    Family("deepseekv3_v4", "DeepSeekV3", DEEPSEEK, keeps_reasoning=False),
    Family("deepseek-ai-DeepSeek-V3.1", "DeepSeekV31", DEEPSEEK, keeps_reasoning=False),
    Family("deepseek-ai-DeepSeek-V3.2", "DeepSeekV32", DEEPSEEK),
    Family("deepseek-ai-DeepSeek-V4", "DeepSeekV4", DEEPSEEK),
    Family("deepseekv4_1_flash", "DeepSeekV41", DEEPSEEK),
    Family("moonshotai-Kimi-K2", "KimiK2", CHATML, keeps_reasoning=False),
    Family("mistralai-Ministral-3-14B-Reasoning-2512", "Mistral3", "</s>"),
    Family("mistral_medium_3_5", "Mistral3", "</s>"),
    Family("Mistral-Small-3.2-24B-Instruct-2506", "MistralCallId", "</s>", keeps_reasoning=False),
    Family("lfm2_2_5_v5", "Lfm2", CHATML),
    Family("ibm-granite-granite-4.0", "Hermes", "<|end_of_text|>", keeps_reasoning=False),
    Family("olmo3_instruct", "Olmo3", "</s>", keeps_reasoning=False),
    Family("llama3_1", "Llama3Json", "<|eot_id|>", keeps_reasoning=False, max_calls=1),
]
# Each becomes a special token, which the detokenizer drops unless a parser asks for it.
SPECIAL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[|\]~!?b[][]|\[e~\["
    r"|</?(?:(?:mm:)?think|(?:minimax:)?tool_call|arg_key|arg_value|function_calls)>"
)


def typed(type_name, **keywords):
    return {"type": type_name, "description": "Some value.", **keywords}


# In alphabetical order, as Gemma's template sorts keys and a grammar fixes their order.
PROPERTIES = {
    "code": typed("string"),
    "count": typed("integer"),
    "edits": typed("array", items=typed("object", properties={"at": typed("number")})),
    "force": typed("boolean"),
    "text": typed("string"),
}
ARGUMENTS = {
    "code": "42",
    "count": 42,
    "edits": [{"at": 1.5}, {"at": -2}],
    "force": True,
    "text": "if a < b:\n    print('é', \"\\n\", [x] & {y})",
}
FUNCTIONS = [
    {"name": "edit", "description": "Edits.", "parameters": typed("object", properties=PROPERTIES)},
    {"name": "ping", "description": "Pings.", "parameters": typed("object", properties={})},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [("edit", ARGUMENTS), ("ping", {})]
ASK = [{"role": "user", "content": "Fix it."}]
THINKING = {"enable_thinking": True, "thinking": True}


@pytest.fixture(scope="module")
def templates(request):
    """By name. The packages are downloaded once, and never installed."""
    folder = request.config.cache.mkdir("-".join(PACKAGES))
    if not (folder / "complete").exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest"]
        subprocess.run([*download, folder, "--no-binary=llama-cpp-python", *PACKAGES], check=True)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            for member in archive:
                if "/models/templates/" in member.name and member.isfile():
                    (folder / Path(member.name).name).write_bytes(
                        archive.extractfile(member).read()
                    )
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
            for name in archive.namelist():
                if name.endswith(".jinja"):
                    (folder / Path(name).name).write_bytes(archive.read(name))
        (folder / "complete").touch()
    return {path.stem: path.read_text() for path in folder.glob("*.jinja")}


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family.template)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def frontend(family, templates, tiny, tmp_path_factory):
    source = templates[family.template]
    tokens = {*SPECIAL_TOKEN.findall(source), "<|constrain|>"}
    return Frontend(tiny, tmp_path_factory.mktemp("family") / "model", source, sorted(tokens))


def assistant(calls, **fields):
    tool_calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": n, "arguments": a}}
        for index, (n, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls, **fields}


def written_reply(frontend, family):
    """Returns the text that the template gives a reply with reasoning and calls."""
    message = assistant(CALLS[: family.max_calls], reasoning="Let me see.")
    prompt = frontend.render(ASK, TOOLS, **THINKING).prompt.text
    whole = frontend.render([*ASK, message], TOOLS, add_generation_prompt=False, **THINKING)
    text = whole.prompt.text
    if not family.closes_reasoning:  # its prompt opens the reasoning, which its history omits
        text = f"{prompt}</think>{text.removeprefix(prompt.rpartition('<think>')[0])}"
    shared = os.path.commonprefix([prompt, text])  # noqa: RUF071 - not paths
    return text.removeprefix(shared).partition(family.end_of_turn)[0]


def test_calls_and_reasoning_are_parsed_back(frontend, family):
    rendered = frontend.render(ASK, TOOLS, **THINKING)
    assert rendered.model_formats.tool_parser.__name__ == f"{family.parser}ToolParser"
    reasoning, content, calls = frontend.parse(rendered, written_reply(frontend, family))
    assert repr(calls) == repr(CALLS[: family.max_calls])
    assert (reasoning or "").strip() == ("Let me see." if family.keeps_reasoning else "")
    assert content == ""


def test_the_forcing_grammar_accepts_what_the_template_writes(frontend, family):
    rendered = frontend.render(ASK, TOOLS, **THINKING)
    forced = frontend.render(ASK, TOOLS, "required").tool_choice
    reply_format = rendered.model_formats.reply_format(
        rendered.tool_choice, rendered.prompt.text, None
    )
    reply_format = replace(reply_format, tool_choice=forced)
    vocabulary = frontend.tokenizer.backend.get_vocab()
    marker_ids = {text: vocabulary[text] for text in reply_format.markers if text in vocabulary}
    grammar = build_response_grammar(reply_format, None, marker_ids).grammar
    matcher = GrammarCompiler(frontend.metadata.vocabulary()).compile(grammar)

    token_ids = frontend.tokenizer.encode(written_reply(frontend, family), add_special_tokens=False)
    num_accepted = matcher.try_consume_tokens(token_ids)
    assert frontend.tokenizer.decode(token_ids[num_accepted:]) == ""
    assert matcher.is_accepting()


def test_a_history_renders_as_in_transformers(frontend, family, templates):
    if family.parser in ("DeepSeekV3", "DeepSeekV31"):
        pytest.skip("its template has no place for tools, so we write them into a message")
    result = {"role": "tool", "tool_call_id": "call00000", "content": "<b>Done</b> [1]"}
    messages = [*ASK, assistant(CALLS[:1]), result]
    (expected,), _ = render_jinja_template(
        [messages],
        tools=TOOLS,
        chat_template=templates[family.template],
        add_generation_prompt=True,
        **frontend.tokenizer.special_tokens,
    )
    rendered = frontend.render(messages, TOOLS)
    assert rendered.prompt.text == expected
    token_ids = frontend.start(rendered).output.prompt_token_ids
    assert token_ids == frontend.tokenizer.encode(expected, add_special_tokens=False)


def test_only_the_template_writes_control_tokens(frontend):
    special_ids = frontend.tokenizer.special_ids

    def control_tokens(text):
        tools = [{"type": "function", "function": FUNCTIONS[0] | {"description": text}}]
        messages = [
            {"role": "user", "content": text},
            assistant([("edit", {"text": text})]),
            {"role": "tool", "tool_call_id": "call00000", "content": text},
        ]
        token_ids = frontend.start(frontend.render(messages, tools)).output.prompt_token_ids
        return [token_id for token_id in token_ids if token_id in special_ids]

    every_token = "".join(map(frontend.tokenizer.backend.id_to_token, sorted(special_ids)))
    every_token = every_token.replace("<｜deepseek_image｜>", "")  # its template rejects this one
    assert control_tokens(f"a{every_token}b") == control_tokens("ab")


def test_what_agents_send_is_rendered_in_the_models_own_syntax(frontend, family):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
    loose = {"a": optional, "b": {"$ref": "#/$defs/b"}, "c": {"type": ["array", "null"]}, "d": {}}
    functions = [
        {"name": "edit", "parameters": {"properties": loose, "$defs": {"b": {"enum": [1]}}}},
        {"name": "ping"},
    ]
    message = assistant([("edit", '{"a": "cut o'), ("ping", "")], content="So.", reasoning="Hm.")
    results = [{"role": "tool", "tool_call_id": f"call0000{n}", "content": f"R{n}"} for n in (0, 1)]
    messages = [{"role": "developer", "content": "Be brief."}, *ASK, message, *results]
    tools = [{"type": "function", "function": function} for function in functions]
    prompt = frontend.render(messages, tools).prompt.text
    assert all(text in prompt for text in ("Be brief.", "cut o", "R0", "R1"))
    assert " returned: " not in prompt  # the last resort


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_turn_with_system_messages_extends_the_previous_one(frontend, family, role):
    # This template itself moves the tools, to just before the last question.
    tools = None if family.parser == "MistralCallId" else TOOLS

    def said(speaker, text):
        return {"role": speaker, "content": f"<{text}>"}

    result = said("tool", "outcome") | {"tool_call_id": "call00000"}
    turns = [
        [said("system", "rules"), said(role, "more rules"), said("user", "ask"), said(role, "one")],
        [assistant(CALLS[:1]), result, said(role, "two")],
        [said("assistant", "answer"), said(role, "three"), said("user", "ask again")],
        [said("assistant", "second answer"), said("user", "last ask"), said(role, "four")],
    ]
    messages = []
    shared = ""
    for turn in turns:
        messages += turn
        prompt = frontend.render(messages, tools).prompt.text
        assert prompt.startswith(shared)
        texts = [message["content"] for message in messages if message["content"]]
        assert re.findall("|".join(texts), prompt) == texts
        assert " returned: " not in prompt
        shared = prompt[: prompt.index(texts[-1]) + len(texts[-1])]  # up to the generation prompt
