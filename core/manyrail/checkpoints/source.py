"""Finds a model's files, in a folder, in a GGUF file or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

from manyrail.checkpoints.config_overrides import with_overrides
from manyrail.checkpoints.gguf.locating import choose_file, is_gguf, split_file_names
from manyrail.checkpoints.hub_access import DEFAULT_ACCESS, HubAccess
from manyrail.config.engine import EngineSettings
from manyrail.sdk import Unsupported
from manyrail.sdk.errors import CheckpointError

if TYPE_CHECKING:
    from manyrail.checkpoints.gguf.file import GgufFile

_Json = TypeVar("_Json")

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "tiktoken.model",
    "vocab.txt",
    "sentencepiece.bpe.model",
)
QUANTIZATION_FILES = (
    "hf_quant_config.json",
    "quant_model_description.json",
    "quanto_qmap.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)
# sentence-transformers' files. Its first releases named the last after the family.
MODULES_FILE = "modules.json"
SENTENCE_CONFIG_FILE = "config_sentence_transformers.json"
TRANSFORMER_CONFIG_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)
# Every model has one of these, and so has a repository with nothing but a tokenizer.
_MAIN_FILES = ("config.json", "tokenizer_config.json", *VOCABULARY_FILES)
# The hub is asked for files by name, so whatever is read from `folder` has to be listed here.
_SMALL_FILES = (
    *_MAIN_FILES,
    *QUANTIZATION_FILES,
    MODULES_FILE,
    "generation_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# OWNER/REPO/FILE.gguf, or OWNER/REPO:TYPE with a type such as Q4_K_M.
_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf)|:([\w.-]+))")


class ModelFileError(CheckpointError):
    """An error whose message names the file at fault."""


@dataclass(frozen=True)
class ModelSource:
    """A folder with a model's configuration. For a hub model, the weights are fetched later."""

    folder: Path
    repo_id: str | None = None
    gguf: Path | None = None
    """A file that is the whole model. Whatever else is in the folder is then ignored."""
    hub_failure: str | None = field(default=None, compare=False)
    """Why the hub was unreachable, if `folder` holds only what an earlier run fetched."""
    access: HubAccess = field(default=DEFAULT_ACCESS, compare=False)
    config_overrides: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What `read_json` changes in `config.json`."""

    @staticmethod
    def open(
        name: str,
        revision: str | None = None,
        with_code: bool = False,
        access: HubAccess = DEFAULT_ACCESS,
    ) -> "ModelSource":
        """Resolves a folder, a GGUF file or a hub name, and downloads a hub model's small files.

        `with_code` also downloads the tokenizer's remote code.
        """
        if not name:  # as a path, it would mean the current folder
            raise CheckpointError("the name of a model or tokenizer cannot be empty")
        # Unlike pathlib's, these functions take any name without raising.
        path = Path(os.path.expanduser(name))  # noqa: PTH111
        if os.path.isdir(path):  # noqa: PTH112
            return ModelSource(path.absolute(), access=access)
        if os.path.isfile(path):  # noqa: PTH113
            if not is_gguf(path):
                raise CheckpointError(
                    f"cannot load {name}: it is a file, but not GGUF; give a model's folder"
                )
            return ModelSource(path.absolute().parent, gguf=path.absolute())
        if hub_gguf := names_hub_gguf(name):
            repo_id, file_name, quantization = hub_gguf.groups()
            return _download_gguf(access, repo_id, revision, file_name, quantization)
        if name.endswith(".gguf"):
            raise CheckpointError(f"the file {name} does not exist")
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise CheckpointError(f"the model folder {name} does not exist")
        return _download_small_files(access, name, revision, with_code)

    def as_model_of(self, settings: EngineSettings) -> "ModelSource":
        """The same files, read and downloaded as these settings say. Each process calls this."""
        overrides = settings.hf_overrides or {}
        return replace(self, access=HubAccess.of(settings), config_overrides=overrides)

    @cached_property
    def gguf_file(self) -> "GgufFile":
        from manyrail.checkpoints.gguf.file import GgufFile

        assert self.gguf is not None
        return GgufFile(self.gguf)

    def path_of(self, name: str) -> Path:
        """Returns the file that `read_json` reads for this name, for error messages."""
        return self.gguf or self.folder / name

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """Puts a file's path before any error about its content, unless it names a file."""
        try:
            yield
        except ModelFileError:
            raise
        except (CheckpointError, Unsupported, TypeError, OverflowError) as error:
            is_overridden = name == "config.json" and self.config_overrides
            note = " with hf_overrides" if is_overridden else ""
            raise ModelFileError(f"{self.path_of(name)}{note}: {error}") from None

    def missing_file_error(self, what: str) -> CheckpointError:
        """Returns the error for a model that is missing a file, with advice where there is any."""
        if self.hub_failure is not None:
            return ModelFileError(
                f"the hub could not be asked ({self.hub_failure}), "
                f"and the cached copy of {self.repo_id} has no {what}"
            )
        advice = ""
        if self.repo_id is not None:
            advice = _gguf_advice(self.repo_id)
        elif files := sorted(self.folder.glob("*.gguf")):
            advice = f"; for a GGUF model, name the file, such as {files[0]}"
        return ModelFileError(f"{self.repo_id or self.folder} has no {what}{advice}")

    def fetch(self, name: str) -> Path | None:
        """Returns a file of the model, downloading it if needed; None if it has no such file."""
        path = self.folder / name
        if path.is_file():
            return path
        if self.repo_id is None:
            return None
        from manyrail.checkpoints import hub

        return hub.fetch(self.access, self.repo_id, self.folder, name)

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Reads a JSON file, or its equivalent in a GGUF file's metadata. None if it is absent."""
        if self.gguf is not None:
            from manyrail.checkpoints.gguf.config import read_json

            content = read_json(self.gguf_file, name)
        else:
            content = self._read_json_file(name, dict, "object")
        if content is None or name != "config.json":
            return content
        return with_overrides(content, self.config_overrides)

    def read_json_list(self, name: str) -> list[Any] | None:
        """Reads a JSON file that holds an array. None if it is absent."""
        return None if self.gguf else self._read_json_file(name, list, "array")

    def _read_json_file(self, name: str, kind: type[_Json], kind_name: str) -> _Json | None:
        path = self.folder / name
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())  # detects UTF-16 and byte-order marks
        except (OSError, ValueError, RecursionError) as error:
            raise ModelFileError(f"cannot read {path}: {error}") from error
        if not isinstance(content, kind):
            raise ModelFileError(f"{path} must hold a JSON {kind_name}")
        return content


