"""A GGUF file's metadata, and where its tensors lie."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from manyrail.checkpoints.gguf.locating import all_parts
from manyrail.sdk.errors import CheckpointError

T = TypeVar("T")

_CUT_SHORT = "it is truncated or corrupt"


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order
    path: Path
    offset: int

    def read(self, start: int, count: int) -> NDArray[np.uint8]:
        """The bytes of `count` values. Read and not mapped, so that no page stays resident."""
        per_block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        data = np.empty(count // per_block * block_bytes, np.uint8)
        with _blaming(self.path), self.path.open("rb") as file:
            file.seek(self.offset + start // per_block * block_bytes)
            if file.readinto(data.data) != len(data):
                raise ValueError(_CUT_SHORT)
        return data

    def read_floats(self, start: int = 0, count: int | None = None) -> NDArray[np.float32]:
        data = self.read(start, math.prod(self.shape) if count is None else count)
        with _blaming(self.path):
            return gguf.dequantize(data, self.type)


class GgufFile:
    """One file, or all the parts of a split one."""

    def __init__(self, path: Path) -> None:
        self.path, *others = (path.with_name(name) for name in all_parts(path.name))
        self._metadata, self.tensors = _read_header(self.path)
        if (count := self.get("split.count", int) or 1) != len(others) + 1:
            raise self.error(
                f"it is one of {count} parts, whose names must end in -00001-of-{count:05}.gguf "
                "and so on"
            )
        for part in others:
            self.tensors |= _read_header(part)[1]

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...
    def get(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        value = self._metadata.get(key, default)
        if value is not None and not isinstance(value, kind):
            raise self.error(f"{key} must be of type {kind.__name__}, not {value!r:.40}")
        return value

    def require(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise self.error(f"{key} is missing")
        return value

    def get_list(self, key: str, kind: type[T]) -> list[T]:
        values = self.get(key, list, [])
        if values and not isinstance(values[0], kind):  # the format gives all items one type
            raise self.error(f"{key} must list values of type {kind.__name__}")
        return values

    def error(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {reason}")


class _Reader(gguf.GGUFReader):
    """Reads each array in one piece, and notices the end of the file.

    The base class makes numpy arrays for every item, which takes many seconds for a vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError(_CUT_SHORT)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order == "S":
            raise ValueError("big-endian files are not supported")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        start = orig_offs + 12
        if kind == GGUFValueType.STRING:
            items, end = _read_strings(self.data.data, start, count)
        elif kind in self.gguf_scalar_to_np:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]


def _read_strings(data: memoryview, at: int, count: int) -> tuple[NDArray[Any], int]:
    strings, length_at, size = [], struct.Struct("<Q").unpack_from, len(data)
    for _ in range(count):
        start = at + 8
        if start > size or (at := start + length_at(data, at)[0]) > size:
            raise ValueError(_CUT_SHORT)
        strings.append(str(data[start:at], "utf-8", "replace"))
    return np.array(strings, object), at


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    with _blaming(path):
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is only a pointer; run `git lfs pull`")
        if not start.startswith(b"GGUF"):
            raise ValueError("it is not a GGUF file")
        reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    return metadata, {
        x.name: StoredTensor(
            x.name, x.tensor_type, tuple(x.shape.tolist()[::-1]), path, x.data_offset
        )
        for x in reader.tensors
    }


def _value(field: gguf.ReaderField) -> Any:
    if field.types == [GGUFValueType.ARRAY]:
        return field.parts[-1].tolist()
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 0.95, as it was written, and not 0.949999988
    return field.contents()


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can make a parser raise anything
        raise CheckpointError(f"cannot read {path}: {error}") from error
