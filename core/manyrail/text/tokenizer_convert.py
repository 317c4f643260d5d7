"""A child process that loads a tokenizer with transformers, and prints it as JSON."""

import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from manyrail.ipc.child_process import exit_with_parent

_PROBE_TEXT = "It's camelCase: 12345 cafés,\n\n  東京Tower"


def convert(
    folder: str,
    repo_id: str | None,
    trust_remote_code: bool,
    download_options: dict[str, Any] | None,
) -> dict[str, Any]:
    """Returns the serialized `tokenizers` pipeline, and the special tokens, of a tokenizer.

    With a `repo_id`, `folder` is that repository's snapshot in the hub's cache. Nothing is
    downloaded without `download_options`.
    """
    if not trust_remote_code and _has_pattern_only_in_code(Path(folder)):
        raise ValueError(
            "only its own code says how to split text for tiktoken.model; set trust_remote_code"
        )
    tokenizer = _load(folder, repo_id, trust_remote_code, download_options)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        backend = _from_tiktoken(tokenizer)
    return {
        "pipeline": backend.to_str(),
        "special_tokens": tokenizer.special_tokens_map,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "has_token_types": "token_type_ids" in tokenizer.model_input_names,
    }


def _load(
    folder: str,
    repo_id: str | None,
    trust_remote_code: bool,
    download_options: dict[str, Any] | None,
) -> Any:
    from transformers import AutoTokenizer

    options = {"trust_remote_code": trust_remote_code, "config": _stand_in_config(Path(folder))}
    if repo_id is None:
        return AutoTokenizer.from_pretrained(folder, **options)
    if download_options is not None:
        options |= download_options
        return AutoTokenizer.from_pretrained(repo_id, revision=Path(folder).name, **options)
    # transformers chooses some classes by the model's name, so the folder is given that name.
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path(repo_id).parent.mkdir(exist_ok=True)
        Path(repo_id).symlink_to(folder)
        return AutoTokenizer.from_pretrained(repo_id, **options)


def _stand_in_config(folder: Path) -> Any:
    """For a model type that transformers lacks, only the keys that choose a tokenizer's class.

    Its generic config fails on some of the others, such as `rope_scaling`.
    """
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    values = _read_json(folder / "config.json")
    if "model_type" not in values or values["model_type"] in CONFIG_MAPPING:
        return None
    keys = ("model_type", "model_name", "tokenizer_class")
    return PreTrainedConfig(**{key: values[key] for key in keys if key in values})


def _has_pattern_only_in_code(folder: Path) -> bool:
    """Whether transformers would have to guess the pattern, and so give other tokens."""
    has_only_ranks = (folder / "tiktoken.model").is_file()
    has_only_ranks &= not (folder / "tokenizer.json").is_file()
    return has_only_ranks and "auto_map" in _read_json(folder / "tokenizer_config.json")


def _from_tiktoken(tokenizer: Any) -> Any:
    """The `tokenizers` pipeline of remote code that wraps a tiktoken encoding, as Kimi's does."""
    import tiktoken
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    name = type(tokenizer).__name__
    encodings = [each for each in vars(tokenizer).values() if isinstance(each, tiktoken.Encoding)]
    if not encodings or not hasattr(tokenizer, "vocab_file"):
        raise TypeError(f"{name} has no `tokenizers` pipeline")
    encoding = encodings[0]
    backend = TikTokenConverter(tokenizer.vocab_file, encoding._pat_str).converted()

    # To tiktoken they are all special, but tags such as <think> must stay in the output.
    plain = {each.content for each in tokenizer.added_tokens_decoder.values() if not each.special}
    added = sorted(encoding.special_tokens_set, key=encoding.encode_single_token)
    backend.add_tokens(
        [AddedToken(text, normalized=False, special=text not in plain) for text in added]
    )
    probe = " ".join([_PROBE_TEXT, *added])
    if backend.encode(probe).ids != tokenizer.encode(probe):
        raise TypeError(f"{name} does more than its tiktoken encoding, which is not supported")
    return backend


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def main(temp_folder: str) -> None:
    exit_with_parent(Path(temp_folder))
    tempfile.tempdir = temp_folder  # which is removed even if this process is killed
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # its cache is keyed by path, and so goes stale
    try:
        arguments = json.load(sys.stdin)
        print(json.dumps(convert(**arguments)))
    except Exception as error:
        # On one line, since the parent reports the last line of stderr.
        message = f"{type(error).__name__}: {error}"
        sys.exit(" ".join(message.split()))


if __name__ == "__main__":
    main(*sys.argv[1:])
