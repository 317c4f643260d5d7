"""Validates a request's `tools`, `tool_choice` and `parallel_tool_calls`."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, NoReturn

from manyrail.sdk.errors import RequestError
from manyrail.text.tools.custom import INPUT_SCHEMA, InputGrammar, as_function, read_input_grammar

Tool = Mapping[str, Any]
Mode = Literal["none", "auto", "required", "named"]

_NO_ARGUMENTS = {"type": "object", "properties": {}}


Constraint = Mapping[str, Any] | InputGrammar | None
"""What a call is held to: a JSON schema, a custom tool's grammar, or only the model's syntax."""


@dataclass(frozen=True)
class ToolChoice:
    """Which tools the model may call, and whether it has to."""

    mode: Mode
    schemas: Mapping[str, Mapping[str, Any]]
    """By name, the JSON schema of the arguments of each tool that may be called."""
    is_parallel: bool = True
    strict_names: frozenset[str] = frozenset()
    """The functions whose schemas are enforced in "auto" mode too."""
    custom_tools: Mapping[str, InputGrammar | None] = field(default_factory=dict)
    """By name, each custom tool's grammar, if it has one."""
    is_subset: bool = False
    """Whether the prompt shows tools that may not be called."""

    @property
    def is_forced(self) -> bool:
        """Whether the response must be tool calls."""
        return self.mode in ("required", "named")

    @property
    def needs_grammar(self) -> bool:
        has_constraint = bool(self.strict_names) or any(self.custom_tools.values())
        return self.is_forced or self.is_subset or has_constraint

    @property
    def constraints(self) -> dict[str, Constraint]:
        """By name, what is enforced of each tool's calls if the reply has a grammar."""
        return {name: self._constraint(name) for name in self.schemas}

    def enforcing(self, names: Iterable[str]) -> "ToolChoice":
        """Returns the same choice, as if these functions were strict too."""
        return replace(self, strict_names=self.strict_names.union(names))

    def _constraint(self, name: str) -> Constraint:
        schema = self.schemas[name]
        if name in self.custom_tools:
            return self.custom_tools[name] or schema
        return schema if self.is_forced or name in self.strict_names else None


class _ValidTool(NamedTuple):
    type: str
    schema: Mapping[str, Any]
    is_strict: bool = False
    grammar: InputGrammar | None = None


def read_tool_choice(
    tools: Sequence[Tool] | None, choice: object, is_parallel: object
) -> ToolChoice:
    """Builds a `ToolChoice` from a request's fields, or raises `RequestError`."""
    if not isinstance(is_parallel, bool):
        raise RequestError("parallel_tool_calls must be true or false", "parallel_tool_calls")
    offered = _read_tools(tools)
    mode, names = _read_choice(choice, offered)
    if mode == "required" and not names:
        raise bad_choice('"required" needs tools')
    if mode == "none" or not names:
        return ToolChoice("none", {})
    allowed = {name: tool for name, tool in offered.items() if name in names}
    return ToolChoice(
        mode,
        {name: tool.schema for name, tool in allowed.items()},
        is_parallel and mode != "named",
        frozenset(name for name, tool in allowed.items() if tool.is_strict),
        {name: tool.grammar for name, tool in allowed.items() if tool.type == "custom"},
        is_subset=len(allowed) < len(offered),
    )


def as_function_tools(tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """Returns the tools that a chat template is given: each custom one becomes a function."""
    if tools is None:
        return None
    functions = list(tools)
    for index, tool in enumerate(tools):
        if tool.get("type") == "custom":
            _read_tool(tool, index)
            functions[index] = {"type": "function", "function": as_function(tool["custom"])}
    return functions


def _read_choice(choice: object, offered: Mapping[str, _ValidTool]) -> tuple[Mode, set[str]]:
    """Returns the mode, and the names of the tools that may be called."""
    match choice:
        case "none" | "auto" | "required":
            return choice, set(offered)
        case {"type": "function" | "custom"}:
            return "named", {_read_reference(choice, offered)}
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*references]},
        }:
            return mode, {_read_reference(reference, offered) for reference in references}
        case {"type": "allowed_tools"}:
            problem = 'needs allowed_tools: {"mode": "auto" or "required", "tools": [...]}'
        case _:
            problem = (
                'must be "none", "auto", "required", or an object whose type is "function", '
                '"custom" or "allowed_tools"'
            )
    raise bad_choice(problem)


def _read_reference(reference: object, offered: Mapping[str, _ValidTool]) -> str:
    """Returns the name of the tool that `tool_choice` refers to."""
    match reference:
        case {"type": "function" as kind, "function": {"name": str(name)}}:
            pass
        case {"type": "custom" as kind, "custom": {"name": str(name)}}:
            pass
        case _:
            raise bad_choice(
                'must name a tool as {"type": "function", "function": {"name": ...}} or '
                '{"type": "custom", "custom": {"name": ...}}'
            )
    if name not in offered:
        raise bad_choice(f"names {reprlib.repr(name)}, which is not among the tools")
    if offered[name].type != kind:
        raise bad_choice(f"names {reprlib.repr(name)}, which is not a {kind} tool")
    return name


def bad_choice(problem: str) -> RequestError:
    return RequestError(f"tool_choice {problem}", "tool_choice")


def _read_tools(tools: object) -> dict[str, _ValidTool]:
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list of JSON objects", "tools")
    by_name: dict[str, _ValidTool] = {}
    for index, tool in enumerate(tools or ()):
        name, valid_tool = _read_tool(tool, index)
        if name in by_name:
            _raise_bad_tool(index, f"repeats the name {reprlib.repr(name)}")
        by_name[name] = valid_tool
    return by_name


def _read_tool(tool: object, index: int) -> tuple[str, _ValidTool]:
    kind = tool.get("type", "function") if isinstance(tool, Mapping) else None
    fields = tool.get(kind) if isinstance(tool, Mapping) and isinstance(kind, str) else None
    if kind not in ("function", "custom") or not isinstance(fields, Mapping):
        _raise_bad_tool(
            index,
            'must be {"type": "function", "function": {...}} or '
            '{"type": "custom", "custom": {...}}',
        )
    name = fields.get("name")
    if not (isinstance(name, str) and name and name.isprintable()) or '"' in name or "\\" in name:
        _raise_bad_tool(index, "needs a name, without quotes, backslashes or control characters")
    try:
        return name, _read_custom(fields) if kind == "custom" else _read_function(fields)
    except ValueError as error:
        _raise_bad_tool(index, f"{error}; it is named {name!r:.80}")


def _read_function(function: Tool) -> _ValidTool:
    schema = function.get("parameters")
    is_object = isinstance(schema, Mapping) and schema.get("type", "object") == "object"
    if schema is not None and not is_object:
        raise ValueError("needs the schema of an object as parameters")
    return _ValidTool("function", schema or _NO_ARGUMENTS, is_strict=bool(function.get("strict")))


def _read_custom(custom: Tool) -> _ValidTool:
    if not isinstance(custom.get("description"), str | None):
        raise ValueError("needs text as its description")
    return _ValidTool("custom", INPUT_SCHEMA, grammar=read_input_grammar(custom))


def _raise_bad_tool(index: int, problem: str) -> NoReturn:
    raise RequestError(f"tools[{index}] {problem}", "tools") from None
