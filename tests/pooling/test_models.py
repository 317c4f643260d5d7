"""Each family's vectors and logits, against transformers on random checkpoints."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from manyrail import LLM
from manyrail.models.mpnet import relative_bucket
from manyrail.sdk.step import PoolingSpec
from tests.parallel.threads import split_llm
from tests.pooling.support import (
    ENCODERS,
    NO,
    YES,
    pool,
    pooling_module,
    random_pooling_model,
    write_classifier,
    write_decoder_embedder,
    write_decoder_reranker,
    write_model,
    write_modules,
)
from tests.support.checkpoints import edit_json
from tests.support.compare import bits, greedy, run
from tests.support.families import load_family_oracle, write_family
from tests.support.platforms import Accelerator, entry, install, plugin

TOLERANCE = 1e-4
CLASSIFIER = transformers.AutoModelForSequenceClassification
DISTINCT_ENCODERS = ["bert", "roberta", "distilbert", "mpnet", "modernbert"]
DECODER = {"dtype": "float32", "num_kv_blocks": 64, "max_model_len": 160}
# The longest outreaches MPNet's buckets. Token 1 is padding, which RoBERTa's positions skip.
PROMPTS = [
    *(np.random.default_rng(size).integers(2, 80, size).tolist() for size in (150, 1, 33, 17)),
    [0, 9, 1, 1, 30, 1, 7, 2],
    [1, 5, 6],
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def outputs_of(model):
    return [model(torch.tensor([prompt]))[0][0].detach().float() for prompt in PROMPTS]


def means_of(model):
    return np.stack([states.mean(0) for states in outputs_of(model)])


def logits_of(folder):
    return np.stack(outputs_of(CLASSIFIER.from_pretrained(folder)))


def last_states_of(folder):
    model = transformers.AutoModel.from_pretrained(folder)
    return np.stack([states[-1] for states in outputs_of(model)])


def assert_pools(llm, expected):
    with llm:
        np.testing.assert_allclose(pool(llm, PROMPTS), expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("family", [*DISTINCT_ENCODERS, slow("xlm-roberta"), slow("camembert")])
def test_a_bare_encoder_pools_the_mean(tmp_path, family):
    model = random_pooling_model(family)
    assert_pools(LLM(write_model(tmp_path, model)), means_of(model))


@pytest.mark.slow
@pytest.mark.parametrize("family", ENCODERS)
def test_the_head_of_pretraining_is_ignored(tmp_path, family):
    model = random_pooling_model(family, transformers.AutoModelForMaskedLM)
    assert_pools(LLM(write_model(tmp_path, model)), means_of(model.base_model))


MODERNBERT_OPTIONS = {"classifier_pooling": "mean", "classifier_activation": "silu"} | {
    f"{part}_bias": True for part in ("norm", "attention", "mlp", "classifier")
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in DISTINCT_ENCODERS),
        slow("xlm-roberta", {"pad_token_id": 0, "hidden_act": "relu"}),
        slow("modernbert", MODERNBERT_OPTIONS),
    ],
)
def test_an_encoder_classifies(tmp_path, family, changes):
    folder = write_classifier(tmp_path, family, **changes)
    assert_pools(LLM(folder), logits_of(folder))


def test_a_pairs_second_text_has_its_own_token_type(tmp_path):
    folder = write_classifier(tmp_path)
    prompt = PROMPTS[2]
    types = torch.tensor([[0] * (len(prompt) - 10) + [1] * 10])
    expected = CLASSIFIER.from_pretrained(folder)(torch.tensor([prompt]), token_type_ids=types)
    with LLM(folder) as llm:
        logits = pool(llm, [prompt], [PoolingSpec(num_second_segment_tokens=10)])
    np.testing.assert_allclose(logits, expected.logits.detach(), rtol=0, atol=TOLERANCE)


def test_mpnets_buckets():
    offsets = range(-600, 600)
    expected = MPNetEncoder.relative_position_bucket(torch.tensor(offsets))
    assert list(map(relative_bucket, offsets)) == expected.tolist()


def test_a_bert_from_tensorflow_days(tmp_path):
    model = random_pooling_model("bert", transformers.AutoModelForPreTraining)
    weights = write_model(tmp_path, model) / "model.safetensors"
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(weights).items()
    }
    tensors["bert.embeddings.position_ids"] = torch.arange(160)[None]
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    weights.unlink()
    edit_json(tmp_path / "config.json", without=["architectures", "layer_norm_eps"])
    assert_pools(LLM(tmp_path), means_of(model.bert))


def test_modernberts_published_keys(tmp_path):
    write_model(tmp_path, random_pooling_model("modernbert"))
    keys = {"global_rope_theta": 500, "local_rope_theta": 20, "global_attn_every_n_layers": 2}
    edit_json(tmp_path / "config.json", without=["rope_parameters", "layer_types"], **keys)
    assert_pools(LLM(tmp_path), means_of(transformers.AutoModel.from_pretrained(tmp_path)))


@pytest.mark.parametrize("family", ["modernbert", "mpnet", slow("bert"), slow("distilbert")])
def test_an_encoders_bits_do_not_depend_on_the_batch(tmp_path, family):
    folder = write_classifier(tmp_path, family)
    with LLM(folder) as llm:
        together = pool(llm, PROMPTS)
        assert np.array_equal([pool(llm, [prompt])[0] for prompt in PROMPTS], together)
        assert np.array_equal(pool(llm, PROMPTS[::-1] * 5)[-6:][::-1], together)
    with LLM(folder, max_num_batched_tokens=20) as llm:
        assert np.array_equal(pool(llm, PROMPTS), together)


@pytest.mark.parametrize("family", ["mpnet", slow("bert"), slow("modernbert"), slow("qwen3")])
def test_tensor_parallelism(tmp_path, family):
    folder = write_classifier(tmp_path, family)
    assert_pools(split_llm(folder, ranks=2, max_model_len=150), logits_of(folder))


@pytest.mark.parametrize("family", ["roberta", slow("modernbert"), slow("qwen3")])
def test_a_platform_that_pads_and_overlaps_its_steps(tmp_path, monkeypatch, family):
    def create():
        return Accelerator(token_buckets=(8, 64, 256), static_shapes=True, steps_in_flight=2)

    install(monkeypatch, plugin([entry("padded", create)]))
    folder = write_classifier(tmp_path, family)
    assert_pools(
        LLM(folder, platform="padded", **DECODER | {"max_model_len": 150}), logits_of(folder)
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoint_of_16_bits(tmp_path, family, dtype):
    """It is no further from float32's answer than transformers is at 16 bits."""
    folder = write_model(tmp_path, random_pooling_model(family).to(dtype))
    exact = means_of(transformers.AutoModel.from_pretrained(folder, dtype=torch.float32))
    rounded = means_of(transformers.AutoModel.from_pretrained(folder, dtype=dtype))
    with LLM(folder) as llm:
        assert np.linalg.norm(pool(llm, PROMPTS) - exact) < np.linalg.norm(rounded - exact)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "deepseek-v4"])
