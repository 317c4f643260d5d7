import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyrail.server import schemas
from tests.server.sockets import events

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
VALID = {
    "/v1/completions": ({"prompt": "hi", "max_tokens": 2}, schemas.CompletionBody),
    "/v1/chat/completions": (CHAT, schemas.ChatBody),
    "/tokenize": ({"prompt": "hi"}, schemas.TokenizeBody),
    "/detokenize": ({"tokens": [1]}, schemas.DetokenizeBody),
}


@pytest.fixture(scope="module")
def post(server):
    """Sends what `json=` would refuse to: NaN and lone surrogates."""
    with httpx.Client(base_url=server.url, timeout=120) as http:
        yield lambda path, body: http.post(path, content=json.dumps(body))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", float("nan")),
        ("temperature", -1),
        ("top_p", 0),
        ("top_k", -2),
        ("n", 0),
        ("n", 1025),
        ("n", "many"),
        ("seed", 2**70),
        ("max_tokens", -1),
        ("min_tokens", 3),
        ("logprobs", 21),
        ("prompt", []),
        ("prompt", [-1]),
        ("prompt", [301]),
        ("prompt", ["a", 1]),
        ("prompt", "\ud800"),
        ("prompt", None),
        ("stop", [""]),
        ("stop", ["a"] * 257),
        ("stop", "a" * 1025),
        ("stop", ["\udfff"]),
        ("stop_token_ids", [-1]),
        ("allowed_token_ids", [10**6]),
        ("logit_bias", {"301": 1}),
        ("logit_bias", {"\ud800": 1}),
        ("logit_bias", {"1": float("inf")}),
        ("priority", 2**63),
        ("cache_salt", ""),
        ("truncate_prompt_tokens", 0),
        ("best_of", 2),
        ("suffix", "x"),
        ("use_beam_search", True),
        ("response_format", {"type": "xml"}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}),
        ("guided_regex", "a("),
        ("guided_json", "{"),
        ("guided_choice", []),
        ("guided_grammar", "start: nothing"),
        ("structured_outputs", {"choice": ["a"], "regex": "a"}),
        ("structured_outputs", {"regex": "a", "whitespace_pattern": " "}),
        ("logits_processors", ["os.system"]),
        ("lora_path", "adapter"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_or_unsupported_field_is_refused_by_name(post, field, value):
    reply = post("/v1/completions", {"prompt": "hi", "max_tokens": 2} | {field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    if field.startswith(("guided", "response")):
        assert reply.json()["error"]["message"].startswith(field)


def test_two_spellings_of_structured_output_conflict(post):
    body = {"prompt": "hi", "guided_regex": "a", "response_format": {"type": "json_object"}}
    error = post("/v1/completions", body).json()["error"]
    assert error["message"] == "give response_format or guided_regex, not both"


def test_harmless_fields_are_accepted(post):
    extra = {"user": "u", "invented": [1], "suffix": None, "best_of": 1, "top_k": 10**30}
    extra |= {"response_format": {"type": "text"}, "temperature": 1e-300, "stream_options": None}
    assert post("/v1/completions", {"prompt": "hi"} | extra).status_code == 200


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b"9" * 5000]
)
def test_a_body_that_is_not_a_json_object(server, content):
    assert server.post("/v1/completions", content=content).status_code == 400


EDGES = [0, 1, -1, 2, 20, 300, 301, 2**31, 2**63, 2**64, 10**400, 1e-320, 1e308, "", "\ud800", "\0"]
SCALARS = st.one_of(
    st.sampled_from(EDGES),
    st.none(),
    st.booleans(),
    st.integers(-2, 40),
    st.floats(),
    st.text(max_size=8),
)
KEYS = st.sampled_from(
    [
        "role",
        "content",
        "type",
        "text",
        "function",
        "name",
        "arguments",
        "tool_calls",
        "json",
        "regex",
        "choice",
        "grammar",
        "properties",
        "required",
        "1",
        "\ud800",
    ]
)
VALUES = st.recursive(
    SCALARS | st.sampled_from(["user", "text", "none", "required", "object", "f"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "assistant", "tool", "\ud800"])},
        optional={"content": VALUES, "tool_calls": VALUES, "tool_call_id": VALUES},
    ),
    max_size=2,
)
# Right on the outside, so that what is wrong lies deeper than the first check.
FUNCTIONS = st.fixed_dictionaries(
    {"name": st.just("f") | SCALARS},
    optional={
        "parameters": st.dictionaries(KEYS, VALUES, max_size=2),
        **dict.fromkeys(["arguments", "description", "strict"], VALUES),
    },
)
TOOL = st.fixed_dictionaries(
    {"type": st.just("function"), "function": FUNCTIONS}, optional={"id": VALUES}
)
CALLING = st.fixed_dictionaries(
    {"role": st.just("assistant"), "tool_calls": st.lists(TOOL, min_size=1, max_size=2)}
)
SHAPED = st.fixed_dictionaries(
    {
        "tools": st.lists(TOOL, min_size=1, max_size=2),
        "tool_choice": st.sampled_from(["none", "auto", "required"]) | TOOL,
    },
    optional={
        "stream": st.just(True),
        "messages": st.builds(lambda call, rest: [call, *rest], CALLING, MESSAGES),
        "structured_outputs": st.dictionaries(KEYS, VALUES, max_size=1),
        "response_format": VALUES.map(
            lambda schema: {"type": "json_schema", "json_schema": {"schema": schema}}
        ),
    },
)


def fields_of(path):
    return sorted({*VALID[path][1].model_fields, *schemas._UNSUPPORTED})


def check_no_server_error(post, path, changes):
    reply = post(path, VALID[path][0] | changes)
    assert reply.status_code in (200, 400, 404), (changes, reply.text)
    streamed = "event-stream" in reply.headers["content-type"]
    bodies = events(reply) if streamed else [json.loads(reply.text, parse_constant=pytest.fail)]
    assert all(("error" in body) == (reply.status_code != 200) for body in bodies), changes


@pytest.mark.parametrize("path", VALID)
def test_no_field_can_cause_a_server_error(server, post, path):
    before = post(path, VALID[path][0] | {"seed": 0}).json()
    for field in VALID[path][1].model_fields:
        for value in [*EDGES, True, float("nan"), [], [[]], ["\ud800"], {}, {"\ud800": "\ud800"}]:
            if field != "n" or value != 300:  # valid, but slow
                check_no_server_error(post, path, {field: value})

    @settings(max_examples=300)
    @given(
        st.dictionaries(st.sampled_from(fields_of(path)), VALUES, max_size=3),
        st.fixed_dictionaries({}, optional={"stream": st.just(True), "messages": MESSAGES}),
    )
    def combinations(changes, more):
        check_no_server_error(post, path, changes | more)

    combinations()
    after = post(path, VALID[path][0] | {"seed": 0}).json()
    assert after.get("choices", after) == before.get("choices", before)
    server.wait_until_idle()
    assert "Traceback" not in server.log


@settings(max_examples=150)
@given(changes=SHAPED)
def test_no_tool_or_schema_can_cause_a_server_error(post, changes):
    check_no_server_error(post, "/v1/chat/completions", changes)
