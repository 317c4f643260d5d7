"""A request's tools as the model sees them: one flat list, in the form of chat completions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from manyrail.sdk.errors import RequestError
from manyrail.server.api import Json
from manyrail.server.responses.items import field_at, read_struct
from manyrail.text.tools.tool_choice import bad_choice

_HOSTED_TYPE_PREFIXES = (
    "clock",
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "web_search",
)
"""Tools that the server would have to run. Clients list them unasked, so they are passed over."""


class ToolKey(NamedTuple):
    """What the client calls a tool."""

    namespace: str | None
    name: str | None
    """None for the tool search, which has a type but no name."""


TOOL_SEARCH = ToolKey(None, None)


class _Definition(Struct):
    type: Literal["function", "custom", "tool_search"]
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    defer_loading: bool = False
    allowed_callers: list[str] = []


class _Namespace(Struct):
    name: Annotated[str, Meta(max_length=256)]  # each of its tools repeats it
    tools: list[dict[str, Any]]
    description: str = ""


@dataclass(frozen=True)
class _Tool:
    key: ToolKey
    definition: _Definition
    where: str
    namespace_description: str = ""

    @property
    def chat_type(self) -> str:
        return "custom" if self.definition.type == "custom" else "function"


class ToolSet:
    """The tools that the model is offered, each under a name of its own."""

    def __init__(
        self, listed: Sequence[Json], loaded: Iterable[tuple[str, Sequence[Json]]]
    ) -> None:
        """`listed` is the request's `tools`. `loaded` has the place and tools of input items."""
        self._tools: dict[ToolKey, _Tool] = {}
        for tool in _read_tools(listed, "tools"):
            if tool.key in self._tools:
                raise RequestError(f"{tool.where} repeats an earlier tool's name", "tools")
            self._tools[tool.key] = tool

        # With nothing to load them by, deferred tools are offered from the start.
        if TOOL_SEARCH in self._tools:
            self._tools = {
                key: tool for key, tool in self._tools.items() if not tool.definition.defer_loading
            }
        for where, tools in loaded:
            self._tools |= {tool.key: tool for tool in _read_tools(tools, f"{where}.tools")}

        self._name_by_key = _assign_names(self._tools)
        self._key_by_name = {name: key for key, name in self._name_by_key.items()}
        self._namesakes: dict[str | None, list[ToolKey]] = defaultdict(list)
        for key in self._tools:
            self._namesakes[key.name].append(key)

    @property
    def places(self) -> list[str]:
        """Where the request has each of `chat_tools`."""
        return [tool.where for tool in self._tools.values()]

    def name_for_model(self, key: ToolKey) -> str:
        """The history may also have calls to tools that are no longer offered."""
        return self._name_by_key.get(key) or _flat_name(key)

    def key_for_client(self, name: str) -> ToolKey:
        """Returns the tool that the model has called, even if it left the namespace out."""
        if name in self._key_by_name:
            return self._key_by_name[name]
        namesakes = self._namesakes.get(name, [])
        return namesakes[0] if len(namesakes) == 1 else ToolKey(None, name)

    def chat_tools(self) -> list[Json]:
        return [self._chat_tool(tool) for tool in self._tools.values()]

    def chat_tool_choice(self, choice: object) -> object:
        match choice:
            case "none" | "auto" | "required":
                return choice
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*listed]}:
                allowed = list(map(self._chat_reference, self._find_all(listed)))
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
            case {"type": "allowed_tools"}:
                problem = 'needs a mode, "auto" or "required", and a list of tools'
            case {"type": "function" | "custom" | "tool_search"}:
                return self._chat_reference(self._find(choice))
            case {"type": str(tool_type)}:
                problem = f"cannot force a tool of the type {tool_type!r:.60}"
            case _:
                problem = 'must be "none", "auto", "required", or an object with a type'
        raise bad_choice(problem)

    def _find_all(self, references: Sequence[object]) -> list[_Tool]:
        """Returns the tools that `allowed_tools` lists, one by one or by namespace."""
        offered_namespaces = {key.namespace for key in self._tools}
        namespaces = set()
        keys = set()
        for reference in references:
            match reference:
                case {"type": "namespace", "name": str(name)} if name in offered_namespaces:
                    namespaces.add(name)
                case {"type": "tool_search"} if TOOL_SEARCH in self._tools:
                    keys.add(TOOL_SEARCH)
                case _ if not _is_hosted(reference):
                    keys.add(self._find(reference).key)
        tools = self._tools.values()
        return [tool for tool in tools if tool.key in keys or tool.key.namespace in namespaces]

    def _find(self, reference: object) -> _Tool:
        match reference:
            case {"type": "tool_search"}:
                key = TOOL_SEARCH
            case {"name": str(name), "namespace": str(namespace)}:
                key = ToolKey(namespace, name)
            case {"name": str(name)}:
                key = self.key_for_client(name)
            case _:
                raise bad_choice('must name a tool as {"type": "function", "name": ...}')
        if key not in self._tools:
            raise bad_choice(f"names {reference!r:.120}, which is not among the tools")
        return self._tools[key]

    def _chat_reference(self, tool: _Tool) -> Json:
        return {"type": tool.chat_type, tool.chat_type: {"name": self._name_by_key[tool.key]}}

    def _chat_tool(self, tool: _Tool) -> Json:
        definition = tool.definition
        descriptions = filter(None, [tool.namespace_description, definition.description])
        fields = {
            "name": self._name_by_key[tool.key],
            "description": "\n\n".join(descriptions) or None,
            "parameters": definition.parameters,
            "strict": definition.strict or None,
            "format": _chat_format(definition.format),
        }
        present = {name: value for name, value in fields.items() if value is not None}
        return {"type": tool.chat_type, tool.chat_type: present}


