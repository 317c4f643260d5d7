"""Loads common byte-level tokenizers from `tokenizer.json`, without importing transformers.

`AutoTokenizer` may change what that file describes, depending on the tokenizer class and the other
files. This module handles only the cases where it knows that it gets the same tokenizer.
"""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from manyrail.checkpoints.source import ModelSource
from manyrail.sdk.errors import CheckpointError
from manyrail.text.tokenizer import Tokenizer

SPECIAL_TOKEN_NAMES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "cls_token",
    "mask_token",
)
"""The names of the special tokens that a chat template can use."""

_END_OF_TEXT = "<|endoftext|>"
_GENERIC_CLASS = "TokenizersBackend"  # the class that takes `tokenizer.json` as it is
_CLASS_DEFAULTS: dict[str, dict[str, str]] = {
    "GPT2Tokenizer": {
        "bos_token": _END_OF_TEXT,
        "eos_token": _END_OF_TEXT,
        "unk_token": _END_OF_TEXT,
    },
    "Qwen2Tokenizer": {
        "eos_token": _END_OF_TEXT,
        "unk_token": _END_OF_TEXT,
        "pad_token": _END_OF_TEXT,
    },
    _GENERIC_CLASS: {},
}
# For these model types, transformers overrides the class that a checkpoint names.
_FIXED_CLASS = {
    "glm4_moe": _GENERIC_CLASS,
    "mimo_v2_flash": _GENERIC_CLASS,
    "minimax_m2": _GENERIC_CLASS,
    "ministral3": _GENERIC_CLASS,
    "mistral": _GENERIC_CLASS,
    "mistral3": _GENERIC_CLASS,
    "mixtral": _GENERIC_CLASS,
    "phi3": _GENERIC_CLASS,
    "qwen2": "Qwen2Tokenizer",
}
# For these it uses the class that the checkpoint names, or this one if it names none.
_DEFAULT_CLASS = {
    "": None,  # a tokenizer on its own
    "deepseek_v3": None,
    "deepseek_v32": None,
    "glm_moe_dsa": None,
    "gpt_oss": None,
    "llama": None,
    "minimax_m3_vl": None,
    "muse_glimmer": None,
    "gpt2": "GPT2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "qwen3_vl": "Qwen2Tokenizer",
    "qwen3_vl_moe": "Qwen2Tokenizer",
}
# The repositories for which it chooses the class by the repository's name.
_SPECIAL_CASE_REPOS = re.compile(
    r"(?i)deepseek-ai/deepseek-(r1-distill-llama|coder)-|allenai/dolma2-|google/umt5-"
    r"|(naver-clova-ix|salesforce|stepfun-ai)/"
)
# If one of these is set, transformers modifies the pipeline that it loads.
PIPELINE_CHANGING_OPTIONS = (
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "split_special_tokens",
    "fix_mistral_regex",
    "fast_tokenizer_files",
    "init_inputs",
    "auto_map",
)
TOKEN_LISTS = (
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)
_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_BPE_OPTIONS = (
    "dropout",
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "byte_fallback",
    "ignore_merges",
)
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_without_transformers(source: ModelSource) -> Tokenizer | None:
    """Returns the tokenizer, or None if only transformers can load it correctly."""
    config = source.read_json("tokenizer_config.json") or {}
    class_name = _class_name(source, config)
    path = source.folder / "tokenizer.json"
    if class_name not in _CLASS_DEFAULTS or not path.is_file():
        return None
    options: dict[str, Any] = _CLASS_DEFAULTS[class_name] | config
    legacy_added_tokens: dict[str, Any] = {}
    if "added_tokens_decoder" not in config:  # which replaced these two files
        options |= source.read_json("special_tokens_map.json") or {}
        legacy_added_tokens = source.read_json("added_tokens.json") or {}
    if any(map(options.get, PIPELINE_CHANGING_OPTIONS)):
        return None
    backend = read_pipeline(path)
    if not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
        return None
    if backend.padding and "pad_token" not in options:  # transformers may take it from there
        return None
    if not _agrees_on_added_tokens(backend, class_name, options, legacy_added_tokens):
        return None

    special_tokens = {
        name: _token_text(options[name]) for name in SPECIAL_TOKEN_NAMES if options.get(name)
    }
    if _END_OF_TEXT in special_tokens.values() and backend.token_to_id(_END_OF_TEXT) is None:
        backend.add_special_tokens([_END_OF_TEXT])
    if not _has_special_tokens(backend, class_name, options):
        return None
    if class_name != _GENERIC_CLASS and not _is_unchanged_by_rebuilding(backend, path, options):
        return None
    _apply_class_overrides(backend, class_name)
    return Tokenizer(backend, special_tokens)


