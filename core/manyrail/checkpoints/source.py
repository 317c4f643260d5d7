"""Finds a model's files, in a folder, in a GGUF file or on the Hugging Face hub."""

import glob
import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyrail.checkpoints.gguf.locating import all_parts, choose_file, is_gguf
from manyrail.sdk.errors import CheckpointError

if TYPE_CHECKING:
    from manyrail.checkpoints.gguf.file import GgufFile

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf)|:([\w.-]+))")


@dataclass(frozen=True)
class ModelSource:
    """A folder with a model's configuration. For a hub model, the weights are fetched later."""

    folder: Path
    repo_id: str | None = None
    gguf: Path | None = None
    """A file that is the whole model. Whatever else is in the folder is then ignored."""

    @staticmethod
    def open(name: str, revision: str | None = None, with_code: bool = False) -> "ModelSource":
        if not name:  # as a path, it would mean the current folder
            raise CheckpointError("the name of a model or tokenizer cannot be empty")
        # Unlike pathlib's, these functions take any name without raising.
        path = Path(os.path.expanduser(name))  # noqa: PTH111
        if os.path.isdir(path):  # noqa: PTH112
            return ModelSource(path.absolute())
        if os.path.isfile(path):  # noqa: PTH113
            if not is_gguf(path):
                raise CheckpointError(
                    f"cannot load {name}: it is a file, but not GGUF; give a model's folder"
                )
            return ModelSource(path.absolute().parent, gguf=path.absolute())
        if (on_hub := _HUB_GGUF.fullmatch(name)) and not os.path.isdir(on_hub[1]):  # noqa: PTH112
            return _download_gguf(on_hub[1], revision, on_hub[2], on_hub[3])
        if name.endswith(".gguf"):
            raise CheckpointError(f"the file {name} does not exist")
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise CheckpointError(f"the model folder {name} does not exist")
        patterns = _SMALL_FILES + ["*.py"] * with_code
        return ModelSource(_download(name, revision, patterns, quiet=True), name)

    @cached_property
    def gguf_file(self) -> "GgufFile":
        from manyrail.checkpoints.gguf.file import GgufFile

        assert self.gguf is not None
        return GgufFile(self.gguf)

    def origin_of(self, name: str) -> Path:
        """The file to blame for what `read_json` says."""
        return self.gguf or self.folder / name

    def lacks(self, what: str) -> CheckpointError:
        """Where the model is there in GGUF files instead, the error says how to name one."""
        advice = ""
        if self.repo_id is None and (files := sorted(self.folder.glob("*.gguf"))):
            advice = f"; for a GGUF model, name the file, such as {files[0]}"
        elif self.repo_id is not None and "gguf" in self.repo_id.lower():
            advice = f"; for a GGUF model, name its type, as in {self.repo_id}:Q4_K_M"
        return CheckpointError(f"{self.repo_id or self.folder} has no {what}{advice}")

    def fetch(self, name: str) -> Path | None:
        """A file of the model, downloaded if need be; None if the model has no such file."""
        path = self.folder / name
        if self.repo_id is not None and not path.is_file():
            # A snapshot's folder is named after its commit, so all files come from one revision.
            _download(self.repo_id, self.folder.name, [name], quiet=False)
        return path if path.is_file() else None

    def read_json(self, name: str) -> dict[str, Any] | None:
        if self.gguf is not None:
            from manyrail.checkpoints.gguf.config import read_json

            return read_json(self.gguf_file, name)
        path = self.folder / name
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())  # detects UTF-16 and byte-order marks
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object")
        return content


def _download_gguf(
    repo_id: str, revision: str | None, name: str | None, quantization: str
) -> ModelSource:
    name = name or choose_file(repo_id, _list_files(repo_id, revision), quantization)
    parts = all_parts(name)
    folder = _download(repo_id, revision, list(map(glob.escape, parts)), quiet=False)
    if not (folder / parts[0]).is_file():
        raise CheckpointError(f"{repo_id} has no file {parts[0]}")
    return ModelSource(folder, repo_id, folder / parts[0])


def _list_files(repo_id: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repo_id, revision=revision)
    except Exception:  # offline, the cache answers; any other failure recurs and is reported
        folder = _download(repo_id, revision, [], quiet=True)
        return [str(path.relative_to(folder)) for path in folder.rglob("*.gguf")]


def _download(repo_id: str, revision: str | None, patterns: list[str], quiet: bool) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class Silent(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, name: str = "", **kwargs: Any) -> None:
            kwargs["disable"] = True
            super().__init__(*args, **kwargs)

    try:
        folder = snapshot_download(
            repo_id,
            revision=revision,
            allow_patterns=patterns,
            tqdm_class=Silent if quiet else None,
        )
    except Exception as error:  # the hub's errors, and those of its HTTP client, share no base
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{repo_id!r} is not a folder, and could not be fetched from the hub: {reason}"
        ) from error
    return Path(folder)
