import json
import re
from functools import partial

import psutil

from tests.server.sockets import ENDLESS, read_all, start_request
from tests.support.server import wait_for

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


def replicas_of(server):
    """Their processes, in order, as the log gives them."""
    found = re.search(r"replicas are ready, in processes (.*)", server.log)
    return [psutil.Process(int(pid)) for pid in found[1].split(",")]


def complete(server, **body):
    return server.post("/v1/completions", body).raise_for_status().json()


def by_replica(server, name, **labels):
    return [server.metric(name, engine=engine, **labels) for engine in "01"]


def occupy(server, num_samples):
    """A request that has started and fills an idle replica for long, and that replica's index."""
    before = by_replica(server, "num_requests_running")
    connection = start_request(server, ENDLESS | {"n": num_samples})
    index = _wait_for_growth(server, "num_requests_running", before)
    tokens = partial(server.metric, "generation_tokens_total", engine=str(index))
    count = tokens()
    wait_for(lambda: tokens() > count, "the request to start")
    return connection, index


def enqueue(server, body):
    """A request that waits, and its replica's index. It needs more samples than end meanwhile."""
    before = by_replica(server, "num_requests_waiting")
    return start_request(server, body), _wait_for_growth(server, "num_requests_waiting", before)


def _wait_for_growth(server, name, before):
    def grown():
        return [at for at, now in enumerate(by_replica(server, name)) if now > before[at]]

    return wait_for(grown, f"{name} to grow")[0]


def assert_gives(connection, results):
    head, _, body = read_all(connection).partition("\r\n\r\n")
    assert head.startswith("HTTP/1.1 200"), body
    texts = [choice["text"] for choice in json.loads(body)["choices"]]
    assert texts == [sample.text for result in results for sample in result.outputs]
