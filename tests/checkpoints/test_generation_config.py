"""What `generation_config.json` says is honoured, or refused by name."""

import json

import pytest
import torch
import transformers

from manyrail import LLM, CheckpointError, RequestError
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.text.model_metadata import load_model_metadata
from tests.server.test_fields import route_for
from tests.support.checkpoints import EOS, edit_json
from tests.support.compare import greedy, load_oracle, random_prompt, run

FILE = "generation_config.json"
PROMPT = random_prompt(12)


def model_metadata(model, **settings):
    return load_model_metadata(
        EngineSettings(model=str(model), **settings), ModelSource(model), discover()
    )


def both_outputs(folder):
    """Ours and transformers', each with the checkpoint's own defaults."""
    with LLM(folder, dtype="float32") as llm:
        (ours,) = llm.generate(PROMPT, use_tqdm=False)
    prompt = torch.tensor([ours.prompt_token_ids])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = load_oracle(folder).generate(prompt, tokenizer=tokenizer)
    return list(ours.outputs[0].token_ids), theirs[0, prompt.shape[1] :].tolist()


@pytest.fixture(scope="module")
def likeliest(llm):
    return list(run(llm, PROMPT, greedy(12))[0].outputs[0].token_ids)


@pytest.mark.parametrize("others", [{}, {"temperature": 5.0, "top_p": 0.9}])
def test_do_sample_false_is_greedy(tiny_copy, others, likeliest):
    edit_json(tiny_copy / FILE, do_sample=False, max_new_tokens=12, **others)
    assert both_outputs(tiny_copy) == (likeliest, likeliest)


@pytest.mark.parametrize("do_sample", [{}, {"do_sample": True}, {"do_sample": None}])
def test_otherwise_the_temperature_counts(tiny_copy, do_sample):
    edit_json(tiny_copy / FILE, temperature=0.6, presence_penalty=1.5, **do_sample)
    assert model_metadata(tiny_copy).sampling_defaults == {
        "temperature": 0.6,
        "presence_penalty": 1.5,
    }


def test_min_new_tokens(tiny_copy, likeliest):
    ending = {"eos_token_id": [EOS, likeliest[1]], "min_new_tokens": 5, "max_new_tokens": 12}
    edit_json(tiny_copy / FILE, do_sample=False, **ending)
    ours, theirs = both_outputs(tiny_copy)
    assert ours == theirs
    assert len(ours) > 5


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 60}, (40, 60)),
        ({}, (16, 16)),
        ({"max_tokens": 3}, (3, 3)),
        ({"max_tokens": 0}, (0, 0)),
        ({"min_tokens": 2}, (2, 16)),
        ({"structured_outputs": {"choice": ["a", "b"]}}, (0, 16)),
        ({"allowed_token_ids": [EOS]}, (0, 16)),
    ],
)
def test_min_new_tokens_yields_to_the_request(tiny_copy, fields, expected):
    edit_json(tiny_copy / FILE, min_new_tokens=40)
    reply = route_for(tiny_copy, "/v1/completions")({"prompt": "Hello"} | fields)
    (request,) = reply.request_states[0].requests
    assert (request.sampling.min_tokens, request.max_tokens) == expected


def test_only_the_models_min_tokens_yields(tiny_copy):
    edit_json(tiny_copy / FILE, min_new_tokens=40)
    with LLM(tiny_copy, max_model_len=20) as llm:
        params = llm.get_default_sampling_params()
        for max_tokens, expected in [(3, 3), (None, 8)]:  # 8 are left after the prompt
            params.max_tokens = max_tokens
            assert len(run(llm, PROMPT, params)[0].outputs[0].token_ids) == expected
        params.min_tokens = 40
        with pytest.raises(RequestError, match="needs room for 40"):
            run(llm, PROMPT, params)
        params.max_tokens = 3
        with pytest.raises(RequestError, match="min_tokens must be at most max_tokens"):
            run(llm, PROMPT, params)


def test_defaults_that_do_not_stand_in_the_way(tiny_copy):
    edit_json(tiny_copy / FILE, stop_strings=["a"], max_time=120.0)
    reply = route_for(tiny_copy, "/v1/completions", skip_tokenizer_init=True)({"prompt": [5, 6]})
    assert reply.request_states[0].params.stop == []


def test_stop_strings(tiny_copy, likeliest):
    texts = map(model_metadata(tiny_copy).tokenizer.token_text, likeliest[1:])
    stop = next(text for text in texts if text.isascii() and text.isprintable() and text)
    edit_json(tiny_copy / FILE, do_sample=False, max_new_tokens=12, stop_strings=[stop])
    ours, theirs = both_outputs(tiny_copy)
    assert ours == theirs
    assert len(ours) < 12


def test_the_end_tokens_of_another_folder(tiny, tmp_path, likeliest):
    (tmp_path / FILE).write_text(json.dumps({"eos_token_id": likeliest[2], "temperature": 0}))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": likeliest[0]}))
    with LLM(tiny, generation_config=str(tmp_path)) as llm:
        (output,) = llm.generate(PROMPT, use_tqdm=False)[0].outputs
    assert (list(output.token_ids), output.finish_reason) == (likeliest[:3], "stop")
    assert model_metadata(tiny, generation_config=str(tmp_path)).eos_token_ids == {
        EOS,
        likeliest[2],
    }


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("suppress_tokens", [0]),
        ("bad_words_ids", [[5]]),
        ("forced_eos_token_id", 0),
        ("min_length", 30),
        ("do_sample", "false"),
        ("presence_penalty", 3),
        ("top_p", 2),
    ],
)
def test_what_we_cannot_do_is_refused(tiny_copy, key, value):
    edit_json(tiny_copy / FILE, **{key: value})
    with pytest.raises(CheckpointError, match=f"{FILE}.* {key}.*--generation-config vllm"):
        route_for(tiny_copy, "/v1/completions")
    assert model_metadata(tiny_copy, generation_config="vllm").sampling_defaults == {}


def test_a_file_that_spells_out_what_is_switched_off(tiny_copy):
    config = transformers.GenerationConfig
    edit_json(tiny_copy / FILE, **config().to_dict() | config._get_default_generation_params())
    expected = {"temperature": 0, "top_k": 50, "top_p": 1, "repetition_penalty": 1}
    assert model_metadata(tiny_copy).sampling_defaults == expected
