"""Dying processes, shutdown, and too little cache. No hang, no orphan, every block returned."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from manyrail import SamplingParams
from tests.server.sockets import ENDLESS, connect, events, read_all, start_request
from tests.support.checkpoints import random_model, write_checkpoint
from tests.support.server import is_gone, running_server, wait_for

pytestmark = pytest.mark.slow  # each test needs a server of its own


def start_two(server, body):
    """A plain and a streamed request, both known to have reached the engine."""
    connections = [start_request(server, body | {"stream": stream}) for stream in (False, True)]
    gauges = ("num_requests_running", "num_requests_waiting")
    wait_for(lambda: sum(map(server.metric, gauges)) > body["n"], "both requests to arrive")
    return connections


def test_when_the_engine_dies_waiters_get_errors_and_the_server_fails(tiny):
    with running_server(tiny, "--max-num-seqs", 2) as server:
        plain, streamed = start_two(server, ENDLESS | {"n": 100})
        folder = Path(server.engine.cmdline()[-1])
        server.engine.kill()
        assert read_all(plain).startswith("HTTP/1.1 503")
        assert 'data: {"error":{"message":"the engine\'s process was killed' in read_all(streamed)
        assert server.process.wait(60) == 1
        assert "ran out of memory" in server.log
        assert "Traceback" not in server.log
        assert not folder.exists()


@pytest.mark.parametrize("loaded", [True, False], ids=["serving", "loading"])
def test_the_engine_does_not_outlive_a_killed_api_server(tiny, loaded):
    with running_server(tiny, wait=loaded) as server:
        engine = server.engine
        folder = Path(engine.cmdline()[-1])
        server.process.kill()
        wait_for(lambda: is_gone(engine), "the engine to exit")
        assert not folder.exists()


def test_health_follows_the_engines_progress(tiny):
    with running_server(tiny, "--engine-timeout", 2, "--rank-timeout", 120) as server:
        engine = server.engine
        engine.suspend()
        try:
            wait_for(lambda: "no progress" in server.get("/health").text, "health to fail")
            assert server.get("/health").status_code == 503
        finally:
            engine.resume()
        wait_for(lambda: server.get("/health").status_code == 200, "health to return")


def test_a_suspended_engine_fails_its_waiters_and_the_server(tiny):
    with running_server(tiny, "--max-num-seqs", 2, "--rank-timeout", 0.5) as server:
        plain, streamed = start_two(server, ENDLESS | {"n": 100})
        engine = server.engine
        engine.suspend()
        assert server.process.wait(30) == 1
        assert read_all(plain).startswith("HTTP/1.1 503")
        assert "has been stopped for 0.5 s (rank_timeout)" in read_all(streamed)
        assert is_gone(engine)


def test_sigterm_drains_and_then_exits(tiny):
    def refuses_connections():
        try:
            connect(server).close()
        except ConnectionError:
            return True

    num_samples = 20  # so many that they cannot all end between two looks at the metrics
    timeouts = ("--rank-timeout", 120, "--shutdown-timeout", 120)
    with running_server(tiny, "--max-num-seqs", 1, *timeouts) as server:
        plain, streamed = start_two(server, ENDLESS | {"n": num_samples})
        engine = server.engine
        engine.suspend()  # so that the requests are certain to be unfinished
        for process in (server.process, engine):  # as a service manager does it
            process.terminate()
        try:
            wait_for(refuses_connections, "the port to close")
        finally:
            engine.resume()
        for reply in map(read_all, (plain, streamed)):
            assert reply.count('"finish_reason":"length"') == num_samples
        assert server.process.wait(60) == 0
        assert is_gone(engine)


def test_draining_has_a_limit(tiny):
    with running_server(tiny, "--max-num-seqs", 2, "--shutdown-timeout", 0.1) as server:
        connections = start_two(server, ENDLESS | {"n": 100})
        server.process.send_signal(signal.SIGINT)
        assert all("the server is shutting down" in read_all(c) for c in connections)
        assert server.process.wait(60) == 0


def test_a_cache_too_small_for_the_load_changes_no_answer(tiny, llm):
    options = [{"seed": seed, "max_tokens": 150, "ignore_eos": True, "n": 2} for seed in range(12)]
    expected = llm.generate(["load"] * 12, [SamplingParams(**o) for o in options])
    with running_server(tiny, "--num-kv-blocks", 14) as server, ThreadPoolExecutor(12) as pool:
        replies = pool.map(
            lambda o: server.post("/v1/completions", {"prompt": "load"} | o), options
        )
        for reply, result in zip(replies, expected, strict=True):
            assert [c["text"] for c in reply.json()["choices"]] == [o.text for o in result.outputs]
        assert server.metric("num_preemptions_total") > 0
        refused = server.post("/v1/completions", {"prompt": [1] * 300})
        assert "300 tokens, but the maximum context length is 224" in refused.text
        server.wait_until_idle()


def test_nan_fails_its_own_request_alone(tmp_path):
    model = random_model("llama")
    model.model.embed_tokens.weight[13] = float("nan")
    good = {"prompt": [1, 2], "temperature": 0, "max_tokens": 200, "logit_bias": {13: -100}}
    with running_server(write_checkpoint(tmp_path, model=model)) as server:
        alone = server.post("/v1/completions", good).json()["choices"][0]["text"]
        beside = start_request(server, good)
        assert server.post("/v1/completions", {"prompt": [13]}).status_code == 500
        (event,) = events(server.post("/v1/completions", {"prompt": [13], "stream": True}))
        assert "not finite" in event["error"]["message"]
        assert f'"text":{msgspec.json.encode(alone).decode()}' in read_all(beside)
        server.wait_until_idle()


def test_a_failure_to_start_is_one_clear_line(tiny_copy):
    def last_log_line(*flags):
        with running_server(tiny_copy, *flags, wait=False) as server:
            assert server.process.wait(120) == 1
            assert "Traceback" not in server.log
            return server.log.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in last_log_line("--port", taken.getsockname()[1])
    assert "did you mean 'hermes'" in last_log_line("--tool-call-parser", "hermse")
    (tiny_copy / "model.safetensors").write_bytes(b"torn")
    assert "model.safetensors" in last_log_line()
