"""`hf_overrides`, against transformers with the same changes."""

import io
import json

import pytest
import torch
import transformers

from manyrail import LLM, SamplingParams, StructuredOutputsParams
from manyrail.checkpoints.config_overrides import with_overrides
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.models.transformers import description
from manyrail.models.transformers.runtime import trace_main
from manyrail.sdk.errors import CheckpointError, SettingsError
from manyrail.text.model_metadata import load_model_metadata, open_model
from tests.support.checkpoints import edit_json, random_model, write_checkpoint
from tests.support.compare import TOLERANCE, difference, greedy, load_oracle, random_prompt, run
from tests.support.families import load_family_oracle, small_config, write_family
from tests.support.server import running_server

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
THETA = {"rope_theta": 300.0}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    model = random_model("qwen3", rope_parameters={"rope_type": "default"} | THETA)
    return write_checkpoint(tmp_path_factory.mktemp("qwen"), model=model)


def oracle_with(folder, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **changes)


def scored(folder, **settings):
    with LLM(folder, dtype="float32", num_kv_blocks=300, **settings) as llm:
        return run(llm, random_prompt(40), greedy(2, logprobs=3, prompt_logprobs=3))[0]


def metadata_of(folder, **given):
    settings = EngineSettings.from_values({"model": folder} | given)
    return load_model_metadata(settings, open_model(settings), discover())


@pytest.mark.parametrize(
    ("overrides", "settings"),
    [
        ({"rope_scaling": YARN}, {"max_model_len": 4096}),
        ({"rope_parameters": YARN | THETA}, {"max_model_len": 4096}),
        ({"rope_scaling": YARN}, {"model_impl": "transformers"}),
    ],
)
def test_yarn(qwen, overrides, settings):
    result = scored(qwen, hf_overrides=overrides, **settings)
    assert difference(oracle_with(qwen, rope_parameters=YARN | THETA), result)[0] < TOLERANCE
    assert difference(load_oracle(qwen), result)[0] > 100 * TOLERANCE


def test_a_text_config_is_merged(tmp_path, caplog):
    folder = write_family(tmp_path, "qwen3-vl")
    changes = {"rope_parameters": YARN, "rms_norm_eps": 0.1}
    result = scored(folder, hf_overrides={"text_config": changes}, language_model_only=True)
    assert "never reads" not in caplog.text
    assert difference(load_family_oracle(folder), result)[0] > 100 * TOLERANCE
    edited = small_config("qwen3-vl", rope_scaling=YARN, rms_norm_eps=0.1)
    (folder / "config.json").write_text(json.dumps(edited))
    assert difference(load_family_oracle(folder), result)[0] < TOLERANCE


@pytest.mark.slow
def test_the_server_and_its_ranks(qwen):
    overrides = {"rope_scaling": YARN, "max_position_embeddings": 4096, "unread": 1}
    flags = ["--hf-overrides", json.dumps(overrides), "--dtype", "float32", "-tp", 2]
    prompt = random_prompt(40)["prompt_token_ids"]
    with running_server(qwen, *flags) as server, server.client() as client:
        reply = client.completions.create(
            model=str(qwen), prompt=prompt, max_tokens=1, logprobs=1, temperature=0
        )
        assert server.log.count("hf_overrides sets unread") == 1
    logits = oracle_with(qwen, rope_parameters=YARN | THETA)(torch.tensor([prompt])).logits
    expected = logits[0, -1].log_softmax(-1).max().item()
    assert reply.choices[0].logprobs.token_logprobs[0] == pytest.approx(expected, abs=TOLERANCE)


def test_the_process_that_traces_a_model(qwen, monkeypatch, capsys):
    def ask_here(_module, request):  # a real child would take seconds to import transformers
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(request)))
        trace_main.main()
        return capsys.readouterr().out.splitlines()[-1]

    monkeypatch.setattr(trace_main, "exit_with_parent", lambda: None)
    monkeypatch.setattr(description, "ask_child", ask_here)
    overrides = {"rope_scaling": YARN, "max_position_embeddings": 4096}
    source = open_model(EngineSettings(model=str(qwen), hf_overrides=overrides))
    assert description.describe_in_child(source, False).context.num_tokens == 4096


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        (
            {"rope_scaling": {"type": "linear"}},
            {"rope_parameters": YARN},
            {"rope_parameters": YARN},
        ),
        ({"rope_parameters": YARN | THETA}, {"rope_scaling": None}, {"rope_scaling": THETA}),
        ({"rope_parameters": {"rope_theta": 9}}, THETA, {"rope_parameters": THETA} | THETA),
        ({"id2label": {"0": "a"}}, {"id2label": {"1": "b"}}, {"id2label": {"1": "b"}}),
        (
            {"quantization_config": {"bits": 4}},
            {"quantization_config": {"sym": True}},
            {"quantization_config": {"sym": True}},
        ),
    ],
)
def test_what_is_replaced(stored, overrides, expected):
    assert with_overrides(stored, overrides) == expected


def test_another_architecture(tiny_copy):
    edit_json(tiny_copy / "config.json", architectures=["OddForCausalLM"])
    with pytest.raises(CheckpointError, match="OddForCausalLM"):
        metadata_of(tiny_copy, model_impl="manyrail")
    for name, pools in [("LlamaForCausalLM", False), ("LlamaModel", True)]:
        model = metadata_of(tiny_copy, hf_overrides={"architectures": [name]}).model_config
        assert (model.pooling is not None) == pools


def test_a_key_that_nothing_reads_is_named_once(qwen, caplog):
    read = {"max_position_embeddings": 2048, "eos_token_id": 5, "tie_word_embeddings": False}
    overrides = read | {"max_positions": 9, "rope_scaling": YARN | {"beta": 1}}
    assert 5 in metadata_of(qwen, hf_overrides=overrides).eos_token_ids
    with LLM(qwen, hf_overrides=overrides, num_kv_blocks=8) as llm:
        choice = StructuredOutputsParams(choice=["a"])  # for which the engine reads the model again
        llm.generate("Hi", SamplingParams(structured_outputs=choice), use_tqdm=False)
    assert caplog.text.count("hf_overrides sets max_positions, rope_scaling.beta, which") == 1


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ("{", SettingsError, "hf_overrides is not valid JSON"),
        (len, SettingsError, "hf_overrides must be a mapping"),
        ({"dtype": torch.float16}, SettingsError, "hf_overrides must hold only JSON data"),
        ({"hidden_size": "wide"}, CheckpointError, "with hf_overrides: hidden_size must be"),
    ],
)
def test_bad_overrides(qwen, overrides, error, message):
    with pytest.raises(error, match=message):
        metadata_of(qwen, hf_overrides=overrides)
