"""WordPiece tokenizers give transformers' ids."""

import json

import pytest
import transformers

from manyrail.checkpoints.source import ModelSource
from manyrail.text.tokenizer_loader import load_tokenizer
from manyrail.text.tokenizer_wordpiece import load_word_piece
from tests.pooling.support import word_piece_tokenizer, write_json
from tests.support.checkpoints import edit_json

TEXTS = [
    "The Café's naïve résumé, ÅNGSTRÖM İstanbul straße",
    "東京タワー 한국어 ｆｕｌｌ ﬁ ½ Привет مرحبا 🙂",  # noqa: RUF001
    "  a\tcat\n\n[SEP] [mask] [MASK]x <s> <mask> </s><pad> \x00\u200b\ufffd dog ",
    "x" * 150,
    "",
]
USUAL = {"content": "[MASK]", "lstrip": False, "normalized": False, "rstrip": False}
USUAL |= {"single_word": False}


def assert_like_transformers(name):
    ours = load_tokenizer(ModelSource.open(str(name)))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    assert ours.special_tokens == theirs.special_tokens_map
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
    pair = ours.backend.encode(*TEXTS[:2])
    expected = theirs(*TEXTS[:2])
    assert pair.ids == expected.input_ids
    assert (pair.type_ids if ours.has_token_types else None) == expected.get("token_type_ids")
    assert ours.decode(pair.ids) == theirs.backend_tokenizer.decode(pair.ids, False)


@pytest.fixture
def folder(tmp_path):
    word_piece_tokenizer().save_pretrained(tmp_path)
    write_json(tmp_path / "config.json", {"model_type": "bert"})
    return tmp_path


@pytest.mark.parametrize(
    ("options", "is_direct"),
    [
        ({}, True),
        ({"do_lower_case": False}, True),
        ({"strip_accents": False, "tokenize_chinese_chars": False}, True),
        (
            {"tokenizer_class": "BertTokenizerFast", "do_lower_case": False, "strip_accents": True},
            True,
        ),
        ({"added_tokens_decoder": {"4": USUAL | {"special": True}}}, True),
        ({"added_tokens_decoder": {"4": USUAL | {"special": True, "normalized": True}}}, False),
        ({"added_tokens_decoder": {"88": USUAL | {"content": "naïve", "special": False}}}, False),
        ({"tokenizer_class": "DistilBertTokenizer"}, True),
        ({"cls_token": "[MASK]"}, False),
        ({"eos_token": "[SEP]"}, False),
        ({"extra_special_tokens": ["<s>"]}, False),
        ({"split_special_tokens": True}, False),
        ({"model_input_names": ["input_ids", "attention_mask"]}, False),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, False),
    ],
)
def test_a_word_piece_tokenizers_options(folder, options, is_direct):
    edit_json(folder / "tokenizer_config.json", **options)
    assert (load_word_piece(ModelSource(folder)) is not None) == is_direct
    assert_like_transformers(folder)


def test_a_token_that_was_added(folder):
    tokenizer = word_piece_tokenizer()
    tokenizer.add_tokens(["résumé"])
    tokenizer.save_pretrained(folder)
    assert_like_transformers(folder)


@pytest.mark.parametrize(("model_type", "newline"), [("bert", "\n"), ("distilbert", "\r\n")])
def test_only_a_vocabulary(tmp_path, model_type, newline):
    vocabulary = word_piece_tokenizer().get_vocab()
    lines = [*sorted(vocabulary, key=vocabulary.get), "\u2028", "cat", "京"]
    (tmp_path / "vocab.txt").write_bytes("".join(line + newline for line in lines).encode())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert load_word_piece(ModelSource(tmp_path)) is not None
    assert_like_transformers(tmp_path)


@pytest.mark.real_model
@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_a_published_tokenizer(name):
    assert load_word_piece(ModelSource.open(name)) is not None
    assert_like_transformers(name)
