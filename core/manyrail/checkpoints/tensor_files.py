"""Reads tensors out of weight files, one at a time."""

import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from manyrail.checkpoints.source import ModelSource, is_inside_folder
from manyrail.sdk import Translation
from manyrail.sdk.errors import CheckpointError

_FILE_NAMES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
_MAX_RESIDENT_FRACTION = 1 / 64
# Quantization tools drop the MTP head, so publishers copy its file in, and the index may miss it.
_MTP_FILE_NAMES = ("mtp.safetensors", "model_mtp.safetensors")
_MTP_TENSOR = re.compile(r"\b(mtp|enorm)\.")


class TensorFiles:
    """A checkpoint's safetensors or PyTorch files: those in its index, or its single file.

    Other files are ignored, but for an MTP head's own if `with_mtp`. Tensors are renamed and
    converted by the checkpoint's `Translation`.
    """

    def __init__(
        self,
        source: ModelSource,
        load_format: str,
        translation: Translation | None = None,
        with_mtp: bool = False,
    ) -> None:
        translation = translation or Translation({})
        self._convert = translation.convert
        self._current_file: _OpenFile | None = None
        self._names_in_file: dict[str, str] = {}  # of the tensors in subfolders
        wanted = [name for kind, name in _FILE_NAMES.items() if load_format in ("auto", kind)]
        for name in wanted:
            if paths := self._locate(source, name, load_format):
                if with_mtp and not any(map(_MTP_TENSOR.search, paths)):
                    paths = self._locate_mtp_head(source) | paths
                self._paths = paths
                self._stored_names = _stored_names_by_new_name(paths, translation)
                return
        raise source.missing_file_error(f"weights: looked for {' and '.join(wanted)}")

    def add_subfolder(self, source: ModelSource, folder: str) -> None:
        """Adds the tensors of a module that has its own file, each as `FOLDER/NAME`."""
        names = [f"{folder}/{name}" for name in _FILE_NAMES.values()]
        present = [name for name in names if (source.folder / name).is_file()]
        path = next(filter(None, map(source.fetch, present or names)), None)
        if path is None:
            raise source.missing_file_error(" or ".join(names))
        for name_in_file in self._tensors_in(path):
            name = f"{folder}/{name_in_file}"
            self._paths[name] = path
            self._stored_names[name] = name
            self._names_in_file[name] = name_in_file

    def names(self) -> list[str]:
        return list(self._stored_names)

    def stored_name(self, name: str) -> str:
        return self._stored_names[name]

    def read(self, name: str) -> Tensor:
        stored = self._stored_names[name]
        path = self._paths[stored]
        with _wrap_read_errors(path, f"{stored} from "):
            file = self._open_file(path)
            tensor = file.read(self._names_in_file.get(stored, stored))
            if file.bytes_until_reopen < 0:
                self._current_file = None
            if self._convert is None or name in self._names_in_file:
                return tensor
            return self._convert(name, tensor)

    def _locate(self, source: ModelSource, name: str, load_format: str) -> dict[str, Path]:
        """Returns each tensor's file, downloading the files if needed. Empty if there are none."""
        index = source.read_json(f"{name}.index.json")
        if index is None:
            path = _fetch_unsharded(source, name, load_format)
            return self._tensors_in(path) if path else {}
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not all(map(is_inside_folder, weight_map.values())):
            raise CheckpointError(f"{source.folder / name}.index.json has no valid weight_map")
        paths = {}
        for shard in sorted(set(weight_map.values())):
            path = source.fetch(shard)
            if path is None:
                raise CheckpointError(f"{source.folder / shard} is in the index, but missing")
            paths[shard] = path
        return {tensor: paths[shard] for tensor, shard in weight_map.items()}

    def _locate_mtp_head(self, source: ModelSource) -> dict[str, Path]:
        for name in _MTP_FILE_NAMES:
            if path := source.fetch(name):
                return self._tensors_in(path)
        return {}

    def _tensors_in(self, path: Path) -> dict[str, Path]:
        with _wrap_read_errors(path):
            return dict.fromkeys(self._open_file(path).names, path)

    def _open_file(self, path: Path) -> "_OpenFile":
        if self._current_file is None or self._current_file.path != path:
            self._current_file = None  # first, so that two are never held
            self._current_file = _OpenFile(path)
        return self._current_file


class _OpenFile:
    """A memory-mapped weight file.

    Pages that were read stay resident until the file and its tensors are dropped. Reopening it for
    each tensor would parse a long header thousands of times, so it is reopened whenever a small
    fraction of it has been read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes_until_reopen = path.stat().st_size * _MAX_RESIDENT_FRACTION
        self._get: Callable[[str], Tensor]
        if path.suffix == ".safetensors":
            file = safe_open(path, framework="pt")
            self.names = list(file.keys())
            self._get = file.get_tensor
            return
        can_mmap = zipfile.is_zipfile(path)
        if not can_mmap:  # the older format can only be read whole
            self.bytes_until_reopen = math.inf
        content = torch.load(path, "cpu", weights_only=True, mmap=can_mmap)
        if not isinstance(content, dict) or not all(
            isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
        ):
            raise ValueError("it must hold named tensors, and nothing else")
        self.names = list(content)
        self._get = content.__getitem__

    def read(self, name: str) -> Tensor:
        tensor = self._get(name)
        self.bytes_until_reopen -= tensor.nbytes
        return tensor


def _fetch_unsharded(source: ModelSource, name: str, load_format: str) -> Path | None:
    try:
        return source.fetch(name)
    except CheckpointError:
        # The hub is unreachable. If an earlier run loaded .bin files, use those.
        is_preferred = load_format == "auto" and name == _FILE_NAMES["safetensors"]
        if is_preferred and any(source.folder.glob("pytorch_model*.bin")):
            return None
        raise


def _stored_names_by_new_name(names: Iterable[str], translation: Translation) -> dict[str, str]:
    stored: dict[str, str] = {}
    for name in names:
        new = translation.rename(name) if translation.rename else name
        if new is not None and stored.setdefault(new, name) != name:
            raise CheckpointError(f"{stored[new]} and {name} would both be {new}")
    return stored


@contextmanager
def _wrap_read_errors(path: Path, what: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can make a parser raise anything
        reason = "it is only a pointer; run `git lfs pull`" if _is_git_lfs_pointer(path) else error
        raise CheckpointError(f"cannot read {what}{path}: {reason}") from error


def _is_git_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")
    return False
