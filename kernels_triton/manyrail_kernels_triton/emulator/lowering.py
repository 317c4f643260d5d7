"""Lowers a kernel's Triton IR to a program. What it does not know, it refuses by name."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from manyrail_kernels_triton.emulator import formulas
from manyrail_kernels_triton.emulator.instructions import Emitter
from manyrail_kernels_triton.emulator.program import Label, Program
from manyrail_kernels_triton.emulator.tiles import FLOATS, Tile, size_of
from manyrail_kernels_triton.emulator.ttir import Operation, parse_types, value_names

Tiles = Sequence[Tile]
Rule = Callable[..., Tile | Tiles | None]

_RULES: dict[str, Rule] = {}
_TERMINATORS = ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
_UNDEFINED = b"\xff" * 8  # NaN or -1, so that a kernel which relies on such a value shows it
_MIN_DOT_DEPTH = 16  # NVIDIA's compiler refuses less


def lower(function: Operation) -> Program:
    """Raises `NotImplementedError`, with the name of an operation or a type."""
    lowering = _Lowering()
    declarations = re.findall(r"(%[^:]+): ([^,)]+)", function.text)
    parameters = [lowering.code.preset(*parse_types(type)[0]) for _, type in declarations]
    lowering.region(function.regions[0], [name for name, _ in declarations], parameters)
    lowering.code.place(lowering.end)
    return Program(lowering.code, parameters)


def _lowers(*names: str) -> Callable[[Rule], Rule]:
    """Registers a method, which takes the operation and returns its results."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


