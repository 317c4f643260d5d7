"""Builds BERT's usual tokenizer as transformers does, without the seconds that its import takes.

transformers takes only the vocabulary from the files, and the rest from the tokenizer's config.
"""

from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from manyrail.checkpoints.source import ModelSource
from manyrail.text.tokenizer import Tokenizer
from manyrail.text.tokenizer_json import (
    PIPELINE_CHANGING_OPTIONS,
    TOKEN_LISTS,
    read_pipeline,
    token_options,
)

_MODEL_TYPES = ("bert", "distilbert")
_CLASSES = ("BertTokenizer", "DistilBertTokenizer")
_SPECIAL_TOKENS = {
    "unk_token": "[UNK]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "cls_token": "[CLS]",
    "mask_token": "[MASK]",
}
_ADDED_TOKENS = [
    tokenizers.AddedToken(text, special=True, normalized=False) for text in _SPECIAL_TOKENS.values()
]
_CUSTOMIZING_OPTIONS = (*PIPELINE_CHANGING_OPTIONS, *TOKEN_LISTS, "model_input_names")


def load_word_piece(source: ModelSource) -> Tokenizer | None:
    """Returns the tokenizer, or None if it is another kind, or has any token of its own."""
    model = source.read_json("config.json") or {}
    config = source.read_json("tokenizer_config.json") or {}
    declared_class = config.get("tokenizer_class") or model.get("tokenizer_class") or _CLASSES[0]
    class_name = str(declared_class).removesuffix("Fast")
    if model.get("model_type") not in _MODEL_TYPES or class_name not in _CLASSES:
        return None
    special_tokens_map = source.read_json("special_tokens_map.json") or {}
    if source.read_json("added_tokens.json") or not all(
        map(_is_usual, (config, special_tokens_map))
    ):
        return None
    vocabulary = _read_vocabulary(source)
    if not vocabulary.keys() >= set(_SPECIAL_TOKENS.values()):
        return None

    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    with source.naming("tokenizer_config.json"):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, vocabulary[token]) for token in ("[CLS]", "[SEP]")],
    )
    backend.add_special_tokens(_ADDED_TOKENS)
    return Tokenizer(backend, dict(_SPECIAL_TOKENS), has_token_types=class_name == "BertTokenizer")


def _is_usual(options: dict[str, Any]) -> bool:
    """Whether a config names only the usual special tokens, each in its usual role."""
    added = options.get("added_tokens_decoder", {})
    if any(map(options.get, _CUSTOMIZING_OPTIONS)) or not isinstance(added, dict):
        return False
    for role, token in options.items():
        if role.endswith("_token") and not _is_token(token, _SPECIAL_TOKENS.get(role)):
            return False
    return all(map(_is_usual_added_token, added.values()))


def _is_token(declared: Any, text: str | None) -> bool:
    if isinstance(declared, dict):
        return declared.get("content") == text and _is_usual_added_token(declared)
    return bool(declared == text)


def _is_usual_added_token(options: Any) -> bool:
    usual = map(token_options, _ADDED_TOKENS)
    return isinstance(options, dict) and {"special": True} | options in usual


def _read_vocabulary(source: ModelSource) -> dict[str, int]:
    """Empty if only transformers can read it correctly."""
    if (path := source.folder / "tokenizer.json").is_file():
        stored = read_pipeline(path)
        added = map(token_options, stored.get_added_tokens_decoder().values())
        is_usual = isinstance(stored.model, models.WordPiece) and all(
            map(_is_usual_added_token, added)
        )
        return dict(stored.get_vocab(with_added_tokens=False)) if is_usual else {}
    try:
        return dict(models.WordPiece.read_file(str(source.folder / "vocab.txt")))
    except Exception:  # the library raises nothing more specific, and transformers will report it
        return {}
