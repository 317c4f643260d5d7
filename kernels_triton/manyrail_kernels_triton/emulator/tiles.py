"""A kernel's values: strided views of registers, so that a broadcast or a transpose is free."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

FLOATS = {
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E4M3FNUZ": torch.float8_e4m3fnuz,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
_SIZES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8} | {
    name: dtype.itemsize for name, dtype in FLOATS.items()
}


def size_of(dtype: str) -> int:
    if dtype.startswith("*"):
        return 8
    if dtype not in _SIZES:
        raise NotImplementedError(f"the type {dtype}")
    return _SIZES[dtype]


@dataclass(eq=False)
class Register:
    """Room for a value. It has a place among the others once the whole kernel is known."""

    num_bytes: int
    offset: int | None = None


class Tile(NamedTuple):
    register: Register
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, and 0 along an axis that is broadcast or has one element."""
    start: int = 0

    @classmethod
    def empty(cls, dtype: str, shape: Sequence[int]) -> "Tile":
        register = Register(math.prod(shape) * size_of(dtype))
        return cls(register, dtype, tuple(shape), _dense_strides(dtype, shape))

    @property
    def is_dense(self) -> bool:
        return self.strides == _dense_strides(self.dtype, self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "Tile":
        """Of a dense tile."""
        return self._replace(shape=shape, strides=_dense_strides(self.dtype, shape))

    def broadcast(self, shape: tuple[int, ...]) -> "Tile":
        """Of a scalar, or of a tile with as many axes. It may also undo a broadcast."""
        if shape == self.shape:
            return self
        strides = self.strides or (0,) * len(shape)
        return Tile(self.register, self.dtype, shape, strides, self.start)

    def unsqueeze(self, axis: int) -> "Tile":
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self._replace(shape=shape, strides=(*self.strides[:axis], 0, *self.strides[axis:]))

    def permute(self, order: Sequence[int]) -> "Tile":
        shape = tuple(self.shape[axis] for axis in order)
        return self._replace(shape=shape, strides=tuple(self.strides[axis] for axis in order))

    def narrow(self, axis: int, first: int, count: int) -> "Tile":
        shape, strides = list(self.shape), list(self.strides)
        start = self.start + first * strides[axis]
        shape[axis] = count
        strides[axis] *= count > 1
        return Tile(self.register, self.dtype, tuple(shape), tuple(strides), start)

    def flip(self, axis: int) -> "Tile":
        strides = tuple(-step if each == axis else step for each, step in enumerate(self.strides))
        start = self.start + (self.shape[axis] - 1) * self.strides[axis]
        return self._replace(strides=strides, start=start)

    def select(self, axis: int, index: int) -> "Tile":
        others = [other for other in range(len(self.shape)) if other != axis]
        return self.narrow(axis, index, 1).permute(others)


def _dense_strides(dtype: str, shape: Sequence[int]) -> tuple[int, ...]:
    strides = []
    stride = size_of(dtype)
    for size in reversed(shape):
        strides.append(stride if size > 1 else 0)
        stride *= size
    return tuple(reversed(strides))
