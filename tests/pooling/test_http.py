"""The pooling routes of a real server, through the `openai` and `cohere` clients."""

import json
import re
import subprocess
import sys

import cohere
import numpy as np
import openai
import pytest

from manyrail import LLM, PoolingParams
from tests.pooling import support
from tests.pooling.support import TEXTS
from tests.server.sockets import connect
from tests.support.server import running_server, wait_for

pytestmark = pytest.mark.slow

POOLING_ROUTES = [
    "/v1/embeddings",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/score",
    "/v1/score",
    "/classify",
]


def server_fixture(write, *flags, **options):
    """Its `llm` is the same model offline."""

    @pytest.fixture(scope="module")
    def served(tmp_path_factory):
        folder = write(tmp_path_factory.mktemp("model"), **options)
        with running_server(folder, "--served-model-name=m", *flags) as server, LLM(folder) as llm:
            server.llm = llm
            yield server

    return served


embedder = server_fixture(
    support.write_decoder_embedder, "--api-key", "A", "B", prompts={"query": "Q: "}
)
reranker = server_fixture(support.write_decoder_reranker, "--scheduling-policy=priority")


def post(server, path, key="A", **body):
    return server.request(
        "POST", path, content=json.dumps(body), headers={"Authorization": f"Bearer {key}"}
    )


def refusal(server, path, **body):
    response = post(server, path, **body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def offline_scores(server, *args, **options):
    return [output.outputs.score for output in server.llm.score(*args, **options)]


@pytest.mark.parametrize("encoding_format", [openai.omit, "float"])  # the default is base64
def test_the_openai_client_embeds(embedder, encoding_format):
    def embed(inputs, **options):
        with embedder.client("A") as client:
            reply = client.embeddings.create(
                model="m", input=inputs, encoding_format=encoding_format, **options
            )
        assert [item.index for item in reply.data] == list(range(len(reply.data)))
        return [item.embedding for item in reply.data], reply.usage.total_tokens

    expected = embedder.llm.embed(TEXTS)
    vectors = [output.outputs.embedding for output in expected]
    ids = [output.prompt_token_ids for output in expected]
    assert embed(TEXTS) == embed(ids) == (vectors, sum(map(len, ids)))
    assert embed(TEXTS[0]) == embed(ids[0]) == (vectors[:1], len(ids[0]))

    (short,) = embedder.llm.embed(
        "a", pooling_params=PoolingParams(dimensions=3), prompt_name="query"
    )
    actual, _ = embed("a", dimensions=3, extra_body={"prompt_name": "query"})
    assert actual == [short.outputs.embedding]


def test_openais_largest_batch_is_served_and_counted(embedder):
    names = ["prompt_tokens_total", "request_success_total", "e2e_request_latency_seconds_count"]
    before = np.array([embedder.metric(name) for name in names])
    texts = [str(number) for number in range(2048)]
    with embedder.client("A") as client:
        reply = client.embeddings.create(model="m", input=texts)
    assert len(reply.data) == 2048
    assert reply.data[-1].embedding == embedder.llm.embed(texts[-1])[0].outputs.embedding
    growth = [embedder.metric(name) for name in names] - before
    assert growth.tolist() == [reply.usage.prompt_tokens, 2048, 2048]
    assert embedder.metric("generation_tokens_total") == 0
    assert embedder.metric("time_to_first_token_seconds_count") == 0


@pytest.mark.parametrize("client_type", [cohere.Client, cohere.ClientV2])
def test_the_cohere_clients_rerank(reranker, client_type):
    scores = offline_scores(reranker, "a dog", TEXTS)
    best = sorted(enumerate(scores), key=lambda item: -item[1])[:3]
    with client_type("none", base_url=reranker.url) as client:
        reply = client.rerank(model="m", query="a dog", documents=TEXTS, top_n=3)
        with pytest.raises(cohere.BadRequestError, match=r"documents\[1\] with its query has"):
            client.rerank(model="m", query="a dog", documents=["a", "a" * 5000])
    assert [(result.index, result.relevance_score) for result in reply.results] == best
    assert reply.meta.tokens.input_tokens == sum(
        len(output.prompt_token_ids) for output in reranker.llm.score("a dog", TEXTS)
    )


def test_coheres_own_fields(reranker):
    with cohere.Client("none", base_url=reranker.url) as client:
        request = {"model": "m", "query": "a", "documents": [{"text": "b", "title": "T"}]}
        (result,) = client.rerank(**request, return_documents=True).results
        assert (result.document.text, result.document.title) == ("b", "T")
        assert client.rerank(**request, return_documents=False).results[0].document is None
        with pytest.raises(cohere.BadRequestError, match="rank_fields is not supported"):
            client.rerank(**request, rank_fields=["title"])
    with cohere.ClientV2("none", base_url=reranker.url) as client:
        reply = client.rerank(
            model="m", query="a", documents=["bcd" * 5000], max_tokens_per_doc=2, priority=1
        )
    assert [reply.results[0].relevance_score] == offline_scores(reranker, "a", "bc")


@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "documents")])
def test_scores(embedder, reranker, names):
    for server, path in ((embedder, "/score"), (reranker, "/v1/score")):
        for pair in (("a", "b"), ("a", TEXTS), (TEXTS[::-1], TEXTS)):
            data = post(server, path, **dict(zip(names, pair, strict=True))).json()["data"]
            assert [item["score"] for item in data] == offline_scores(server, *pair)