def names_hub_gguf(name: str) -> re.Match[str] | None:
    """Matches the name of a GGUF file on the hub, unless a local folder has its repository's."""
    match = _HUB_GGUF.fullmatch(name)
    return None if match and os.path.isdir(match[1]) else match  # noqa: PTH112 - never raises


def is_inside_folder(name: object) -> TypeGuard[str]:
    """Whether a path that a model's file gives stays inside the model's folder."""
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _download_small_files(
    access: HubAccess, repo_id: str, revision: str | None, with_code: bool
) -> ModelSource:
    from manyrail.checkpoints import hub

    snapshot = hub.open_snapshot(access, repo_id, revision, _MAIN_FILES)
    if snapshot is None:
        raise CheckpointError(f"{repo_id} has no config.json or tokenizer{_gguf_advice(repo_id)}")
    source = ModelSource(snapshot.folder, repo_id, hub_failure=snapshot.hub_failure, access=access)
    if source.hub_failure is None:
        hub.fetch_small_files(access, repo_id, source.folder, _SMALL_FILES)
        named = [*_files_named_by_tokenizer(source, with_code), *_files_of_modules(source)]
        hub.fetch_small_files(access, repo_id, source.folder, named)
    return source


def _files_of_modules(source: ModelSource) -> list[str]:
    """Returns the configs that go with a `modules.json`. Damage is for its reader to report."""
    modules = None
    with suppress(CheckpointError):
        modules = source.read_json_list(MODULES_FILE)
    if not modules:
        return []
    folders = [module.get("path") for module in modules if isinstance(module, dict)]
    configs = [str(Path(folder, "config.json")) for folder in folders if is_inside_folder(folder)]
    return [SENTENCE_CONFIG_FILE, *TRANSFORMER_CONFIG_FILES, *configs]


def _files_named_by_tokenizer(source: ModelSource, with_code: bool) -> list[str]:
    """Returns the files that `tokenizer_config.json` names: versioned tokenizers, and code."""
    config = source.read_json("tokenizer_config.json") or {}
    names = _strings(config.get("fast_tokenizer_files"))
    classes = config.get("auto_map") if with_code else None
    if isinstance(classes, dict):
        classes = classes.get("AutoTokenizer")
    # One that is written `OWNER/REPO--module.Class` is in another repository.
    own = [name for name in _strings(classes) if "--" not in name]
    return names + [f"{name.partition('.')[0]}.py" for name in own]


def _strings(values: object) -> list[str]:
    if not isinstance(values, list):
        return []
    return [value for value in values if isinstance(value, str)]


def _download_gguf(
    access: HubAccess, repo_id: str, revision: str | None, name: str | None, quantization: str
) -> ModelSource:
    from manyrail.checkpoints import hub

    name = name or choose_file(
        repo_id, hub.list_gguf_files(access, repo_id, revision), quantization
    )
    first, *others = split_file_names(name)
    snapshot = hub.open_snapshot(access, repo_id, revision, [first], quiet=False)
    if snapshot is None:
        raise CheckpointError(f"{repo_id} has no file {first}")
    for part in others:
        if hub.fetch(access, repo_id, snapshot.folder, part) is None:
            raise CheckpointError(f"{repo_id} has no file {part}")
    return ModelSource(snapshot.folder, repo_id, snapshot.folder / first, access=access)


def _gguf_advice(repo_id: str) -> str:
    if "gguf" not in repo_id.lower():
        return ""
    return f"; for a GGUF model, name its type, as in {repo_id}:Q4_K_M"
