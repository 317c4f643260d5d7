"""A lowered kernel: instructions for machine.h, their registers, and a launch of them."""

import ctypes
import struct
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manyrail_kernels_triton.emulator import native
from manyrail_kernels_triton.emulator.tiles import Register, Tile

RANK = 4
"""An instruction's axes, and the most operands that it has."""
_ALIGNMENT = 64
_thread = threading.local()


@dataclass
class Label:
    """The target of jumps."""

    position: int = 0


class Instruction(NamedTuple):
    function: int
    shape: Sequence[int]
    operands: Sequence[Tile]
    strides: Sequence[Sequence[int]]
    target: Label | None = None


class Fault(NamedTuple):
    """An access outside of every argument's storage."""

    program: tuple[int, ...]
    address: int


class Assembler:
    """Collects a kernel's instructions, and the registers that are set before it starts."""

    def __init__(self) -> None:
        self.code: list[Instruction] = []
        self.presets = bytearray()
        self.grid = self.preset("i32", (6,))
        """The program's three ids, and then the grid's three sizes."""
        self._never = self.preset("i1", ())

    def preset(self, dtype: str, shape: tuple[int, ...], content: bytes = b"") -> Tile:
        tile = Tile.empty(dtype, shape)
        tile.register.offset = len(self.presets)
        self.presets += content.ljust(_round_up(tile.register.num_bytes, 8), b"\0")
        return tile

    def jump(self, target: Label, unless: Tile | None = None) -> None:
        self.code.append(Instruction(0, (), [unless or self._never], [(0,) * RANK], target))

    def place(self, label: Label) -> Label:
        label.position = len(self.code)
        return label

    def allocate_registers(self) -> int:
        """Gives each register a place, reusing those of dead ones. Returns the bytes in all."""
        deaths = defaultdict(list)
        for register, position in self._last_uses().items():
            deaths[position].append(register)
        free: dict[int, list[int | None]] = defaultdict(list)
        end = _round_up(len(self.presets), _ALIGNMENT)
        for position, instruction in enumerate(self.code):
            for register, *_ in instruction.operands:
                if register.offset is None and free[register.num_bytes]:
                    register.offset = free[register.num_bytes].pop()
                elif register.offset is None:
                    register.offset = end
                    end += _round_up(register.num_bytes, _ALIGNMENT)
            for register in deaths[position]:
                free[register.num_bytes].append(register.offset)
        return end

    def _last_uses(self) -> dict[Register, int]:
        first: dict[Register, int] = {}
        last: dict[Register, int] = {}
        for position, instruction in enumerate(self.code):
            for register, *_ in instruction.operands:
                if register.offset is None:
                    first.setdefault(register, position)
                    last[register] = position
            if instruction.target:  # what a loop takes from outside must last for every trip
                for register in last:
                    if first[register] < instruction.target.position <= last[register]:
                        last[register] = position
        return last


class Program:
    """A kernel that is ready to run."""

    def __init__(self, assembler: Assembler, parameters: Sequence[Tile]) -> None:
        self._num_bytes = assembler.allocate_registers()
        self._code = np.array([_encode(each) for each in assembler.code], np.int64)
        self._presets = bytes(assembler.presets)
        self._parameters = [(_offset(tile), tile.dtype) for tile in parameters]

    def launch(
        self,
        grid: Sequence[int],
        arguments: Sequence[float],
        ranges: Sequence[range],
        in_reverse: bool,
    ) -> Fault | None:
        """Runs a grid of three axes, which may touch only the addresses in `ranges`."""
        registers = _registers(self._num_bytes)
        registers.data[: len(self._presets)] = self._presets
        struct.pack_into("6i", registers.data, 0, 0, 0, 0, *grid)
        for (offset, dtype), value in zip(self._parameters, arguments, strict=True):
            struct.pack_into("8s", registers.data, offset, _pack(dtype, value))
        bounds = np.array(
            [*((each.start, each.stop) for each in ranges if each), (0, 0)], np.uint64
        )
        machine = (ctypes.c_uint64 * 5)(registers.ctypes.data, *[bounds.ctypes.data] * 2)
        code = ctypes.c_void_p(self._code.ctypes.data)
        native.build().launch(code, ctypes.c_int64(len(self._code)), machine, in_reverse)
        *_, has_faulted, address = machine
        return Fault(struct.unpack_from("3i", registers.data), address) if has_faulted else None


def _pack(dtype: str, value: float) -> bytes:
    """An integer of any width is the low bytes of the eight that this gives it."""
    if dtype in ("f32", "f64"):
        return struct.pack("f" if dtype == "f32" else "d", value).ljust(8)
    return struct.pack("Q", int(value) % 2**64)


def _encode(instruction: Instruction) -> list[int]:
    """As machine.h lays out an `Instruction`."""
    target = instruction.target
    words = [instruction.function, *([target.position] * RANK if target else instruction.shape)]
    for tile, strides in zip(instruction.operands, instruction.strides, strict=True):
        words += [_offset(tile), *strides]
    return words + [0] * (1 + RANK) * (RANK - len(instruction.operands))


def _offset(tile: Tile) -> int:
    assert tile.register.offset is not None
    return tile.register.offset + tile.start


def _registers(num_bytes: int) -> np.ndarray:
    """Aligned memory, which all of a thread's launches share."""
    if len(getattr(_thread, "registers", ())) < num_bytes:
        memory = np.empty(num_bytes + _ALIGNMENT, np.uint8)
        _thread.registers = memory[-memory.ctypes.data % _ALIGNMENT :]
    registers: np.ndarray = _thread.registers
    return registers


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
