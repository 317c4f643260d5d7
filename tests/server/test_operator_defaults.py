"""The settings that give defaults to every request."""

import json
from types import SimpleNamespace

import pytest

from manyrail import LLM
from manyrail.sdk.errors import SettingsError
from manyrail.server.batch.fingerprint import _describe_settings
from manyrail.server.context import RequestContext
from manyrail.server.protocol import ChatCompletionRequest, CompletionRequest
from tests.support.checkpoints import CHAT_TEMPLATE, byte_tokenizer
from tests.support.compare import greedy
from tests.support.serving import frontend_for

MESSAGES = [{"role": "user", "content": "Hi"}]
TEMPLATE = CHAT_TEMPLATE + "{{ enable_thinking }} {{ mood }}"
DEFAULTS = {"enable_thinking": False, "mood": "calm"}


def chat(frontend, **fields):
    body = ChatCompletionRequest(**{"messages": MESSAGES} | fields)
    return frontend.processor.process_chat(body, RequestContext(), ())


def test_overrides_win_over_the_file(tiny_copy):
    stored = {"do_sample": False, "top_k": 5, "top_p": 0.5, "num_beams": 4}
    (tiny_copy / "generation_config.json").write_text(json.dumps(stored))
    overrides = {"temperature": 0.6, "top_k": None, "num_beams": 1}
    frontend = frontend_for(tiny_copy, override_generation_config=overrides)
    assert frontend.client.model_metadata.sampling_defaults == {"temperature": 0.6, "top_p": 0.5}
    assert chat(frontend, temperature=0.1).params.temperature == 0.1
    neutral = frontend_for(
        tiny_copy, generation_config="vllm", override_generation_config=overrides
    )
    assert neutral.client.model_metadata.sampling_defaults == {"temperature": 0.6}


@pytest.mark.parametrize(("asked", "expected"), [(None, 30), (7, 7), (99, 30)])
def test_max_new_tokens_is_a_limit(tiny, asked, expected):
    frontend = frontend_for(tiny, override_generation_config='{"max_new_tokens": 30}')
    body = CompletionRequest(prompt="Hi", max_tokens=asked)
    [completion] = frontend.processor.process_completion(body, RequestContext())
    for state in (completion, chat(frontend, max_tokens=asked)):
        assert state.requests[0].max_tokens == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"override_generation_config": {"max_tokens": 9}}, "did you mean 'max_new_tokens'"),
        ({"override_generation_config": {"num_beams": 4}}, "num_beams=4 is not supported"),
        ({"override_generation_config": {"top_p": 7}}, "override_generation_config, top_p"),
        ({"default_chat_template_kwargs": {"tools": []}}, "cannot set tools"),
    ],
)
def test_a_bad_default_fails_at_start_up(tiny, given, message):
    with pytest.raises(SettingsError, match=message):
        frontend_for(tiny, **given)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "False calm"),
        ({"chat_template_kwargs": {"mood": "glad"}}, "False glad"),
        ({"reasoning_effort": "high"}, "True calm"),
    ],
)
def test_a_request_wins_over_template_defaults(tiny, fields, ending):
    frontend = frontend_for(tiny, chat_template=TEMPLATE, default_chat_template_kwargs=DEFAULTS)
    assert chat(frontend, **fields).output.prompt.endswith(ending)


def test_template_defaults_offline(tiny):
    with LLM(tiny, default_chat_template_kwargs=DEFAULTS, num_kv_blocks=8) as llm:
        [result] = llm.chat(MESSAGES, greedy(1), chat_template=TEMPLATE, use_tqdm=False)
    assert result.prompt == byte_tokenizer().apply_chat_template(
        MESSAGES, chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True, **DEFAULTS
    )


@pytest.mark.parametrize(
    ("content_format", "expected"), [("auto", "a\nb"), ("string", "a\nb"), ("openai", "(a)(b)")]
)
def test_content_format(tiny, content_format, expected):
    template = (
        "{% set content = messages[0].content %}{% if content is string %}{{ content }}"
        "{% else %}{% for part in content %}({{ part.text }}){% endfor %}{% endif %}"
    )
    frontend = frontend_for(
        tiny, chat_template=template, chat_template_content_format=content_format
    )
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert chat(frontend, messages=[{"role": "user", "content": parts}]).output.prompt == expected


@pytest.mark.parametrize(
    ("given", "changes_answers"),
    [
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, True),
        ({"override_generation_config": {"max_new_tokens": 9}}, True),
        ({"default_chat_template_kwargs": DEFAULTS}, True),
        ({"chat_template_content_format": "openai"}, True),
        ({"download_dir": "elsewhere", "hf_token": "hf_x", "language_model_only": True}, False),
    ],
)
def test_which_settings_outdate_a_batch(tiny, given, changes_answers):
    def described(**given):
        client = frontend_for(tiny, **given).client
        client.info = SimpleNamespace(platform="", weight_dtype="", dtype="", cache_dtype="")
        return dict(_describe_settings(client))

    plain = described()
    assert plain.keys().isdisjoint(given)  # so results from before these settings still match
    assert (described(**given) != plain) == changes_answers
