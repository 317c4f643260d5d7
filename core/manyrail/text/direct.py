"""Reads the byte-level tokenizers for which we know what transformers would make of the files."""

from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from manyrail.checkpoints.source import ModelSource
from manyrail.sdk.errors import CheckpointError
from manyrail.text.tokenizer import Tokenizer

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")

_END = "<|endoftext|>"
_CLASS_DEFAULTS: dict[str, dict[str, str]] = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "PreTrainedTokenizer": {},
    "TokenizersBackend": {},
}
_CLASS_OF_FAMILY = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_REWRITING_OPTIONS = (
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "split_special_tokens",
    "fix_mistral_regex",
    "auto_map",
)
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_directly(source: ModelSource) -> Tokenizer | None:
    """None if transformers has to be asked."""
    config = source.read_json("tokenizer_config.json") or {}
    kind, path = _class_name(source, config), source.folder / "tokenizer.json"
    is_rewritten = any(map(config.get, _REWRITING_OPTIONS))
    if kind not in _CLASS_DEFAULTS or is_rewritten or not path.is_file():
        return None
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more specific
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
        return None

    named = _CLASS_DEFAULTS[kind] | config
    if "added_tokens_decoder" not in config:  # which replaced these two files
        named |= source.read_json("special_tokens_map.json") or {}
        named["added_tokens"] = list(source.read_json("added_tokens.json") or {})
    special = {role: _content(named[role]) for role in ROLES if named.get(role)}
    if _END in special.values() and backend.token_to_id(_END) is None:
        backend.add_special_tokens([_END])
    if not _has_every_token(backend, special, named):
        return None
    _apply_class(backend, kind)
    return Tokenizer(backend, special)


def _class_name(source: ModelSource, config: dict[str, Any]) -> str:
    model = source.read_json("config.json") or {}
    family = str(model.get("model_type"))
    named = config.get("tokenizer_class") or model.get("tokenizer_class")
    if family == "qwen2" or not named:  # transformers overrules what Qwen2 checkpoints say
        return _CLASS_OF_FAMILY.get(family, "")
    return str(named).removesuffix("Fast")


def _has_every_token(
    backend: tokenizers.Tokenizer, special: dict[str, str], named: dict[str, Any]
) -> bool:
    """Whether `tokenizer.json` has each token that the other files add, with the same options."""
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    declared: list[Any] = list(special.values())
    for key in ("added_tokens_decoder", "added_tokens", "additional_special_tokens"):
        declared += _listed(named.get(key))
    declared += _listed(named.get("extra_special_tokens"))
    return all(_is_same(token, added.get(_content(token))) for token in declared)


def _is_same(declared: Any, added: tokenizers.AddedToken | None) -> bool:
    options = declared.items() if isinstance(declared, dict) else ()
    return added is not None and all(getattr(added, key, value) == value for key, value in options)


def _apply_class(backend: tokenizers.Tokenizer, kind: str) -> None:
    """These classes take the vocabulary from the file, but split text in their own way."""
    if kind == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])


def _listed(tokens: Any) -> list[Any]:
    if isinstance(tokens, dict):
        return list(tokens.values())
    return tokens if isinstance(tokens, list) else []


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)
