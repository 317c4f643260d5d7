"""A platform that supplies the whole model, under the ordinary engine."""

import logging
from dataclasses import replace

import pytest

from manyrail import sdk
from manyrail.config.engine import EngineSettings
from manyrail.sdk.errors import CheckpointError, SettingsError
from manyrail.server.check import check_start
from manyrail_conformance.faults.correct_whole_model import Llama
from manyrail_platforms.cpu.platform import CpuPlatform
from tests.models.support import PROMPTS, SCORED, engine
from tests.planning.test_check import assert_plans_alike
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.compare import TOLERANCE, difference, load_oracle, run


@pytest.fixture(autouse=True)
def whole_on_cpu(monkeypatch):
    monkeypatch.setattr(CpuPlatform, "load_model", lambda _self, checkpoint: Llama(checkpoint))


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 24, "num_kv_blocks": 9, "host_cache_bytes": "1M"},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
)
def test_matches_transformers(tiny, settings):
    with engine(tiny, **settings) as llm:
        assert "whole_model (cpu)" in llm._core.info.not_invariant
        results = run(llm, PROMPTS, SCORED)
    oracle = load_oracle(tiny)
    for result in results:
        largest, is_greedy = difference(oracle, result)
        assert largest < TOLERANCE
        assert is_greedy


def test_static_shapes_pad_its_steps(tiny, monkeypatch):
    static = replace(CpuPlatform.capabilities, token_buckets=(4, 32), static_shapes=True)
    monkeypatch.setattr(CpuPlatform, "capabilities", static)
    sizes = set()
    forward = Llama.forward

    def record(self, token_ids, positions):
        sizes.add(len(token_ids))
        return forward(self, token_ids, positions)

    monkeypatch.setattr(Llama, "forward", record)
    with engine(tiny, max_num_batched_tokens=32) as llm:
        [result] = run(llm, PROMPTS[1], SCORED)
    assert sizes == {4, 32}
    assert difference(load_oracle(tiny), result)[0] < TOLERANCE


def test_a_model_that_declares_pooling_gives_the_usual_vectors(tiny, monkeypatch):
    def embed():
        with engine(tiny, runner="pooling") as llm:
            return [each.outputs.embedding for each in llm.embed(PROMPTS, use_tqdm=False)]

    monkeypatch.setattr(Llama, "features", ("pooling",))
    whole = embed()
    monkeypatch.undo()
    for ours, usual in zip(whole, embed(), strict=True):
        assert ours == pytest.approx(usual, abs=1e-5)


def test_its_caches_are_held_against_the_platforms_limits(tiny, monkeypatch, caplog):
    limits = sdk.Limits(num_kv_heads=1, cache_bytes=1000)
    monkeypatch.setattr(
        CpuPlatform, "capabilities", replace(CpuPlatform.capabilities, limits=limits)
    )
    monkeypatch.setattr(logging.getLogger("manyrail"), "propagate", True)
    engine(tiny, num_kv_blocks=9, block_size=16, kv_cache_dtype="float32").close()
    layer_bytes = 9 * 16 * 2 * 2 * 12 * 4  # blocks, tokens, K and V, heads, features, float32
    assert f"cache_bytes can reach {layer_bytes:,}, but the cpu platform" in caplog.text
    assert "num_kv_heads can reach 2, but the cpu platform" in caplog.text


def test_a_check_plans_alike_and_compiles_nothing(tiny, monkeypatch):
    compiled = []
    monkeypatch.setattr(Llama, "compile", lambda self: compiled.append(self))
    assert_plans_alike(tiny)
    assert len(compiled) == 1  # by the real start


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"enable_lora": True}, "enable_lora"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"attention_backend": "reference"}, "attention_backend"),
        ({"runner": "pooling"}, "pooling"),
        ({"quantization": "int8"}, r"quantization \(int8"),
    ],
)
def test_what_it_lacks_is_refused_by_name(tiny, settings, named):
    with pytest.raises(SettingsError, match=f"the cpu platform cannot run this model: .*{named}"):
        check_start(EngineSettings.from_values({"model": tiny, "platform": "cpu"} | settings))


def test_quantization_is_refused_for_a_model_that_reads_the_files_itself(tiny, monkeypatch):
    class OwnConverter(Llama):
        def __init__(self, checkpoint):
            assert (checkpoint.folder / "config.json").exists()

    monkeypatch.setattr(CpuPlatform, "load_model", lambda _self, given: OwnConverter(given))
    with pytest.raises(SettingsError, match="without quantization"):
        engine(tiny, quantization="int8")


def test_a_refusal_gives_the_platforms_reason(tiny, monkeypatch):
    def refuse(_self):
        raise sdk.Unsupported("its compiler has no such op")

    monkeypatch.setattr(Llama, "compile", refuse)
    with pytest.raises(SettingsError, match="cannot run this model: its compiler has no such op"):
        engine(tiny)


def test_a_parameter_that_was_left_out_is_an_error(tmp_path):
    folder = write_checkpoint(tmp_path)
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(CheckpointError, match=r"does not call for: model\.layers\.1"):
        engine(folder)