def read_pipeline(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more specific
        raise CheckpointError(f"cannot read {path}: {error}") from error


def _class_name(source: ModelSource, config: dict[str, Any]) -> str | None:
    """Returns the class that `AutoTokenizer` would choose, or None if we do not know its rule."""
    model = source.read_json("config.json") or {}
    model_type = str(model.get("model_type", ""))
    if "model_name" in model or _SPECIAL_CASE_REPOS.match(source.repo_id or ""):
        return None
    if model_type in _FIXED_CLASS:
        return _FIXED_CLASS[model_type]
    if model_type not in _DEFAULT_CLASS:
        return None
    declared_class = config.get("tokenizer_class") or model.get("tokenizer_class")
    if not declared_class:
        return _DEFAULT_CLASS[model_type]
    if declared_class == "PreTrainedTokenizerFast":
        return _GENERIC_CLASS
    return str(declared_class).removesuffix("Fast")


def _agrees_on_added_tokens(
    backend: tokenizers.Tokenizer,
    class_name: str,
    options: dict[str, Any],
    legacy_added_tokens: dict[str, Any],
) -> bool:
    """Whether `tokenizer.json` has the ids and options that the other files give to tokens."""
    added = backend.get_added_tokens_decoder()
    if "added_tokens_decoder" not in options:
        stored_ids = {token.content: token_id for token_id, token in added.items()}
        return legacy_added_tokens.items() <= stored_ids.items()
    declared = options["added_tokens_decoder"]
    if not isinstance(declared, dict):
        return False
    stored = {str(token_id): token_options(token) for token_id, token in added.items()}
    if class_name == _GENERIC_CLASS:
        return all(stored.get(token_id) == token for token_id, token in declared.items())
    return declared == stored  # the other classes drop what only `tokenizer.json` adds


def _has_special_tokens(
    backend: tokenizers.Tokenizer, class_name: str, options: dict[str, Any]
) -> bool:
    """Whether `tokenizer.json` has each token that the other files name, with the same options."""
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    declared = [
        token
        for key, token in options.items()
        if key.endswith("_token") and token and isinstance(token, str | dict)
    ]
    for key in TOKEN_LISTS:
        declared += _as_list(options.get(key))
    contents = list(map(_token_text, declared))
    if class_name == "Qwen2Tokenizer":  # which adds them again, with these options
        declared += [token_options(tokenizers.AddedToken(text, special=True)) for text in contents]
    else:  # transformers may make them special
        declared += [{"content": text, "special": True} for text in contents]
    return all(_is_same_token(token, added.get(_token_text(token))) for token in declared)


def _is_same_token(declared: Any, added: tokenizers.AddedToken | None) -> bool:
    if added is None:
        return False
    if not isinstance(declared, dict):
        return True
    return all(getattr(added, key, value) == value for key, value in declared.items())


def token_options(token: tokenizers.AddedToken) -> dict[str, Any]:
    return {option: getattr(token, option) for option in _TOKEN_OPTIONS}


def _is_unchanged_by_rebuilding(
    backend: tokenizers.Tokenizer, path: Path, options: dict[str, Any]
) -> bool:
    """Whether a class that builds its own model, and then adds the tokens, gets the same ones."""
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE):
        return False
    if any(getattr(model, option) for option in _BPE_OPTIONS):
        return False
    if "added_tokens_decoder" in options:  # which has been compared already
        return True
    # The class numbers them in order of id, and `tokenizers` in the file's order.
    added_tokens = json.loads(path.read_bytes()).get("added_tokens", [])
    ids = [token["id"] for token in added_tokens]
    return ids == sorted(ids)


def _apply_class_overrides(backend: tokenizers.Tokenizer, class_name: str) -> None:
    """Sets the normalizer and pre-tokenizer that a class uses in place of the file's."""
    if class_name == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif class_name == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(tokenizers.Regex(QWEN2_PATTERN), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])


def _as_list(tokens: Any) -> list[Any]:
    if isinstance(tokens, dict):
        return list(tokens.values())
    return tokens if isinstance(tokens, list) else []


def _token_text(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)