class _Lowering:
    def __init__(self) -> None:
        self.code = Emitter()
        self.end = Label()
        self._values: dict[str, Tile] = {}
        self._blocks: dict[str, Label] = defaultdict(Label)
        self._block_arguments: dict[str, Tiles] = {}
        self._true = self.code.preset("i1", (), b"\1")

    def region(self, body: list[Operation], names: Sequence[str] = (), tiles: Tiles = ()) -> Tiles:
        """Lowers a region, given its arguments. Returns what it yields."""
        if body and body[0].name == "^bb0":
            names, body = body[0].values, body[1:]
        self._values.update(zip(names, tiles, strict=True))
        for op in body:
            if op.name in _TERMINATORS:
                return self._operands(op)
            rule = _Lowering._block if op.name.startswith("^") else _RULES.get(op.name)
            if rule is None:
                raise NotImplementedError(op.name)
            results = rule(self, op) or []
            results = [results] if isinstance(results, Tile) else results
            self._values.update(zip(op.results, results, strict=True))
        return []

    def _operands(self, op: Operation) -> list[Tile]:
        return self._tiles(op.values)

    def _tiles(self, names: Sequence[str]) -> list[Tile]:
        return [self._values[name] for name in names]

    # Values

    @_lowers("arith.constant")
    def _constant(self, op: Operation) -> Tile:
        literal = op.keyword.removeprefix("dense<").removesuffix(">")
        dtype, shape = op.type if " : " in op.text else ("i1", ())
        if literal.startswith(("[", '"')):
            raise NotImplementedError("a constant whose elements differ")
        if dtype in FLOATS and not literal.startswith("0x"):
            number = torch.tensor([float(literal)], dtype=FLOATS[dtype])
            content = number.view(torch.uint8).numpy().tobytes()
        else:
            value = int({"true": "1", "false": "0"}.get(literal, literal), 0)
            content = (value % 2**64).to_bytes(8, "little")
        return self.code.preset(dtype, (), content).broadcast(shape)

    @_lowers("ub.poison")
    def _poison(self, op: Operation) -> Tile:
        return self.code.preset(op.type.dtype, (), _UNDEFINED).broadcast(op.type.shape)

    @_lowers("tt.make_range")
    def _range(self, op: Operation) -> Tile:
        values = np.arange(_integer(op, "start"), _integer(op, "end"), dtype=np.int32)
        return self.code.preset(*op.type, values.tobytes())

    @_lowers("tt.get_program_id", "tt.get_num_programs")
    def _grid(self, op: Operation) -> Tile:
        first = 0 if op.name == "tt.get_program_id" else 3
        return self.code.grid.select(0, first + "xyz".index(op.keyword))

    @_lowers("ttg.barrier", "gpu.barrier", "llvm.intr.assume")
    def _nothing(self, op: Operation) -> None:
        """A program has one thread here, and nothing is optimized."""

    # Shapes

    @_lowers("tt.splat", "tt.broadcast")
    def _broadcast(self, op: Operation) -> Tile:
        return self._operands(op)[0].broadcast(op.type.shape)

    @_lowers("tt.expand_dims")
    def _expand_dims(self, op: Operation) -> Tile:
        return self._operands(op)[0].unsqueeze(_integer(op, "axis"))

    @_lowers("tt.trans")
    def _transpose(self, op: Operation) -> Tile:
        order = str(op.attribute("order")).split(",")
        return self._operands(op)[0].permute([int(axis) for axis in order])

    @_lowers("tt.reshape", "tt.unsplat")
    def _reshape(self, op: Operation) -> Tile:
        (tile,) = self._operands(op)
        return self.code.dense(tile, tile.dtype).reshape(op.type.shape)

    @_lowers("tt.join")
    def _join(self, op: Operation) -> Tile:
        result = Tile.empty(*op.type)
        for index, tile in enumerate(self._operands(op)):
            self.code.copy(result.select(len(tile.shape), index), tile)
        return result

    @_lowers("tt.split")
    def _split(self, op: Operation) -> Tiles:
        (tile,) = self._operands(op)
        return [tile.select(len(tile.shape) - 1, index) for index in range(2)]

    @_lowers("tt.bitcast", "arith.bitcast", "tt.int_to_ptr", "tt.ptr_to_int")
    def _bitcast(self, op: Operation) -> Tile:
        return self._operands(op)[0]._replace(dtype=op.type.dtype)

    # Arithmetic

    @_lowers(*formulas.SIGNED, *formulas.UNSIGNED)
    def _elementwise(self, op: Operation) -> Tile:
        _require(op, "rounding", "rtne")
        _require(op, "propagateNan", "none")
        unsigned = op.name in formulas.UNSIGNED
        formula = (formulas.UNSIGNED if unsigned else formulas.SIGNED)[op.name]
        return self.code.compute(formula, op.type.dtype, *self._operands(op), unsigned=unsigned)

    @_lowers("arith.cmpi", "arith.cmpf")
    def _compare(self, op: Operation) -> Tile:
        known = (
            formulas.FLOAT_COMPARISONS if op.name == "arith.cmpf" else formulas.INTEGER_COMPARISONS
        )
        unsigned = op.keyword.startswith("u")
        return self.code.compute(_variant(op, known), "i1", *self._operands(op), unsigned=unsigned)

    @_lowers("arith.select")
    def _select(self, op: Operation) -> Tile:
        return self.code.select(*self._operands(op))

    @_lowers("tt.dot")
    def _dot(self, op: Operation) -> Tile:
        a, b, c = self._operands(op)
        if a.shape[-1] < _MIN_DOT_DEPTH:
            raise NotImplementedError(f"{op.name} over fewer than {_MIN_DOT_DEPTH} terms")
        if a.dtype == "f32":
            _require(op, "inputPrecision", "ieee")
        return self.code.dot(a, b, c)

    @_lowers("tt.reduce")
    def _reduce(self, op: Operation) -> Tiles:
        """Combines the two halves, until one element is left."""
        axis = _integer(op, "axis")
        tiles: Tiles = self._operands(op)
        while half := tiles[0].shape[axis] // 2:
            tiles = self._combine(op, tiles, axis, half, half)
        return [tile.select(axis, 0) for tile in tiles]

    @_lowers("tt.scan")
    def _scan(self, op: Operation) -> Tiles:
        """Combines each element with the one at a distance that doubles."""
        axis = _integer(op, "axis")
        tiles = [self.code.clone(tile) for tile in self._operands(op)]
        size = tiles[0].shape[axis]
        is_reversed = op.attribute("reverse") == "true"
        views = [tile.flip(axis) if is_reversed else tile for tile in tiles]
        for distance in (1 << step for step in range(size.bit_length() - 1)):
            combined = self._combine(op, views, axis, distance, size - distance)
            self._assign([view.narrow(axis, distance, size - distance) for view in views], combined)
        return tiles

    def _combine(self, op: Operation, tiles: Tiles, axis: int, distance: int, count: int) -> Tiles:
        """Applies `op`'s region to `count` elements, each with the one `distance` further on."""
        arguments = [tile.narrow(axis, first, count) for first in (0, distance) for tile in tiles]
        results = self.region(op.regions[0], tiles=arguments)
        return [tile.broadcast(arguments[0].shape) for tile in results]

    # Memory

    @_lowers("tt.addptr")
    def _add_pointer(self, op: Operation) -> Tile:
        pointers, offsets = self._operands(op)
        formula = f"a + (i64)b * {size_of(pointers.dtype[1:])}"
        return self.code.compute(formula, pointers.dtype, pointers, offsets)

    @_lowers("tt.load")
    def _load(self, op: Operation) -> Tile:
        pointers, *rest = self._operands(op)
        defaults = [self._true, self.code.preset(pointers.dtype[1:], (), _UNDEFINED)]
        return self.code.load(pointers, *rest, *defaults[len(rest) :])

    @_lowers("tt.store")
    def _store(self, op: Operation) -> None:
        pointers, values, mask, *_ = *self._operands(op), self._true
        self.code.store(pointers, mask, values)

    @_lowers("tt.atomic_rmw")
    def _atomic(self, op: Operation) -> Tile:
        pointers, values, mask, *_ = *self._operands(op), self._true
        if size_of(values.dtype) < 4:
            raise NotImplementedError(f"{op.name} of {values.dtype}")
        ctype = values.dtype.replace("i", "u") if op.keyword.startswith("u") else values.dtype
        return self.code.update(_variant(op, formulas.ATOMICS), ctype, pointers, mask, values)

    # Control flow

    @_lowers("scf.if")
    def _if(self, op: Operation) -> Tiles:
        results = [Tile.empty(*type) for type in parse_types(op.text.partition("->")[2])]
        otherwise, done = Label(), Label()
        self.code.jump(otherwise, unless=self._operands(op)[0])
        self._assign(results, self.region(op.regions[0]))
        self.code.jump(done)
        self.code.place(otherwise)
        for body in op.regions[1:]:
            self._assign(results, self.region(body))
        self.code.place(done)
        return results

    @_lowers("scf.for")
    def _for(self, op: Operation) -> Tiles:
        index_name, *names = op.values
        start, stop, step = self._tiles(names[:3])
        index, *carried = (self.code.clone(tile) for tile in [start, *self._tiles(names[4::2])])
        head, done = self.code.place(Label()), Label()
        unsigned = op.keyword == "unsigned"
        self.code.jump(
            done, unless=self.code.compute("a < b", "i1", index, stop, unsigned=unsigned)
        )
        yielded = self.region(op.regions[0], [index_name, *names[3::2]], [index, *carried])
        following = self.code.compute("a + b", index.dtype, index, step)
        self._assign([index, *carried], [following, *yielded])
        self.code.jump(head)
        self.code.place(done)
        return carried

    @_lowers("scf.while")
    def _while(self, op: Operation) -> Tiles:
        carried = [self.code.clone(tile) for tile in self._tiles(op.values[1::2])]
        head, done = self.code.place(Label()), Label()
        condition, *results = self.region(op.regions[0], op.values[::2], carried)
        self.code.jump(done, unless=condition)
        self._assign(carried, self.region(op.regions[1], tiles=results))
        self.code.jump(head)
        self.code.place(done)
        return results

    @_lowers("cf.br", "cf.cond_br")
    def _branch(self, op: Operation) -> None:
        condition, *targets = op.text.split("^")
        otherwise = Label()
        for tile in self._tiles(value_names(condition)):
            self.code.jump(otherwise, unless=tile)
        self._enter(targets[0])
        self.code.place(otherwise)
        for target in targets[1:]:
            self._enter(target)

    def _enter(self, target: str) -> None:
        """Jumps to a block, which is given as `bb1(%x : i32)`."""
        name = "^" + re.split(r"\W", target)[0]
        tiles = self._tiles(value_names(target))
        fresh = [Tile.empty(tile.dtype, tile.shape) for tile in tiles]
        self._assign(self._block_arguments.setdefault(name, fresh), tiles)
        self.code.jump(self._blocks[name])

    def _block(self, op: Operation) -> None:
        self.code.place(self._blocks[op.name])
        self._values.update(zip(op.values, self._block_arguments[op.name], strict=True))

    @_lowers("tt.return")
    def _return(self, op: Operation) -> None:
        self.code.jump(self.end)

    def _assign(self, targets: Tiles, sources: Tiles) -> None:
        """All at once: a source may be a view of a target."""
        written = {tile.register for tile in targets}
        sources = [self.code.clone(tile) if tile.register in written else tile for tile in sources]
        for target, source in zip(targets, sources, strict=True):
            self.code.copy(target, source)


def _integer(op: Operation, attribute: str) -> int:
    return int(str(op.attribute(attribute)))


def _variant(op: Operation, known: dict[str, str]) -> str:
    if op.keyword not in known:
        raise NotImplementedError(f"{op.name} {op.keyword}")
    return known[op.keyword]


def _require(op: Operation, attribute: str, supported: str) -> None:
    if attribute in op.text and op.attribute(attribute) != supported:
        raise NotImplementedError(f"{op.name} with {attribute} = {op.attribute(attribute)}")