def _read_tools(tools: Sequence[Json], where: str) -> Iterator[_Tool]:
    for index, fields in enumerate(tools):
        place = f"{where}[{index}]"
        if fields.get("type") == "namespace":
            yield from _read_namespace(read_struct(fields, _Namespace, place), place)
        elif not _is_hosted(fields) and (tool := _read_tool(fields, None, place)):
            yield tool


def _read_namespace(namespace: _Namespace, where: str) -> Iterator[_Tool]:
    """The first tool carries the namespace's description, which may be long."""
    description = namespace.description
    for index, fields in enumerate(namespace.tools):
        if tool := _read_tool(fields, namespace.name, f"{where}.tools[{index}]"):
            yield replace(tool, namespace_description=description)
            description = ""


def _read_tool(fields: Json, namespace: str | None, where: str) -> _Tool | None:
    """Returns None for a tool that only a hosted program may call."""
    if fields.get("type") not in ("function", "custom", "tool_search"):
        message = f"{where} has the unsupported type {fields.get('type')!r:.60}"
        raise RequestError(message, field_at(where))
    definition = read_struct(fields, _Definition, where)
    if definition.type == "tool_search":
        return _Tool(TOOL_SEARCH, definition, where)
    if not definition.name:
        raise RequestError(f"{where} needs a name beside its type", field_at(where))
    if definition.allowed_callers and "direct" not in definition.allowed_callers:
        return None
    return _Tool(ToolKey(namespace, definition.name), definition, where)


def _is_hosted(tool: object) -> bool:
    match tool:
        case {"type": "tool_search", "execution": "client"}:
            return False
        case {"type": str(tool_type)}:
            return tool_type == "tool_search" or tool_type.startswith(_HOSTED_TYPE_PREFIXES)
    return False


def _assign_names(keys: Iterable[ToolKey]) -> dict[ToolKey, str]:
    """Gives each tool a unique name. One that has no namespace keeps its own."""
    name_by_key = {}
    taken: set[str] = set()
    for key in sorted(keys, key=lambda key: key.name != _flat_name(key)):
        name = _flat_name(key)
        while name in taken:
            name = f"{name}_{len(taken)}"
        taken.add(name)
        name_by_key[key] = name
    return name_by_key


def _flat_name(key: ToolKey) -> str:
    if key.name is None:
        return "tool_search"
    return f"{key.namespace.removesuffix('__')}__{key.name}" if key.namespace else key.name


def _chat_format(input_format: Json | None) -> Json | None:
    if input_format is None or input_format.get("type") != "grammar":
        return input_format
    grammar = {name: input_format.get(name) for name in ("syntax", "definition")}
    return {"type": "grammar", "grammar": grammar}
