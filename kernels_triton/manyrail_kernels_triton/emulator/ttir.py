"""Gets a kernel's Triton IR from Triton's own front end, which needs no GPU, and parses it."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource
from triton.compiler.code_generator import ast_to_ttir
from triton.runtime.cache import get_cache_manager
from triton.runtime.interpreter import InterpreterOptions

_OPTIONS = InterpreterOptions(sanitize_overflow=False)  # no vendor's, so all share the IR
_PASSES = ("inliner", "canonicalizer", "cse", "symbol_dce", "licm")

_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?(\^?[\w.]+)"?(.*)')
_VALUE = re.compile(r"%[\w.$#-]+")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(!tt\.ptr<\w+|\b[if]\d\w*|\bbf16|(?<=x)\w+)")


class Type(NamedTuple):
    dtype: str
    """As the IR spells it, but that a pointer to `f32` is `*f32`."""
    shape: tuple[int, ...]


@dataclass
class Operation:
    """One operation. A block's label counts as one, named `^bb1` or the like."""

    name: str
    results: list[str]
    text: str
    """All that follows the name, without the regions."""
    regions: list[list["Operation"]] = field(default_factory=list)

    @property
    def values(self) -> list[str]:
        """The names in `text`: the operands, and any arguments that it declares."""
        return value_names(self.text)

    @property
    def type(self) -> Type:
        """The last type in `text`, which for most operations is the result's."""
        return parse_types(self.text.rpartition(" : ")[2])[-1]

    @property
    def keyword(self) -> str:
        """The first word: a comparison's predicate, an axis of the grid, or a constant."""
        return self.text.split()[0].rstrip(",")

    def attribute(self, name: str) -> str | None:
        found = re.search(rf"\b{name} = (?:array<i32: ([^>]*)|([\w-]+))", self.text)
        return found and (found[1] or found[2])


def value_names(text: str) -> list[str]:
    return _VALUE.findall(text)


def parse_types(text: str) -> list[Type]:
    return [
        Type(dtype.replace("!tt.ptr<", "*"), tuple(map(int, sizes.split("x")[:-1])))
        for sizes, dtype in _TYPE.findall(text)
    ]


def kernel_ir(kernel: Any, signature: dict[str, str], constants: dict[str, Any]) -> Operation:
    """The `tt.func` of one specialization, with its calls inlined."""
    source = ASTSource(kernel, signature, constants)
    key = f"{triton.__version__} {_OPTIONS} {_PASSES} {source.hash()}"
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    path = cache.get_file("emulator.mlir") or cache.put(_generate(source), "emulator.mlir")
    lines = Path(path).read_text().splitlines()
    (module,), _ = _parse_region(line.partition("//")[0].strip() for line in lines)
    return module.regions[0][0]


def _generate(source: Any) -> str:
    context = ir.context()
    ir.load_dialects(context)
    hooks = {"min_dot_size": lambda *_: (1, 1, 1)}
    module = ast_to_ttir(source.fn, source, context, _OPTIONS, hooks, module_map={})
    manager = ir.pass_manager(context)
    for name in _PASSES:
        getattr(passes.common, f"add_{name}")(manager)
    try:
        manager.run(module, "emulator")
    except TypeError:  # older releases take no name
        manager.run(module)
    text: str = module.str_nodebug()
    return text


def _parse_region(lines: Iterator[str]) -> tuple[list[Operation], str]:
    """The operations up to a closing brace, and the line that has the brace."""
    operations: list[Operation] = []
    for line in lines:
        if line.startswith("}"):
            return operations, line
        if match := _OPERATION.fullmatch(line):
            operation = Operation(match[2], _result_names(match[1] or ""), match[3])
            while line.endswith("{"):
                region, line = _parse_region(lines)
                operation.regions.append(region)
            operations.append(operation)
    return operations, ""


def _result_names(text: str) -> list[str]:
    """`%x:2` stands for `%x#0` and `%x#1`."""
    name, _, count = text.partition(":")
    return [f"{name}#{index}" for index in range(int(count))] if count else value_names(text)
