"""Loads a tokenizer as transformers would, without importing transformers where that is possible.

That import takes seconds and brings torch with it. The common byte-level tokenizers, and BERT's,
are read directly; any other is converted by transformers in a child process.
"""

import json
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from manyrail.checkpoints.source import VOCABULARY_FILES, ModelSource
from manyrail.ipc.child_process import ChildFailedError, ask_child
from manyrail.sdk.errors import CheckpointError
from manyrail.text.tokenizer import Tokenizer
from manyrail.text.tokenizer_json import SPECIAL_TOKEN_NAMES, load_without_transformers
from manyrail.text.tokenizer_wordpiece import load_word_piece


def load_tokenizer(source: ModelSource, trust_remote_code: bool = False) -> Tokenizer:
    """Loads the tokenizer of a GGUF file or of a model's folder."""
    if source.gguf is not None:
        from manyrail.text.tokenizer_gguf import read_gguf_tokenizer

        return read_gguf_tokenizer(source.gguf_file)
    has_vocabulary = any((source.folder / name).is_file() for name in VOCABULARY_FILES)
    if not has_vocabulary and not (trust_remote_code and _has_remote_code(source)):
        raise source.missing_file_error(
            "tokenizer; name one with `tokenizer`, "
            "or set `skip_tokenizer_init` to work in token ids"
        )
    if tokenizer := load_without_transformers(source) or load_word_piece(source):
        return tokenizer
    converted = _convert(source, trust_remote_code)
    special_tokens = {
        role: token
        for role, token in converted["special_tokens"].items()
        if role in SPECIAL_TOKEN_NAMES
    }
    backend = tokenizers.Tokenizer.from_str(converted["pipeline"])
    backend.encode_special_tokens = converted["split_special_tokens"]  # not part of the pipeline
    return Tokenizer(backend, special_tokens, converted["has_token_types"])


def _has_remote_code(source: ModelSource) -> bool:
    names = ("tokenizer_config.json", "config.json")
    return any("auto_map" in (source.read_json(name) or {}) for name in names)


def _convert_arguments(source: ModelSource, trust_remote_code: bool) -> dict[str, Any]:
    """The keyword arguments for `tokenizer_convert.convert`."""
    # Only remote code itself knows which files it needs, so it may download them.
    may_download = trust_remote_code and _has_remote_code(source) and source.hub_failure is None
    return {
        "folder": str(source.folder),
        "repo_id": source.repo_id,
        "trust_remote_code": trust_remote_code,
        "download_options": source.access.keywords if may_download else None,
    }


def _convert(source: ModelSource, trust_remote_code: bool) -> Any:
    """Runs `tokenizer_convert.convert` in a child process, and returns its result."""
    arguments = json.dumps(_convert_arguments(source, trust_remote_code)).encode()
    try:
        with TemporaryDirectory(prefix="manyrail-") as temp_folder:
            answer = ask_child("manyrail.text.tokenizer_convert", temp_folder, request=arguments)
        return json.loads(answer)
    except ChildFailedError as error:
        raise CheckpointError(
            f"cannot load the tokenizer in {source.folder}: {error.last_error}"
        ) from None
