"""The items of a conversation: what a request's `input` holds, and a response's `output`."""

import re
from typing import Any, ClassVar, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct

from manyrail.sdk.errors import RequestError
from manyrail.server.agents.packed_reasoning import unpack_reasoning

T = TypeVar("T")

_HOSTED_ITEM_TYPES = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_list_tools",
    "web_search_call",
)
"""Records of what another server did on its own, which the model is not shown."""


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] | None = []


class Refusal(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class InputImage(Struct, tag="input_image"):
    image_url: str | None = None
    detail: str | None = "auto"


class InputFile(Struct, tag="input_file"):
    filename: str | None = None


ContentPart = InputText | OutputText | Refusal | InputImage


class ReasoningText(Struct):
    text: str
    type: str = "reasoning_text"


class _Item(Struct, kw_only=True):
    id_prefix: ClassVar[str]

    id: str = ""
    status: str = "completed"


class Message(_Item, tag="message"):
    id_prefix: ClassVar[str] = "msg"

    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[ContentPart]

    @property
    def parts(self) -> list[ContentPart]:
        if not isinstance(self.content, str):
            return self.content
        return [OutputText(self.content) if self.role == "assistant" else InputText(self.content)]


class Reasoning(_Item, tag="reasoning"):
    id_prefix: ClassVar[str] = "rs"

    content: list[ReasoningText] = []
    summary: list[ReasoningText] = []
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        """The reasoning, from whichever field the client has kept."""
        content = "".join(part.text for part in self.content)
        summary = "\n\n".join(part.text for part in self.summary)
        return content or unpack_reasoning(self.encrypted_content) or summary


class FunctionCall(_Item, tag="function_call"):
    id_prefix: ClassVar[str] = "fc"

    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomToolCall(_Item, tag="custom_tool_call"):
    id_prefix: ClassVar[str] = "ctc"

    call_id: str
    name: str
    input: str
    namespace: str | None = None


class ToolSearchCall(_Item, tag="tool_search_call"):
    id_prefix: ClassVar[str] = "tsc"

    arguments: Any = {}
    call_id: str | None = None
    execution: str = "client"


class FunctionCallOutput(_Item, tag="function_call_output"):
    id_prefix: ClassVar[str] = "fco"

    output: str | list[ContentPart | InputFile]
    call_id: str | None = None


class CustomToolCallOutput(FunctionCallOutput, tag="custom_tool_call_output"):
    id_prefix: ClassVar[str] = "ctco"


class ToolSearchOutput(_Item, tag="tool_search_output"):
    id_prefix: ClassVar[str] = "tso"

    tools: list[dict[str, Any]]
    call_id: str | None = None
    execution: str = "client"


class AdditionalTools(_Item, tag="additional_tools"):
    id_prefix: ClassVar[str] = "at"

    tools: list[dict[str, Any]]
    role: str = "developer"


class ItemReference(Struct, tag="item_reference"):
    id: str


Call = FunctionCall | CustomToolCall | ToolSearchCall
Item = (
    Message
    | Reasoning
    | Call
    | FunctionCallOutput
    | CustomToolCallOutput
    | ToolSearchOutput
    | AdditionalTools
)

_CLASS_BY_TYPE: dict[str, type[Item | ItemReference]] = {
    item_class.__struct_config__.tag: item_class for item_class in get_args(Item | ItemReference)
}


def read_item(fields: object, where: str) -> Item | ItemReference | None:
    """Validates an item of `input`. Returns None for one that the model does not see."""
    if not isinstance(fields, dict):
        raise RequestError(f"{where} must be an object", "input")
    is_bare_reference = "id" in fields and not fields.keys() & {"role", "content"}
    item_type = fields.get("type") or ("item_reference" if is_bare_reference else "message")
    if item_type in _HOSTED_ITEM_TYPES:
        return None
    if not isinstance(item_type, str) or item_type not in _CLASS_BY_TYPE:
        raise RequestError(f"{where} has the unsupported type {item_type!r:.60}", "input")
    return read_struct(fields, _CLASS_BY_TYPE[item_type], where)


def read_struct(fields: dict[str, Any], struct_class: type[T], where: str) -> T:
    """Validates the object at `where` in a request, in which null is the same as absent."""
    present = {name: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(present, struct_class)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        message = f"{where}{path.removesuffix('`')}: {problem:.200}"
        raise RequestError(message, field_at(where)) from None


def field_at(where: str) -> str:
    """Returns the request's field that a place such as `input[2].tools[0]` lies in."""
    return re.split(r"\W", where, maxsplit=1)[0]
