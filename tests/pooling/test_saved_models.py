"""Random models that sentence-transformers assembles and saves, against its own answers."""

import numpy as np
import pytest
import torch

from manyrail import LLM
from tests.pooling.support import (
    HIDDEN_SIZE,
    PAIR_TEMPLATE,
    TEXTS,
    random_pooling_model,
    randomized,
    write_cross_encoder,
    write_decoder_embedder,
    write_decoder_reranker,
    write_model,
)
from tests.support.checkpoints import EOS, edit_json

pytestmark = pytest.mark.slow

SETTINGS = {"dtype": "float32", "num_kv_blocks": 64}
QUERY = "Which cat?"
PROMPTS = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}


@pytest.fixture(scope="module")
def st():
    import sentence_transformers
    import sentence_transformers.sentence_transformer.modules

    return sentence_transformers


@pytest.fixture
def modules(st):
    return st.sentence_transformer.modules


def assert_embeds_like(model, folder, **options):
    model.save(str(folder), create_model_card=False, **options)
    with LLM(folder, **SETTINGS) as llm:
        results = llm.embed(TEXTS, truncate_prompt_tokens=-1)
    vectors = [each.outputs.embedding for each in results]
    np.testing.assert_allclose(vectors, model.encode(TEXTS), rtol=0, atol=1e-4)


def assert_scores_like(model, folder):
    with LLM(folder, **SETTINGS) as llm:
        scores = [each.outputs.score for each in llm.score(QUERY, TEXTS)]
    expected = model.predict([(QUERY, text) for text in TEXTS])
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4)


def encoder(modules, folder, family="bert", **options):
    return modules.Transformer(str(write_model(folder, random_pooling_model(family))), **options)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_mode_at_once(st, modules, tmp_path, include_prompt):
    modes = ("lasttoken", "mean", "max", "cls", "mean_sqrt_len_tokens")
    transformer = encoder(modules, tmp_path / "base", max_seq_length=24)
    pooling = modules.Pooling(HIDDEN_SIZE, modes, include_prompt)
    model = st.SentenceTransformer(modules=[transformer, pooling], device="cpu", **PROMPTS)
    assert_embeds_like(model, tmp_path / "saved")


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_dense_modules(st, modules, tmp_path, safe_serialization):
    nn = torch.nn
    activations = [nn.Tanh(), nn.ReLU(), nn.GELU(), nn.SiLU(), nn.Sigmoid()]
    layers = [
        modules.Dense(HIDDEN_SIZE, 40, bias=False, activation_function=None),
        *(modules.Dense(40, 40, activation_function=each) for each in activations),
    ]
    # A norm after each keeps the differences between texts from dying out.
    layers = [module for layer in layers for module in (layer, modules.LayerNorm(40))]
    randomized(nn.ModuleList(layers))
    stack = [encoder(modules, tmp_path / "base", "mpnet"), modules.Pooling(HIDDEN_SIZE), *layers]
    model = st.SentenceTransformer(modules=[*stack, modules.Normalize()], device="cpu")
    assert_embeds_like(model, tmp_path / "saved", safe_serialization=safe_serialization)


def test_a_truncated_embedding(st, tmp_path):
    folder = write_model(tmp_path / "base", random_pooling_model("roberta"))
    model = st.SentenceTransformer(str(folder), device="cpu", truncate_dim=20)
    assert_embeds_like(model, tmp_path / "saved")


def test_lowercasing(st, tmp_path):
    folder = write_decoder_embedder(tmp_path / "base", **PROMPTS)
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    with LLM(folder, **SETTINGS) as llm:
        vectors = [each.outputs.embedding for each in llm.embed(TEXTS)]
    expected = st.SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-4)


def test_a_decoder_embedder(st, tmp_path):
    folder = write_decoder_embedder(tmp_path / "base", **PROMPTS)
    assert_embeds_like(st.SentenceTransformer(str(folder), device="cpu"), tmp_path / "saved")


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_a_cross_encoder(st, tmp_path, activation):
    folder = write_cross_encoder(tmp_path / "base")
    model = st.CrossEncoder(str(folder), device="cpu", activation_fn=activation)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_scores_like(model, tmp_path / "saved")


def test_a_cross_encoder_made_of_modules(st, modules, tmp_path):
    score = modules.Dense(HIDDEN_SIZE, 1, activation_function=None, module_output_name="scores")
    transformer = encoder(modules, tmp_path / "base", "modernbert")
    stack = [transformer, modules.Pooling(HIDDEN_SIZE, "cls"), randomized(score)]
    model = st.CrossEncoder(modules=stack, device="cpu", activation_fn=torch.nn.Identity())
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_scores_like(model, tmp_path / "saved")


@pytest.mark.parametrize("options", [{}, PROMPTS])
def test_a_language_model_as_a_reranker(st, tmp_path, options):
    model = st.CrossEncoder(str(write_decoder_reranker(tmp_path / "base")), device="cpu", **options)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_scores_like(model, tmp_path / "saved")


@pytest.mark.parametrize("ending", ["", "</s></s>"], ids=["plain", "padded"])
def test_a_reranker_that_was_converted_to_a_classifier(st, tmp_path, ending):
    folder = write_cross_encoder(tmp_path, "qwen3", pad_token_id=EOS)
    edit_json(folder / "tokenizer_config.json", pad_token="</s>")
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE + ending)
    assert_scores_like(st.CrossEncoder(str(folder), device="cpu"), folder)
