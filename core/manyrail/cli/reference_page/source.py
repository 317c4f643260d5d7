"""Reads the sdk's definitions from its source.

Only the source has the docstrings of fields and type aliases, and annotations that read the same in
every version of Python.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from manyrail import sdk
from manyrail.cli.reference_page.docstring import Docstring, parse_docstring

SDK_FOLDER = Path(sdk.__file__).parent

_PUBLIC_SPECIAL_METHODS = ("__init__", "__call__")


class Parameter(NamedTuple):
    """A function's parameter. Its name includes any stars, and `/` or `*` may stand alone."""

    name: str
    annotation: str = ""
    default: str = ""


@dataclass(frozen=True)
class Definition:
    """A class, function, property or variable. Annotations and values are source text."""

    name: str
    kind: Literal["class", "function", "property", "variable"]
    doc: Docstring
    annotation: str = ""
    """A variable's or a property's type, or a function's result."""
    value: str = ""
    decorators: list[str] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    bases: list[str] = field(default_factory=list)
    members: list["Definition"] = field(default_factory=list)

    @property
    def types(self) -> set[str]:
        """The names in its annotations and in its members'."""
        annotations = [self.annotation, *(parameter.annotation for parameter in self.parameters)]
        names = set(re.findall(r"\w+", " ".join(annotations)))
        return names.union(*(member.types for member in self.members))


class Module(NamedTuple):
    """One of the sdk's modules, with its part of the contract."""

    name: str
    doc: str
    definitions: list[Definition]


def read_sdk(folder: Path = SDK_FOLDER) -> list[Module]:
    """The exports, the hooks, and the type aliases that their annotations name."""
    modules = {path.stem: _read_module(path) for path in sorted(folder.glob("*.py"))}
    exports = _exports(folder / "__init__.py")
    internal: dict[str, Definition] = {}
    public: dict[str, Definition] = {}
    for module in modules.values():
        for each in module.definitions:
            is_public = exports.get(each.name) == module.name or "hookspec" in each.decorators
            (public if is_public else internal)[each.name] = each

    public = {name: _with_internal_bases(each, internal) for name, each in public.items()}
    for name in set().union(*(each.types for each in public.values())) & internal.keys():
        is_type_variable = internal[name].value.startswith(("TypeVar(", "ParamSpec("))
        if internal[name].kind == "variable" and not is_type_variable:
            public.setdefault(name, internal[name])

    for name, module in modules.items():
        own = [each.name for each in module.definitions if exports.get(each.name, name) == name]
        module.definitions[:] = [public[each] for each in own if each in public]
    return [module for module in modules.values() if module.definitions]


def _exports(path: Path) -> dict[str, str]:
    """The module that each of the package's names comes from."""
    imports = [node for node in _parse(path).body if isinstance(node, ast.ImportFrom)]
    return {
        alias.name: str(node.module).rpartition(".")[2] for node in imports for alias in node.names
    }


def _with_internal_bases(definition: Definition, internal: dict[str, Definition]) -> Definition:
    """A plugin cannot name a base that is not exported, so its members count as the subclass's."""
    bases = []
    inherited = []
    own_names = {member.name for member in definition.members}
    for base in definition.bases:
        if base not in internal:
            bases.append(base)
            continue
        parent = _with_internal_bases(internal[base], internal)
        bases += parent.bases
        inherited += [member for member in parent.members if member.name not in own_names]
    return replace(definition, bases=bases, members=inherited + definition.members)


def _parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


def _read_module(path: Path) -> Module:
    tree = _parse(path)
    return Module(path.stem, ast.get_docstring(tree) or "", list(_read_body(tree.body)))


def _read_body(body: list[ast.stmt]) -> Iterator[Definition]:
    for node, following in pairwise([*body, ast.Pass()]):
        definition = _read_statement(node, following)
        if definition is None:
            continue
        if not definition.name.startswith("_") or definition.name in _PUBLIC_SPECIAL_METHODS:
            yield definition


def _read_statement(node: ast.stmt, following: ast.stmt) -> Definition | None:
    match node:
        case ast.ClassDef():
            return Definition(
                node.name,
                "class",
                parse_docstring(ast.get_docstring(node) or ""),
                decorators=[_text(each) for each in node.decorator_list],
                bases=[_text(base).partition("[")[0] for base in node.bases],
                members=list(_read_body(node.body)),
            )
        case ast.FunctionDef():
            decorators = [_text(each) for each in node.decorator_list]
            return Definition(
                node.name,
                "property" if "property" in decorators else "function",
                parse_docstring(ast.get_docstring(node) or ""),
                _text(node.returns),
                decorators=decorators,
                parameters=list(_read_parameters(node.args)),
            )
        case ast.AnnAssign(target=ast.Name(name)):
            doc = _variable_doc(following)
            return Definition(name, "variable", doc, _text(node.annotation), _text(node.value))
        case ast.Assign(targets=[ast.Name(name)]):
            return Definition(name, "variable", _variable_doc(following), value=_text(node.value))
    return None


def _variable_doc(following: ast.stmt) -> Docstring:
    match following:
        case ast.Expr(value=ast.Constant(value=str(docstring))):
            return parse_docstring(inspect.cleandoc(docstring))
    return parse_docstring("")


def _read_parameters(arguments: ast.arguments) -> Iterator[Parameter]:
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    for argument in positional:
        yield Parameter(argument.arg, _text(argument.annotation), _text(defaults.get(argument)))
        if argument in arguments.posonlyargs[-1:]:
            yield Parameter("/")
    if arguments.vararg:
        yield Parameter(f"*{arguments.vararg.arg}", _text(arguments.vararg.annotation))
    elif arguments.kwonlyargs:
        yield Parameter("*")
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield Parameter(argument.arg, _text(argument.annotation), _text(default))
    if arguments.kwarg:
        yield Parameter(f"**{arguments.kwarg.arg}", _text(arguments.kwarg.annotation))


def _text(node: ast.expr | None) -> str:
    return "" if node is None else ast.unparse(node).replace("'", '"')
