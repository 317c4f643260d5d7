"""Loads a tokenizer as transformers would, without importing transformers where that is possible.

That import takes seconds and brings torch with it. The common byte-level tokenizers are read
directly; any other is converted by transformers in a child process.
"""

import json
import subprocess
import sys
from typing import Any

import tokenizers

from manyrail.checkpoints.source import ModelSource
from manyrail.sdk.errors import CheckpointError
from manyrail.text.direct import ROLES, read_directly
from manyrail.text.tokenizer import Tokenizer

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "*.tiktoken")


def load_tokenizer(source: ModelSource, trust_remote_code: bool = False) -> Tokenizer:
    if source.gguf is not None:
        from manyrail.text.gguf import read_gguf_tokenizer

        return read_gguf_tokenizer(source.gguf_file)
    if not any(any(source.folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        raise source.lacks(
            "tokenizer; name one with `tokenizer`, "
            "or set `skip_tokenizer_init` to work in token ids"
        )
    if tokenizer := read_directly(source):
        return tokenizer
    converted = _convert(source, trust_remote_code)
    special = {role: token for role, token in converted["special_tokens"].items() if role in ROLES}
    backend = tokenizers.Tokenizer.from_str(converted["pipeline"])
    backend.encode_special_tokens = converted["split_special_tokens"]  # not part of the pipeline
    return Tokenizer(backend, special)


def _convert(source: ModelSource, trust_remote_code: bool) -> Any:
    command = [sys.executable, "-P", "-m", "manyrail.text.convert", str(source.folder)]
    child = subprocess.run(
        command + ["--trust-remote-code"] * trust_remote_code,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckpointError(f"cannot load the tokenizer in {source.folder}: {reason}")
    return json.loads(child.stdout.splitlines()[-1])
