"""Limits, and clients that disconnect or stall."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from manyrail import SamplingParams
from tests.server.sockets import ENDLESS, connect, events, head, read_all, start_request
from tests.support.server import running_server, wait_for

SHORT = {"prompt": "a", "max_tokens": 2}
CAPACITY = 200


@pytest.fixture(scope="module")
def small(tiny):
    flags = ["--max-num-seqs", 2, "--max-queue-length", CAPACITY - 2, "--max-body-bytes", "10k"]
    with running_server(tiny, *flags, "--max-json-depth", 5, "--client-timeout", 2) as server:
        yield server
        assert "Traceback" not in server.log


def aborted(server):
    return server.metric("request_success_total", finished_reason="abort")


def sequences_taken(server):
    """Running, waiting or run to their end."""
    counted = r"^vllm:(?:num_requests_\w+\S+|request_success_total\S+length\S+) (\S+)$"
    return sum(map(float, re.findall(counted, server.get("/metrics").text, re.MULTILINE)))


def has_full_capacity(server):
    return server.post("/v1/completions", SHORT | {"n": CAPACITY}).status_code == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_a_running_request(small, stream):
    before = aborted(small)
    with start_request(small, ENDLESS | {"n": CAPACITY, "stream": stream}):
        wait_for(lambda: small.metric("kv_cache_usage_perc"), "the request to run")
    small.wait_until_idle()
    assert aborted(small) - before > CAPACITY / 2
    assert has_full_capacity(small)


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_a_queued_request(small, stream):
    before, taken = aborted(small), sequences_taken(small)
    with start_request(small, ENDLESS | {"n": CAPACITY - 3}):
        wait_for(lambda: small.metric("num_requests_running"), "the first request to run")
        queued = start_request(small, ENDLESS | {"n": 3, "stream": stream})
        wait_for(lambda: sequences_taken(small) - taken == CAPACITY, "the second to queue")
        queued.close()
        wait_for(lambda: aborted(small) == before + 3, "the queued request to be aborted")
        # None is running between the end of one pair of samples and the start of the next.
        wait_for(lambda: small.metric("num_requests_running") == 2, "the first request to go on")
    small.wait_until_idle()


def test_a_full_queue_answers_429(small):
    with start_request(small, ENDLESS | {"n": CAPACITY - 1}):
        wait_for(lambda: small.metric("num_requests_waiting"), "the queue to fill")
        refused = small.post("/v1/completions", SHORT | {"n": 2})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert small.metric("request_errors_total", status="429") >= 1
        assert small.get("/health").status_code == 200
    small.wait_until_idle()
    assert has_full_capacity(small)


def test_a_request_that_could_never_be_held_is_not_told_to_retry(small):
    refused = small.post("/v1/completions", {"prompt": ["a", "b"], "n": 101})
    assert refused.status_code == 400
    assert "202" in refused.text
    assert "200" in refused.text


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_delays_nobody_and_is_dropped(small, stream):
    # Far more output than the sockets' buffers hold, from little work.
    body = {"prompt": "p" * 200, "n": CAPACITY - 1, "max_tokens": 2, "stream": stream}
    body |= {"echo": True, "logprobs": 20, "return_tokens_as_token_ids": True}
    with start_request(small, body, receive_buffer=2048) as stalled:
        stalled.recv(1)
        assert not has_full_capacity(small)
        assert small.post("/v1/completions", SHORT).status_code == 200
        wait_for(lambda: has_full_capacity(small), "the stalled client to be dropped")
        received = b""
        with contextlib.suppress(ConnectionError):
            while piece := stalled.recv(1 << 16):
                received += piece
        assert b"[DONE]" not in received
        assert b"usage" not in received
    small.wait_until_idle()


def test_the_body_is_capped_while_it_is_read(small):
    with connect(small) as declared, connect(small) as chunked:
        declared.sendall(head("Content-Length: 10001"))
        chunked.sendall(head("Transfer-Encoding: chunked") + b"2711\r\n" + b" " * 0x2711 + b"\r\n")
        assert declared.recv(12) == chunked.recv(12) == b"HTTP/1.1 413"
    exact = json.dumps(SHORT).ljust(10_000)
    assert small.post("/v1/completions", content=exact).status_code == 200


def test_a_body_that_never_arrives_releases_its_reservation(small):
    connection = connect(small)
    connection.sendall(head("Content-Length: 100") + b"{")
    assert read_all(connection).startswith("HTTP/1.1 408")
    assert has_full_capacity(small)


def test_nesting(small):
    assert small.post("/v1/completions", SHORT | {"x": [[[[1]]]]}).status_code == 200
    assert "more than 5 levels" in small.post("/v1/completions", SHORT | {"x": [[[[[]]]]]}).text


def test_a_body_of_very_many_values_is_read_like_any_other(server):
    tokens = server.post("/tokenize", {"prompt": "é a", "add_special_tokens": False}).json()[
        "tokens"
    ]
    body = json.dumps({"tokens": tokens * 60_000})
    assert server.post("/detokenize", content=body).json() == {"prompt": "é a" * 60_000}
    assert "not valid JSON" in server.post("/detokenize", content=body[:-1]).text


def test_tokenizing_does_not_hold_the_event_loop(server):
    # Each of these is short enough to be tokenized whole.
    body = {"prompt": ["word " * 12_000] * 33, "truncate_prompt_tokens": 1024}
    with start_request(server, body) as slow:
        slow.setblocking(False)
        answered_meanwhile = 0
        while True:
            with contextlib.suppress(BlockingIOError):
                assert slow.recv(12) == b"HTTP/1.1 400"
                break
            answered_meanwhile += server.get("/health").status_code == 200
    assert answered_meanwhile > 5


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\n"])
def test_a_connection_that_never_finishes_its_headers_is_closed(small, sent):
    connection = connect(small)
    connection.sendall(sent)
    assert read_all(connection) == ""


def test_bodies_together_are_bounded_too(small):
    with contextlib.ExitStack() as stack:
        for _ in range(33):
            stack.enter_context(connect(small)).sendall(head("Content-Length: 10000") + b" " * 9999)
        full = lambda: small.post("/tokenize", {"prompt": "a" * 9900})  # noqa: E731
        wait_for(lambda: "bytes of requests" in full().text, "the bodies to be counted")
    wait_for(lambda: has_full_capacity(small), "the reservations to be released")


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def reset_peak_mib(server):
    """An earlier test's peak would hide this one's."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    return peak_mib(server)


