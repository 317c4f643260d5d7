"""Pooling requests in `run-batch`, and across replicas."""

import asyncio
import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from manyrail import LLM
from manyrail.engine.core_messages import EngineCoreOutputs
from manyrail.frontend.engine_client import EngineClient
from manyrail.replicas import pool
from manyrail.sdk.scheduling import RequestUpdate, SchedulerStats
from manyrail.server.batch import line_budget, runner
from manyrail.server.batch.fingerprint import Fingerprinter
from manyrail.server.batch.runner import BatchSummary, run_batch
from manyrail.server.settings import read_settings
from tests.pooling import support
from tests.pooling.support import TEXTS
from tests.replicas.fake_engine import KILLED, FakeEngineProcess
from tests.support.checkpoints import edit_json


@pytest.fixture
def model(tmp_path):
    return support.write_embedder(tmp_path / "model")


@pytest.fixture
def fake_engines(model, tmp_path, monkeypatch):
    with LLM(model) as llm:
        info = llm._core.info
    made = []

    def make(_index):
        made.append(FakeEngineProcess(Path(tempfile.mkdtemp(dir=tmp_path)), info))
        return made[-1]

    monkeypatch.setattr(pool, "EngineProcess", make)
    return made


@pytest.mark.slow
def test_a_batch_embeds_reranks_and_resumes(model, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS},
        "/v2/rerank": {"query": "no", "documents": TEXTS, "top_n": 1},
        "/v1/completions": {"prompt": "a"},
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    settings = read_settings({"model": model})

    assert run_batch(source, target, *settings) == BatchSummary(succeeded=2, failed=1)
    assert run_batch(source, target, *settings) == BatchSummary(succeeded=2, failed=1, kept=2)
    rows = {row["custom_id"]: row for row in map(json.loads, target.read_text().splitlines())}
    reply = CreateEmbeddingResponse.model_validate(rows["/v1/embeddings"]["response"]["body"])
    with LLM(model) as llm:
        expected = [output.outputs.embedding for output in llm.embed(TEXTS)]
    assert [item.embedding for item in reply.data] == expected
    (best,) = rows["/v2/rerank"]["response"]["body"]["results"]
    assert best == {"index": 2, "relevance_score": pytest.approx(1), "document": {"text": "no"}}
    assert "use /v1/embeddings" in rows["/v1/completions"]["error"]["message"]


@pytest.mark.slow
def test_a_batch_holds_the_inputs_of_only_a_few_large_lines(model, tmp_path, monkeypatch):
    monkeypatch.setattr(line_budget, "MAX_BYTES", 10 * runner._BYTES_PER_INPUT)
    submit = EngineClient.submit
    num_running = [0]

    @contextlib.contextmanager
    def counting_submit(*args, **options):
        num_running.append(num_running[-1] + 1)
        with submit(*args, **options) as stream:
            yield stream
        num_running.append(num_running[-1] - 1)

    monkeypatch.setattr(EngineClient, "submit", counting_submit)
    line = {"url": "/v1/embeddings", "body": {"input": TEXTS * 8}}
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(json.dumps(line | {"custom_id": f"{i}"}) for i in range(100)))
    summary = run_batch(source, tmp_path / "out.jsonl", *read_settings({"model": model}))
    assert summary == BatchSummary(succeeded=100)
    assert 1 < max(num_running) <= line_budget._MAX_LOADING_LINES


@pytest.mark.usefixtures("fake_engines")
def test_the_fingerprint_covers_sentence_transformers_files(model):
    settings, engine_settings = read_settings({"model": model})

    def digest():
        with contextlib.closing(EngineClient(engine_settings)) as client:
            job = client.pooling_processor.process_texts("embed", "a", {})
            return Fingerprinter(client, settings).fingerprint("", {}, job.request_states).model

    digests = [digest()]
    edit_json(model / "1_Pooling/config.json", pooling_mode="cls")
    digests.append(digest())
    edit_json(model / "sentence_bert_config.json", do_lower_case=True)
    digests.append(digest())
    (model / "results.json").write_text("{}")
    assert len(set(digests)) == 3
    assert digest() == digests[-1]


def test_inputs_are_spread_and_a_dead_replicas_unfinished_ones_move(model, fake_engines):
    def answer(engine, request_ids):
        updates = [
            RequestUpdate(each, finish_reason="stop", pooled=np.eye(4, dtype="f")[each].tobytes())
            for each in request_ids
        ]
        engine.events.put(EngineCoreOutputs(updates, SchedulerStats()))

    async def run(client):
        first, second = fake_engines
        job = client.pooling_processor.process_texts("embed", list("abcd"), {})
        with client.submit(job.request_states, streaming=False) as stream:
            assert (first.request_ids, second.request_ids) == ([0, 2], [1, 3])
            answer(first, [0])
            first.die(KILLED)
            while len(second.request_ids) == 2:
                await asyncio.sleep(0.002)
            assert second.request_ids == [1, 3, 2]
            answer(second, second.request_ids)
            await stream.wait_until_finished()
        return [output.outputs.embedding for output in job.embeddings()]

    _, settings = read_settings({"model": model, "data_parallel_size": 2})
    with contextlib.closing(EngineClient(settings)) as client:
        assert asyncio.run(asyncio.wait_for(run(client), 60)) == np.eye(4).tolist()
