"""What is read from sentence-transformers' files and a classifier's config, and what is refused."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from manyrail import LLM, CheckpointError, SettingsError
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.models.registry import read_model_config
from manyrail.text.model_metadata import load_model_metadata
from tests.pooling.support import (
    HIDDEN_SIZE,
    LABELS,
    NORMALIZE,
    NUM_POSITIONS,
    PAIR_TEMPLATE,
    TEXTS,
    pooling_module,
    write_classifier,
    write_decoder_embedder,
    write_decoder_reranker,
    write_embedder,
    write_json,
    write_modules,
)
from tests.support.checkpoints import edit_json

NAME = "someone/embedder"
MODULES = "modules.json"
TRANSFORMER = "sentence_bert_config.json"
MODEL = "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"
DENSE = "2_Dense/config.json"
IDENTITY = "torch.nn.modules.linear.Identity"
GEMMA2 = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}
SIGMOID = "torch.nn.modules.activation.Sigmoid"


def write_dense_embedder(folder):
    dense = "Dense", {"in_features": HIDDEN_SIZE, "out_features": 8, "bias": False}
    write_modules(write_embedder(folder), pooling_module(), dense, NORMALIZE)
    save_file({"linear.weight": torch.eye(8, HIDDEN_SIZE)}, folder / "2_Dense/model.safetensors")
    return folder


def copies_of(write):
    """A fixture that gives each test a copy of one checkpoint."""
    written = []

    @pytest.fixture
    def fixture(tmp_path, tmp_path_factory):
        if not written:
            written.append(write(tmp_path_factory.mktemp("original")))
        return shutil.copytree(written[0], tmp_path / "model")

    return fixture


embedder = copies_of(write_dense_embedder)
classifier = copies_of(write_classifier)
decoder = copies_of(write_decoder_embedder)
reranker = copies_of(write_decoder_reranker)


def describe(folder, **options):
    return read_model_config(ModelSource(folder), discover(), **options)


def embed(model):
    with LLM(model) as llm:
        return np.array([each.outputs.embedding for each in llm.embed(TEXTS)])


def test_older_files_have_a_flag_for_each_mode(embedder):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    write_modules(embedder, ("Pooling", flags | {"pooling_mode_max_tokens": False}))
    pooling = describe(embedder).pooling
    assert (pooling.modes, pooling.output_size) == (("cls", "mean"), 2 * HIDDEN_SIZE)
    assert not pooling.normalize


@pytest.mark.parametrize(
    ("max_seq_length", "model_max_length", "expected"),
    [(20, 10, 20), (None, 10, 10), (None, int(1e30), NUM_POSITIONS), (999, None, NUM_POSITIONS)],
)
def test_the_length_limit(embedder, max_seq_length, model_max_length, expected):
    (embedder / TRANSFORMER).unlink()
    write_json(embedder / "sentence_roberta_config.json", {"max_seq_length": max_seq_length})
    edit_json(embedder / "tokenizer_config.json", model_max_length=model_max_length)
    assert describe(embedder).default_max_model_len == expected


def test_robertas_first_two_positions_are_not_for_tokens(classifier):
    edit_json(classifier / "config.json", model_type="roberta", architectures=["RobertaModel"])
    assert describe(classifier).max_position_embeddings == NUM_POSITIONS - 2


ONE_LABEL = {"id2label": {"0": "LABEL_0"}}


@pytest.mark.parametrize(
    ("changes", "activation"),
    [
        ({}, "softmax"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"problem_type": "regression"}, "identity"),
        ({"sentence_transformers": {"activation_fn": IDENTITY}}, "softmax"),
        ({"sentence_transformers": {"activation_fn": SIGMOID}}, "sigmoid"),
        (ONE_LABEL, "sigmoid"),
        (ONE_LABEL | {"sbert_ce_default_activation_function": IDENTITY}, "identity"),
        (ONE_LABEL | {"sentence_transformers": {"activation_fn": IDENTITY}}, "identity"),
    ],
)
def test_a_classifiers_activation(classifier, changes, activation):
    edit_json(classifier / "config.json", **changes)
    assert describe(classifier).pooling.activation == activation


def test_labels_are_in_the_order_of_their_ids(classifier):
    by_id = {str(index): label for index, label in reversed(list(enumerate(LABELS)))}
    edit_json(classifier / "config.json", id2label=by_id)
    assert describe(classifier).pooling.labels == LABELS
    edit_json(classifier / "config.json", without=["id2label"])
    assert describe(classifier).pooling.labels == ("LABEL_0", "LABEL_1")


def test_only_a_template_for_pairs_formats_them(tmp_path):
    def pair_template(**settings):
        settings = EngineSettings(model=str(tmp_path), **settings)
        metadata = load_model_metadata(settings, ModelSource(tmp_path), discover())
        return metadata.model_config.pooling.pair_template

    write_classifier(tmp_path, "qwen3", ["score"])
    assert pair_template() is None
    assert pair_template(chat_template="{{ messages[1] }}") == "{{ messages[1] }}"
    (tmp_path / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    assert pair_template() == PAIR_TEMPLATE


def test_only_a_reranker_takes_a_template(embedder):
    def start():
        with pytest.raises(SettingsError, match=r"chat_template is given, but .* only rerankers"):
            LLM(embedder, chat_template=PAIR_TEMPLATE)

    start()
    (embedder / MODULES).unlink()
    edit_json(embedder / "config.json", architectures=["BertForSequenceClassification"])
    start()


def test_an_encoder_names_the_cache_settings_that_it_ignores(embedder, caplog):
    LLM(embedder, kv_cache_dtype="fp8", num_kv_blocks=3).close()
    assert "ignores kv_cache_dtype, num_kv_blocks" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "auto_class"),
    [
        ("Qwen3Model", "AutoModel"),
        ("Qwen3ForSequenceClassification", "AutoModel"),
        ("Qwen3ForSequenceClassification", "AutoModelForSequenceClassification"),
    ],
)
def test_own_code_is_refused_without_modules_too(decoder, architecture, auto_class):
    (decoder / MODULES).unlink()
    edit_json(decoder / "config.json", auto_map={auto_class: "own.Model"})
    assert describe(decoder, runner="pooling").pooling  # a language model is its family's
    edit_json(decoder / "config.json", architectures=[architecture])
    with pytest.raises(CheckpointError, match="auto_map names the model's own code"):
        describe(decoder)


def test_a_reranker_without_its_template(reranker):
    (reranker / "chat_template.jinja").unlink()
    with pytest.raises(SettingsError, match="chat template is missing; set chat_template"):
        LLM(reranker)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        (POOLING, {"pooling_mode": "weightedmean"}, "pooling_mode 'weightedmean' is not"),
        (POOLING, {"pooling_mode": None, "pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        (POOLING, {"pooling_mode": []}, r"pooling_mode \[\] is not"),
        (POOLING, {"include_prompt": "no"}, "include_prompt must be true or false"),
        (DENSE, {"in_features": 65}, "in_features is 65, but the module before gives 64"),
        (DENSE, {"out_features": None}, "out_features must be a positive number"),
        (DENSE, {"activation_function": "torch.nn.Mish"}, "activation_function is 'torch.nn.Mish'"),
        (DENSE, {"activation_function": "mine.Tanh"}, "activation_function is 'mine.Tanh'"),
        (DENSE, {"use_residual": True}, "use_residual is True"),
        (DENSE, {"module_input_name": "token_embeddings"}, "module_input_name"),
        (TRANSFORMER, {"max_seq_length": "64"}, "max_seq_length must be a positive number"),
        (TRANSFORMER, {"max_seq_length": 10**400}, "too large"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task is 'fill-mask'"),
        (TRANSFORMER, {"query_length": 32}, "query_length is 32"),
        (TRANSFORMER, {"config_args": {"is_decoder": True}}, "config_args has is_decoder"),
        (TRANSFORMER, {"modality_config": {"message": {}}}, "through a chat template"),
        (MODEL, {"model_type": "SparseEncoder"}, "model_type is 'SparseEncoder'"),
        (MODEL, {"prompts": {"query": 1}}, "prompts must map names to text"),
        (MODEL, {"default_prompt_name": "query"}, "default_prompt_name 'query' is not in"),
        (MODEL, {"truncate_dim": 0}, "truncate_dim must be a positive number"),
        ("tokenizer_config.json", {"model_max_length": "x"}, "model_max_length must be"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", {"auto_map": {"AutoModel": "a.B"}}, "auto_map names the model's own code"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "BertForToken.* is not"),
        ("config.json", {"architectures": ["BertForQuestionAnswering"]}, "BertForQuest.* is not"),
        ("config.json", {"model_type": "t5"}, "backend refuses it: it is a pooling model"),
    ],
)
def test_an_error_names_the_file_and_the_key(embedder, name, changes, reason):
    edit_json(embedder / name, **changes)
    with pytest.raises(CheckpointError, match=f"^{embedder / name}: .*{reason}"):
        describe(embedder)


@pytest.mark.parametrize(
    ("index", "changes", "reason"),
    [
        (1, {"type": "sentence_transformers.models.CNN"}, "'CNN'.* are not supported"),
        (1, {"type": "sentence_transformers.models.Normalize"}, "are not supported"),
        (2, {"type": "sentence_transformers.models.Normalize"}, "are not supported"),
        (2, {"type": "pylate.models.Dense"}, "type is 'pylate.models.Dense'"),
        (0, {"path": "0_Transformer"}, "path is '0_Transformer'"),
        (2, {"path": "../other"}, "path must be inside"),
        (2, {"path": "/other"}, "path must be inside"),
        (2, {"path": None}, "path must be inside"),
        (2, {"path": "1_Pooling"}, "a path of its own"),
    ],
)
def test_other_modules_are_refused(embedder, index, changes, reason):
    modules = json.loads((embedder / MODULES).read_text())
    modules[index] |= changes
    write_json(embedder / MODULES, modules)
    with pytest.raises(CheckpointError, match=f"^{embedder / MODULES}: .*{reason}"):
        describe(embedder)


@pytest.mark.parametrize("name", [MODULES, POOLING, DENSE, TRANSFORMER, MODEL])
@pytest.mark.parametrize("content", ["", "[1]", '"text"'])
def test_a_damaged_file(embedder, name, content):
    (embedder / name).write_text(content)
    with pytest.raises(CheckpointError, match=str(embedder / name)):
        describe(embedder)


@pytest.mark.parametrize("name", [POOLING, "2_Dense/model.safetensors"])
def test_a_missing_file(embedder, name):
    (embedder / name).unlink()
    with pytest.raises(CheckpointError, match=f"has no {name}"):
        LLM(embedder)


def test_a_dense_module_of_another_shape(embedder):
    edit_json(embedder / DENSE, out_features=9)
    with pytest.raises(CheckpointError, match=r"2_Dense/linear.weight has the shape \(8, 64\)"):
        LLM(embedder)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        (POOLING, {"pooling_mode": "mean"}, "takes the mean, but a decoder"),
        ("config.json", {"is_causal": False}, "is_causal is false"),
        ("config.json", {"model_type": "olmo2"}, "backend refuses it: it is a pooling model"),
    ],
)
def test_a_language_models_refusal_says_how_to_generate(decoder, name, changes, reason):
    edit_json(decoder / name, **changes)
    with pytest.raises(CheckpointError, match=f"{reason}.* unless runner is generate"):
        describe(decoder)


def test_the_backend_does_not_pool(decoder, tiny):
    with pytest.raises(CheckpointError, match="backend refuses it: it is a pooling model"):
        describe(decoder, model_impl="transformers")
    with pytest.raises(CheckpointError, match="backend refuses it: it is a pooling model"):
        describe(tiny, model_impl="transformers", runner="pooling")


def test_a_classifier_cannot_generate(classifier):
    with pytest.raises(CheckpointError, match="runner is generate, but this is not a causal"):
        describe(classifier, runner="generate")


def test_a_logit_score_needs_plain_logits(reranker):
    edit_json(reranker / "1_LogitScore/config.json", false_token_id=301)
    with pytest.raises(CheckpointError, match=r"Score/config\.json: false_token_id must be below"):
        describe(reranker)
    edit_json(reranker / "config.json", ["sliding_window"], **GEMMA2)
    with pytest.raises(CheckpointError, match="not capped or scaled"):
        describe(reranker)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_the_modules_come_from_the_hub_and_then_from_its_cache(
    hub, embedder, is_pickled, monkeypatch
):
    expected = embed(embedder)
    if is_pickled:
        (embedder / "2_Dense/model.safetensors").unlink()
        weights = {"linear.weight": torch.eye(8, HIDDEN_SIZE)}
        torch.save(weights, embedder / "2_Dense/pytorch_model.bin")
    hub.has_error_codes = False
    hub.publish(NAME, embedder)
    assert np.array_equal(embed(NAME), expected)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(embed(NAME), expected)


def test_the_hub_is_not_asked_for_a_path_outside_the_model(hub, embedder):
    write_json(embedder / MODULES, [{"type": "sentence_transformers.A", "path": "../outside"}])
    hub.publish(NAME, embedder)
    with pytest.raises(CheckpointError, match="path must be inside"):
        LLM(NAME)
    assert not [name for _, _, name in hub.requests if "outside" in name]


def test_a_chat_model_is_asked_only_for_its_list_of_modules(hub, tiny):
    hub.publish(NAME, tiny)
    ModelSource.open(NAME)
    asked = {name for _, _, name in hub.requests}
    assert asked & {MODULES, TRANSFORMER, MODEL} == {MODULES}


def test_a_cached_copy_that_may_lack_its_modules(embedder, caplog):
    (embedder / MODULES).unlink()
    read_model_config(ModelSource(embedder, NAME), discover())
    assert not caplog.records
    read_model_config(ModelSource(embedder, NAME, hub_failure="offline"), discover())
    assert "has no modules.json, so it pools the mean" in caplog.text
