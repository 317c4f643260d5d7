"""The engine on OpenVINO, against transformers."""

import subprocess
import sys
from collections import Counter

import pytest
import torch

from manyrail import SamplingParams
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.models.llama import Llama
from manyrail.sdk.errors import ManyrailError
from manyrail.server.check import check_start
from tests.models.support import CACHEABLE, PROMPTS, SCORED, engine
from tests.planning.test_check import assert_plans_alike
from tests.support.checkpoints import SMOLLM, random_model, write_checkpoint
from tests.support.compare import TOLERANCE, difference, greedy, load_oracle, run

VARIANTS = [
    "llama-biased-tied",
    "llama-3-rope",
    "mistral",
    "phi3",
    "phi3-longrope",
    "qwen2-windowed",
    "qwen2-yarn",
    "qwen3",
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), "mistral")


def openvino(folder, **settings):
    return engine(folder, platform="openvino", **settings)


def model_of(llm):
    return llm._core.executor.worker._model.network._model


def assert_matches(folder, results):
    oracle = load_oracle(folder)
    for result in results:
        largest, is_greedy = difference(oracle, result)
        assert largest < TOLERANCE
        assert is_greedy


def assert_same_sample(one, other):
    assert one.token_ids == other.token_ids
    assert one.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=TOLERANCE)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches_transformers(tmp_path, variant):
    folder = write_checkpoint(tmp_path, variant)
    with openvino(folder, max_num_batched_tokens=45) as llm:
        assert_matches(folder, run(llm, PROMPTS, SCORED))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_no_sequence_wrote_is_never_read(tmp_path, dtype):
    model = random_model("qwen2-windowed", head_dim=32)  # a layer with a window, and one without
    folder = write_checkpoint(tmp_path, model=model)
    outputs = []
    with openvino(
        folder, dtype=dtype, max_num_batched_tokens=45, enable_prefix_caching=False
    ) as llm:
        for leftover in (0.0, torch.nan):
            with torch.inference_mode():
                for cache in model_of(llm).caches:
                    cache.blocks.fill_(leftover)
            outputs.append([each.outputs[0].logprobs for each in run(llm, PROMPTS, CACHEABLE)])
    assert outputs[0] == outputs[1]


def test_blocks_come_back_from_the_host_cache(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3")
    with openvino(folder, num_kv_blocks=4, host_cache_bytes="1M") as llm:
        # The second evicts the first.
        cold, _, swapped = (run(llm, PROMPTS[index], CACHEABLE)[0] for index in (3, 2, 3))
    assert swapped.num_cached_tokens == 96
    assert_same_sample(swapped.outputs[0], cold.outputs[0])


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_model_that_is_quantized_on_load_matches_the_reference(tmp_path, quantization):
    folder = write_checkpoint(tmp_path, "llama-biased-tied")
    settings = {"quantization": quantization, "dtype": "float32"}
    with openvino(folder, **settings) as llm, engine(folder, platform="reference", **settings) as r:
        ours, theirs = (run(each, PROMPTS, CACHEABLE) for each in (llm, r))
    for one, other in zip(ours, theirs, strict=True):
        assert_same_sample(one.outputs[0], other.outputs[0])


def test_samples_share_their_prompts_last_block(tiny):
    params = SamplingParams(n=3, seed=1, max_tokens=6, logprobs=0, ignore_eos=True)
    with openvino(tiny) as llm, engine(tiny) as on_cpu:
        [ours], [theirs] = (run(each, PROMPTS[1], params) for each in (llm, on_cpu))
    for one, other in zip(ours.outputs, theirs.outputs, strict=True):
        assert_same_sample(one, other)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_compiler_fuses_every_part(tmp_path, dtype):
    model = random_model("qwen3", hidden_size=128, intermediate_size=256, head_dim=32)
    with openvino(write_checkpoint(tmp_path, model=model), dtype=dtype) as llm:
        compiled = model_of(llm)._body.get_compiled_model().get_runtime_model()
        kinds = Counter(node.get_rt_info()["layerType"].astype(str) for node in compiled.get_ops())
    assert (kinds["PagedAttention"], kinds["RoPE"], kinds["RMS"]) == (2, 4, 7)
    assert not kinds["MatMul"] + kinds["Transpose"]
    assert kinds["Reorder"] <= 1  # conversions


@pytest.mark.parametrize("settings", [{}, {"quantization": "int4"}])
def test_a_check_plans_as_a_start_does(tiny, settings):
    assert_plans_alike(tiny, platform="openvino", **settings)


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("gpt2", {}, "its family is gpt2, and not one of llama"),
        ("llama", {"model_impl": "transformers"}, "only decoders that Manyrail itself"),
        ("llama", {"quantization": "fp8"}, "in the layout fp8"),
        ("llama", {"kv_cache_dtype": "int8"}, "kv_cache_dtype must be auto"),
        ("llama", {"platform_options": {"openvino.device": "TPU"}}, "'TPU', but OpenVINO finds"),
        ("llama", {"platform_options": {"openvino.threads": 0}}, "threads must be at least 1"),
    ],
)
def test_refusals_name_their_cause(tmp_path, variant, settings, message):
    given = {"model": write_checkpoint(tmp_path, variant), "platform": "openvino"} | settings
    with pytest.raises(ManyrailError, match=message):
        check_start(EngineSettings.from_values(given))


def test_a_plugins_variation_on_a_family_is_refused(tmp_path, monkeypatch):
    class Scaled(Llama):
        architectures = ("ScaledForCausalLM",)
        embedding_scale = 8.0

    plugins = discover()
    plugins.models.append(Scaled)
    monkeypatch.setattr("manyrail.frontend.llm.discover", lambda: plugins)
    folder = write_checkpoint(tmp_path, "llama")
    with pytest.raises(ManyrailError, match="only decoders that Manyrail itself"):
        openvino(folder, hf_overrides={"architectures": list(Scaled.architectures)})


def test_it_is_chosen_only_by_name():
    plugins = discover()
    assert plugins.choose_platform("openvino").name == "openvino"
    assert plugins.choose_platform(None).name != "openvino"


def test_nothing_that_sends_telemetry_is_imported():
    script = """
import sys
import manyrail_openvino.platform
print(*(name for name in sys.modules if name.startswith("openvino")))
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "openvino" in imported
    assert not [name for name in imported if "ovc" in name or "telemetry" in name]


@pytest.mark.real_model
def test_smollm_writes_what_transformers_does():
    with openvino(SMOLLM) as llm:
        prompts = ["The capital of France is", "def fibonacci(n):\n" * 8]
        results = run(llm, prompts, greedy(32, logprobs=2, prompt_logprobs=2))
    assert_matches(SMOLLM, results)
