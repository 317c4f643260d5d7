"""The tokenizer, template and defaults in a file. The lane checks real vocabularies."""

import pytest

from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.sdk.errors import CheckpointError
from manyrail.text.model_metadata import load_model_metadata, open_model
from manyrail.text.tokenizer_loader import load_tokenizer
from tests.gguf.support import END_OF_TURN, metadata, write
from tests.support.checkpoints import BOS, EOS

PIECES = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "bc", "ab", "▁a", "▁", "a", "b", "c"]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.scores": [-float(rank) for rank in range(len(PIECES))],
    "tokenizer.ggml.token_type": [2, 3, 3, 6, 6] + [1] * 7,
}


def assets_of(path, **options):
    settings = EngineSettings.from_values({"model": str(path)} | options)
    return load_model_metadata(settings, open_model(settings), discover())


def tokenizer_of(folder, values):
    return load_tokenizer(ModelSource.open(str(write(folder / "vocabulary.gguf", values, {}))))


def test_template_end_tokens_and_sampling_defaults(tensors, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("another model's")
    values = metadata() | {"general.sampling.top_p": 0.95, "general.sampling.temp": 0.6}
    model_metadata = assets_of(write(tmp_path / "m.gguf", values, tensors))
    prompt = model_metadata.get_chat_template().render([{"role": "user", "content": "hi"}])
    assert prompt == "<s>[user] hi\n[assistant] "
    assert model_metadata.eos_token_ids == {EOS, END_OF_TURN}
    assert model_metadata.tokenizer.special_ids == {BOS, EOS, END_OF_TURN}
    assert model_metadata.sampling_defaults == {"top_p": 0.95, "temperature": 0.6}


@pytest.mark.parametrize(
    ("values", "before", "after"),
    [
        ({}, [BOS], []),
        ({"tokenizer.ggml.pre": "qwen2"}, [], []),
        ({"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}, [], [EOS]),
    ],
)
def test_what_is_added_around_a_text(values, before, after, tmp_path):
    tokenizer = tokenizer_of(tmp_path, metadata() | values)
    assert tokenizer.encode("hi<think><|eot_id|>") == [*before, 258, 260, END_OF_TURN, *after]


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(tmp_path):
    tokenizer = tokenizer_of(tmp_path, SENTENCEPIECE)
    token_ids = tokenizer.encode("abc ab</s>é")
    assert [PIECES[i] for i in token_ids] == [
        "<s>",
        "▁a",
        "bc",
        "▁",
        "ab",
        "</s>",
        "▁",
        "<0xC3>",
        "<0xA9>",
    ]
    assert b"".join(map(tokenizer.token_bytes, token_ids[1:])).decode() == " abc ab</s> é"
    bare = tokenizer_of(tmp_path, SENTENCEPIECE | {"tokenizer.ggml.add_space_prefix": False})
    assert [PIECES[i] for i in bare.encode("abc")] == ["<s>", "a", "bc"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"tokenizer.ggml.pre": "viking"}, "pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer model 't5'"),
        ({"tokenizer.ggml.merges": None}, "no merges"),
        (SENTENCEPIECE | {"tokenizer.ggml.scores": [-1000.0] * len(PIECES)}, "no scores"),
    ],
)
def test_a_refused_tokenizer_can_be_replaced(values, reason, tensors, tiny, tmp_path):
    path = write(tmp_path / "m.gguf", metadata() | values, tensors)
    with pytest.raises(CheckpointError, match=f"{reason}.*set `tokenizer`"):
        assets_of(path)
    assert assets_of(path, tokenizer=str(tiny)).tokenizer.encode("") == [BOS]


def test_hf_overrides_change_the_metadata(tensors, tmp_path):
    path = write(tmp_path / "m.gguf", metadata(), tensors)
    model = assets_of(path, hf_overrides={"max_position_embeddings": 77}).model_config
    assert model.max_position_embeddings == 77
