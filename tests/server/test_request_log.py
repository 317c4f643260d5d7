"""Request ids, the line that each request gets, and `/load`."""

import asyncio
import json
import logging
import re
import socket
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

from manyrail.server.settings import read_settings
from tests.support.server import wait_for
from tests.support.serving import frontend_for

BODY = {"prompt": "a private prompt", "max_tokens": 3, "ignore_eos": True}


def logged_fields(server, request_id):
    pattern = rf"^\S+ INFO \[{re.escape(request_id)}\] (method=.*)\n"
    (line,) = wait_for(lambda: re.findall(pattern, server.log, re.MULTILINE), "the line", 20)
    return dict(field.split("=", 1) for field in line.split())


@pytest.mark.parametrize("stream", [False, True])
def test_the_line_agrees_with_the_usage(server, client, stream):
    request_id = f"usage-{stream}"
    options = {"stream_options": {"include_usage": True}} if stream else {}
    raw = client.completions.with_raw_response.create(
        model="alias",
        prompt=BODY["prompt"],
        max_tokens=3,
        n=2,
        stream=stream,
        extra_body={"ignore_eos": True, "request_id": "the header wins"},
        extra_headers={"X-Request-Id": request_id},
        **options,
    )
    reply = list(raw.parse())[-1] if stream else raw.parse()
    assert reply.id == f"cmpl-{request_id}"
    assert raw.headers["x-request-id"] == raw.headers["request-id"] == request_id

    fields = logged_fields(server, request_id)
    queue, first_token, total = (float(fields.pop(f"{n}_ms")) for n in ("queue", "ttft", "total"))
    assert 0 <= queue <= first_token <= total
    assert fields == {
        "method": "POST",
        "route": "/v1/completions",
        "status": "200",
        "model": "alias",
        "prompt_tokens": str(reply.usage.prompt_tokens),
        "cached_tokens": str(reply.usage.prompt_tokens_details.cached_tokens),
        "generated_tokens": "6",
        "finish_reason": "length",
    }
    assert "private" not in server.log


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("order-17", "order-17"),
        ("a\r\nSet-Cookie: b]\x1b", "a%0D%0ASet-Cookie:%20b%5D%1B"),
        ("é\u2028", "%C3%A9%E2%80%A8"),
        ("x" * 5000, "x" * 200),
        (17, "17"),
    ],
    ids=["plain", "line breaks", "unicode", "long", "number"],
)
def test_a_bodys_id_stays_one_short_word(server, given, used):
    messages = [{"role": "user", "content": "hi"}]
    body = {"messages": messages, "max_tokens": 1, "request_id": given}
    reply = server.post("/v1/chat/completions", body)
    assert reply.json()["id"] == f"chatcmpl-{used}"
    assert reply.headers["x-request-id"] == used
    assert logged_fields(server, used)["model"] == "tiny"


def test_errors_have_an_id_and_a_line_without_their_message(server):
    reply = server.post("/v1/completions", BODY | {"stop": {"private": 1}, "request_id": "bad"})
    assert (reply.status_code, reply.headers["x-request-id"]) == (400, "bad")
    assert "private" in reply.text
    fields = logged_fields(server, "bad")
    assert (fields["status"], fields["finish_reason"]) == ("400", "error")

    reply = server.get("/no%0Awhere?private")
    assert logged_fields(server, reply.headers["x-request-id"])["route"] == "/no%0Awhere"
    assert "private" not in server.log


def test_probes_are_quiet(server):
    for path in ("/health", "/ping", "/load", "/metrics"):
        assert server.get(path, headers={"X-Request-Id": "probe"}).status_code == 200
    assert server.post("/ping").status_code == 200
    logged_fields(server, server.get("/version").headers["x-request-id"])
    assert "[probe]" not in server.log


@pytest.mark.parametrize(("stream", "status"), [(False, "499"), (True, "200")])
def test_a_request_is_load_until_its_client_leaves(server, stream, status):
    body = json.dumps(BODY | {"max_tokens": 10**6, "n": 16, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: left-{status}\r\n"
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: server.metric("num_requests_running"), "the request to run", 20)
        assert server.get("/load").json() == {"server_load": 1}
    fields = logged_fields(server, f"left-{status}")
    assert (fields["status"], fields["finish_reason"]) == (status, "abort")
    assert server.get("/load").json() == {"server_load": 0}
    server.wait_until_idle()


def test_a_500_has_its_id_in_the_headers_and_on_each_line(tiny, monkeypatch):
    from manyrail.server.app import create_app
    from manyrail.server.request_record import RequestTracker
    from manyrail.utils.logs import current_request

    def fail(*_):
        logging.getLogger("manyrail.tokenizing").warning("in a thread")
        raise RuntimeError("a bug")

    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append((current_request.get().request_id, record.msg))
    client = frontend_for(tiny).client
    client.pooling_processor = None
    settings, _ = read_settings({"model": "m", "allowed_origins": "https://app.example"})
    metrics = SimpleNamespace(num_errors_by_status={500: 0})
    app = create_app(client, settings, metrics, RequestTracker(), "127.0.0.1")
    monkeypatch.setattr(client.input_processor.prompt_tokenizer, "tokenize_prompt", fail)
    monkeypatch.setattr(logging.getLogger("manyrail"), "handlers", [handler])

    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return await http.post(
                "http://localhost/v1/completions",
                json=BODY | {"request_id": "mine"},
                headers={"Origin": "https://app.example"},
            )

    reply = asyncio.run(post())
    assert (reply.status_code, reply.headers["x-request-id"]) == (500, "mine")
    assert "x-request-id" in reply.headers["access-control-expose-headers"]
    assert lines == [("mine", "in a thread"), ("mine", "A request failed")]
