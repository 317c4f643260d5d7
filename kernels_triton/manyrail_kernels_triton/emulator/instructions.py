"""Emits instructions on tiles: arithmetic, copies, memory accesses and matrix products."""

import functools
from collections.abc import Sequence

from manyrail_kernels_triton.emulator import native
from manyrail_kernels_triton.emulator.program import RANK, Assembler, Instruction
from manyrail_kernels_triton.emulator.tiles import FLOATS, Tile, size_of

_NARROW_FLOATS = FLOATS.keys() - {"f32", "f64"}
_VECTOR_BYTES = 64


class Emitter(Assembler):
    """An assembler that knows the instructions."""

    def compute(self, formula: str, dtype: str, *operands: Tile, unsigned: bool = False) -> Tile:
        """Applies a C expression in `a`, `b` and `c`, once for all that is broadcast."""
        shape = max((tile.shape for tile in operands), key=len)
        strides = zip(*(tile.broadcast(shape).strides for tile in operands), strict=True)
        distinct = tuple(
            size if any(each) else 1 for size, each in zip(shape, strides, strict=True)
        )
        result = Tile.empty(dtype, distinct)
        tiles = [result, *(tile.broadcast(distinct) for tile in operands)]
        self._emit(*_formula_row(formula, tuple(tile.dtype for tile in tiles), unsigned), tiles)
        return result.broadcast(shape)

    def select(self, condition: Tile, chosen: Tile, other: Tile) -> Tile:
        bits = f"i{8 * size_of(chosen.dtype)}"
        choices = (tile._replace(dtype=bits) for tile in (chosen, other))
        return self.compute("a ? b : c", bits, condition, *choices)._replace(dtype=chosen.dtype)

    def copy(self, target: Tile, source: Tile) -> Tile:
        """Converts, if their types differ."""
        types: tuple[str, ...]
        if target.dtype == source.dtype:
            row, types = "EACH(k) AT(0, k) = AT(1, k);", (_bits(target.dtype),) * 2
        else:
            row, types = _formula_row("a", (target.dtype, source.dtype), False)
        self._emit(row, types, [target, source])
        return target

    def clone(self, tile: Tile) -> Tile:
        return self.copy(Tile.empty(tile.dtype, tile.shape), tile)

    def dense(self, tile: Tile, dtype: str) -> Tile:
        if tile.dtype != dtype:  # apart from a transpose, this vectorizes
            order = sorted(range(len(tile.shape)), key=lambda axis: -tile.strides[axis])
            converted = self.compute("a", dtype, tile.permute(order))
            tile = converted.permute([order.index(axis) for axis in range(len(order))])
        return tile if tile.is_dense else self.clone(tile)

    def load(self, addresses: Tile, mask: Tile, other: Tile) -> Tile:
        result = Tile.empty(other.dtype, addresses.shape)
        types = (_bits(other.dtype), "u64", "u8", _bits(other.dtype))
        self._emit("LOAD", types, [result, addresses, mask, other], keeps_rows=True)
        return result

    def update(self, formula: str, ctype: str, addresses: Tile, mask: Tile, values: Tile) -> Tile:
        """Stores a C expression in `a`, from memory, and `b`, from `values`. Returns `a`."""
        result = Tile.empty(values.dtype, addresses.shape)
        types = (ctype, "u64", "u8", ctype)
        self._emit(f"UPDATE({formula})", types, [result, addresses, mask, values])
        return result

    def store(self, addresses: Tile, mask: Tile, values: Tile) -> None:
        self.update("b", _bits(values.dtype), addresses, mask, values)

    def dot(self, a: Tile, b: Tile, c: Tile) -> Tile:
        dtype = "f32" if c.dtype in _NARROW_FLOATS else c.dtype
        batch, height, width = (1, *c.shape)[-3:]
        lanes = min(width, _VECTOR_BYTES // size_of(dtype))
        tiling = {
            "DOT": dtype,
            "LANES": lanes,
            "VECTORS": min(width // lanes, 4),
            "ROWS": min(height, 4),
        }
        tiles = [Tile.empty(dtype, c.shape), *(self.dense(tile, dtype) for tile in (a, b, c))]
        function = native.instruction(_define(tiling), fuses=True)
        shape = (batch, height, width, a.shape[-1])
        self.code.append(Instruction(function, shape, tiles, [(0,) * RANK] * len(tiles)))
        return self.dense(tiles[0], c.dtype)

    def _emit(
        self, row: str, types: tuple[str, ...], tiles: Sequence[Tile], keeps_rows: bool = False
    ) -> None:
        shape = tiles[0].shape
        all_strides = tuple(tile.broadcast(shape).strides for tile in tiles)
        function, sizes, strides = _loop_nest(row, types, shape, all_strides, keeps_rows)
        self.code.append(Instruction(function, sizes, tiles, strides))


@functools.cache
def _loop_nest(
    row: str,
    types: tuple[str, ...],
    shape: tuple[int, ...],
    strides: tuple[tuple[int, ...], ...],
    keeps_rows: bool,
) -> tuple[int, Sequence[int], Sequence[Sequence[int]]]:
    """An instruction's function, shape and strides. Unless it `keeps_rows`, axes are merged."""
    axes: list[tuple[int, ...]] = []  # each is a size, and then every operand's stride
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if axes and not keeps_rows and axes[-1][1:] == tuple(size * step for step in steps):
            size *= axes.pop()[0]
        axes.append((size, *steps))
    if len(axes) > RANK:
        raise NotImplementedError(f"a tile of more than {RANK} axes")
    unit_steps = [int(ctype[1:]) // 8 for ctype in types]
    axes = axes or [(1, *unit_steps)]
    sizes, *merged = zip(*[(1, *[0] * len(types))] * (RANK - len(axes)), *axes, strict=True)
    macros: dict[str, object] = {"ROW": row}
    for index, (ctype, unit, step) in enumerate(zip(types, unit_steps, axes[-1][1:], strict=True)):
        macros[f"T{index}"] = ctype
        macros[f"STEP{index}"] = step if step in (0, unit) else f"operand{index}.strides[3]"
    return native.instruction(_define(macros)), sizes, merged


@functools.cache
def _formula_row(
    formula: str, dtypes: tuple[str, ...], unsigned: bool
) -> tuple[str, tuple[str, ...]]:
    """The C for a row, and its operands' C types. Narrow floats are computed in float32."""
    types = tuple(_ctype(dtype, unsigned) for dtype in dtypes)
    reads = ""
    for index, (name, dtype) in enumerate(zip("abc", dtypes[1:], strict=False), 1):
        if dtype in _NARROW_FLOATS:
            reads += f"f32 {name} = decode({dtype}, AT({index}, k)); "
        else:
            sign = "-" if dtype == "i1" and not unsigned else ""  # as a signed bit, true is -1
            reads += f"T{index} {name} = {sign}AT({index}, k); "
    if dtypes[0] in _NARROW_FLOATS:
        formula = f"encode({dtypes[0]}, {formula})"
    elif dtypes[0] == "i1":
        formula = f"({formula}) & 1"
    return f"EACH(k) {{ {reads}AT(0, k) = {formula}; }}", types


def _ctype(dtype: str, unsigned: bool) -> str:
    if dtype in ("f32", "f64"):
        return dtype
    return f"i{8 * size_of(dtype)}" if dtype.startswith("i") and not unsigned else _bits(dtype)


def _bits(dtype: str) -> str:
    return f"u{8 * size_of(dtype)}"


def _define(macros: dict[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())