def test_classes(reranker):
    (expected,) = reranker.llm.classify("a", pooling_params=PoolingParams(use_activation=False))
    (item,) = post(reranker, "/classify", input="a", use_activation=False).json()["data"]
    outputs = expected.outputs
    assert item == {"index": 0, "label": outputs.label, "probs": outputs.probs, "num_classes": 1}


@pytest.mark.parametrize("path", POOLING_ROUTES)
def test_every_route_is_guarded_and_points_a_chat_model_to_its_own(embedder, server, path):
    assert post(embedder, path, key="wrong").status_code == 401
    assert server.post(path, {}, headers={"Origin": "https://other.example"}).status_code == 403
    assert "use /v1/chat/completions" in refusal(server, path, input="a")["message"]


def test_a_pooling_model_points_to_its_own_routes(embedder, reranker):
    for path in ("/v1/completions", "/v1/chat/completions", "/classify"):
        assert "use /v1/embeddings" in refusal(embedder, path, prompt="a")["message"]
    assert "use /v1/rerank" in refusal(reranker, "/v1/embeddings", input="a")["message"]


@pytest.mark.parametrize(
    ("path", "body", "param", "message"),
    [
        ("/v1/embeddings", {}, "input", "required"),
        ("/v1/embeddings", {"input": []}, "input", "must not be empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input", "input[1] must be text or token ids"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input", "must be token ids"),
        ("/v1/embeddings", {"input": {"prompt": "a", "cache_salt": "s"}}, "input", "must be text"),
        ("/v1/embeddings", {"input": ["a"] * 9999}, "input", "but the server holds"),
        ("/v1/embeddings", {"input": ["a", "a" * 9999]}, "input", "input[1] has 10000 tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", "at least 1"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "x"}, "encoding_format", "base64"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supp"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "priority", "needs scheduling_policy"),
        ("/v1/embeddings", {"input": ["a"] * 2000, "instruction": "a" * 5000}, "input", "repeats"),
        ("/rerank", {"query": ["a"], "documents": ["b"]}, "query", "must be text"),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents", "must be text"),
        (
            "/rerank",
            {"query": "a", "documents": [{"text": "b", "id": "\ud800"}]},
            "documents",
            "lone",
        ),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", "at least 0"),
        ("/score", {"text_1": "a", "documents": "b"}, "queries", "give either"),
    ],
)
def test_bad_requests(embedder, path, body, param, message):
    error = refusal(embedder, path, **body)
    assert error["param"] == param
    assert message in error["message"]


def test_each_key_and_salt_has_its_own_cache(embedder):
    def cached(key, **fields):
        usage = post(embedder, "/v1/embeddings", key, input=[7] * 85, **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in "ABAB"] == [0, 0, 80, 80]
    assert [cached("A", cache_salt="s") for _ in range(2)] == [0, 80]


def test_the_logged_example_works(embedder, reranker):
    for server in (embedder, reranker):
        path, body = re.search(rf"curl {server.url}(\S+) .* -d '(.*)'", server.log).groups()
        assert post(server, path, **json.loads(body)).status_code == 200


def test_a_disconnect_aborts_what_is_left(reranker):
    content = json.dumps({"input": [f"{number} " * 150 for number in range(4000)]})
    head = f"POST /classify HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    with connect(reranker) as connection:
        connection.sendall((head + content).encode())
        wait_for(lambda: reranker.metric("num_requests_waiting"), "the request to arrive")
    reranker.wait_until_idle()
    assert reranker.metric("request_success_total", finished_reason="abort") > 0


def test_the_commands_that_generate_say_why_they_cannot(reranker):
    def error_of(*arguments):
        command = [sys.executable, "-m", "manyrail", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode != 0
        assert "Traceback" not in result.stderr
        return result.stderr

    folder = reranker.get("/v1/models").json()["data"][0]["root"]
    assert "a reranker, which cannot generate" in error_of("chat", "--url", reranker.url, "-q", "a")
    assert "a reranker, which cannot generate" in error_of("generate", folder, "a")
    assert "is a pooling model" in error_of("bench", "latency", folder)


def test_a_request_id_reaches_the_reply_and_the_log(embedder):
    reply = post(embedder, "/v1/embeddings", input=TEXTS[:2], request_id="job-1").json()
    assert reply["id"] == "embd-job-1"
    num_tokens = reply["usage"]["prompt_tokens"]
    line = rf"\[job-1\] .* prompt_tokens={num_tokens} .* generated_tokens=0 .* ttft_ms="
    wait_for(lambda: re.search(line, embedder.log), "the request's line", 20)