def test_a_decoder_with_states_pools_in_chunks(tmp_path, name):
    write_family(tmp_path, name)
    model = load_family_oracle(tmp_path).base_model
    expected = np.stack([states[-1] for states in outputs_of(model)])
    settings = {"skip_tokenizer_init": True, "max_num_batched_tokens": 23, "num_kv_blocks": 256}
    assert_pools(LLM(tmp_path, runner="pooling", **DECODER | settings), expected)


@pytest.mark.slow
def test_a_decoder_pools_on_its_last_pipeline_stage(tmp_path):
    folder = write_decoder_reranker(tmp_path, tie_word_embeddings=True)
    assert_pools(split_llm(folder, stages=2, max_model_len=150), margins_of(folder))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
@pytest.mark.parametrize(("layout", "bound"), [("int8", 0.05), ("fp8", 0.2), ("int4", 0.4)])
def test_quantization_on_load(tmp_path, family, layout, bound):
    """The bounds are on the relative error, which is 1.4 for an unrelated vector."""
    model = random_pooling_model(family)
    folder = write_model(tmp_path, model)
    expected = means_of(model) if family in ENCODERS else last_states_of(folder)
    with LLM(folder, quantization=layout, num_kv_blocks=64, max_model_len=150) as llm:
        vectors = pool(llm, PROMPTS)
        assert np.array_equal(pool(llm, PROMPTS[2:3])[0], vectors[2])
    assert 1e-3 < np.linalg.norm(vectors - expected) / np.linalg.norm(expected) < bound


@pytest.mark.parametrize("write", [write_classifier, slow(write_decoder_reranker)])
def test_dummy_weights(tmp_path, write):
    (write(tmp_path) / "model.safetensors").unlink()
    with LLM(tmp_path, load_format="dummy", **DECODER) as llm:
        first, second = pool(llm, PROMPTS[2:4])
    assert np.isfinite(first).all()
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("variant", ["qwen3", slow("mistral"), slow("qwen3-moe")])
def test_a_decoder_embeds_whole_in_chunks_or_from_its_cache(tmp_path, variant):
    folder = write_decoder_embedder(tmp_path, variant)
    with LLM(folder, **DECODER) as llm:
        whole = pool(llm, PROMPTS)
    np.testing.assert_allclose(whole, last_states_of(folder), rtol=0, atol=TOLERANCE)
    with LLM(folder, max_num_batched_tokens=7, **DECODER) as llm:
        assert np.array_equal(pool(llm, PROMPTS), whole)
        assert num_steps(llm, PROMPTS[0]) < 150 // 7 // 2
        assert np.array_equal(pool(llm, PROMPTS[::-1])[::-1], whole)


def num_steps(llm, prompt):
    with mock.patch.object(llm._core, "step", wraps=llm._core.step) as step:
        pool(llm, [prompt])
    return step.call_count


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["qwen3", "gemma3", "gpt2"])
def test_a_decoder_that_was_saved_without_its_head(tmp_path, variant):
    folder = write_model(tmp_path, random_pooling_model(variant))
    assert_pools(LLM(folder, **DECODER), last_states_of(folder))


@pytest.mark.parametrize("variant", ["qwen3", slow("llama"), slow("gemma2"), slow("gpt2")])
def test_a_decoder_classifies(tmp_path, variant):
    folder = write_classifier(tmp_path, variant, pad_token_id=None)
    assert_pools(LLM(folder, **DECODER), logits_of(folder))


def margins_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return np.stack([logits[-1, [YES]] - logits[-1, [NO]] for logits in outputs_of(model)])


@pytest.mark.parametrize("is_tied", [True, slow(False)])
def test_a_language_model_scores_by_two_logits(tmp_path, is_tied):
    folder = write_decoder_reranker(tmp_path, tie_word_embeddings=is_tied)
    assert_pools(LLM(folder, **DECODER), margins_of(folder))


def test_the_runner_makes_a_language_model_pool(tiny):
    assert_pools(LLM(tiny, runner="pooling", **DECODER), last_states_of(tiny))


def test_the_runner_makes_an_embedder_generate(tiny_copy, llm):
    write_modules(tiny_copy, pooling_module("weightedmean"))
    with LLM(tiny_copy, runner="generate") as generating:
        assert bits(run(generating, "Hi", greedy(2))[0]) == bits(run(llm, "Hi", greedy(2))[0])