def test_a_huge_prompt_is_refused_without_the_memory_to_tokenize_it(server):
    before = reset_peak_mib(server)
    refused = server.post("/v1/completions", {"prompt": "a, " * 2_500_000})
    assert "about 7500000 tokens, but the maximum context length is 1024" in refused.text
    assert peak_mib(server) - before < 200


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_huge_prompt_is_truncated_without_the_memory_to_tokenize_it(server, path):
    def fields(text):
        if "chat" in path:
            return {"messages": [{"role": "user", "content": text}]}
        return {"prompt": text}

    before = reset_peak_mib(server)
    options = {"truncate_prompt_tokens": 100, "max_tokens": 1, "return_token_ids": True}
    reply = server.post(path, fields("a, " * 2_300_000) | options).json()
    kept = (reply if "chat" in path else reply["choices"][0])["prompt_token_ids"]
    assert kept == server.post("/tokenize", fields("a, " * 100)).json()["tokens"][-100:]
    assert peak_mib(server) - before < 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_response_is_built_only_as_it_is_read(server, stream):
    before = reset_peak_mib(server)
    body = {"prompt": "p" * 1000, "n": 180, "max_tokens": 0, "echo": True, "logprobs": 20}
    with start_request(server, body | {"stream": stream, "return_tokens_as_token_ids": True}) as c:
        assert b'"tokens":["token_id:' in c.makefile("rb").read(2000)
        assert peak_mib(server) - before < 100
    server.wait_until_idle()


def test_a_response_of_many_slices_is_complete(server, llm):
    prompt = "é\u2028" * 150
    body = {"prompt": prompt, "n": 2, "max_tokens": 1, "echo": True, "logprobs": 20}
    plain = server.post("/v1/completions", body | {"seed": 1})
    streamed = server.post("/v1/completions", body | {"seed": 1, "stream": True})
    assert len(plain.content) > 4 << 16
    assert streamed.content.isascii()
    chunks = [event["choices"][0] for event in events(streamed)]
    assert sorted(chunks, key=lambda choice: choice["index"]) == plain.json()["choices"]
    (offline,) = llm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0))
    scored = zip(offline.prompt_token_ids[1:], offline.prompt_logprobs[1:], strict=True)
    expected = [position[token_id].logprob for token_id, position in scored]
    assert chunks[0]["logprobs"]["token_logprobs"][1:-1] == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": "p" * 1000, "n": 200, "echo": True, "logprobs": 20}, "could hold 4212600"),
        ({"x": [[]] * 500_001}, "opening brackets"),
        ({"stop_token_ids": [1] * 4097}, "4097 entries"),
        ({"bad_words": ["é" * 1000] * 9}, "18000 bytes in all; the limit is 16384"),
    ],
)
def test_small_requests_cannot_ask_for_unbounded_work(server, body, cause):
    refused = server.post("/v1/completions", SHORT | body)
    assert (refused.status_code, cause in refused.text) == (400, True), refused.text


def test_headers_are_bounded_and_bodies_are_not_counted(server):
    large = "x" * (2 << 20)
    assert server.get("/health", headers={"Cookie": large[: 1 << 19]}).status_code == 200
    assert server.post("/v1/completions", SHORT | {"padding": large}).status_code == 200
    with connect(server) as connection:
        connection.sendall(f"GET /health HTTP/1.1\r\nCookie: {large}".encode()[: (1 << 20) + 1])
        assert connection.recv(1024).startswith(b"HTTP/1.1 400")
