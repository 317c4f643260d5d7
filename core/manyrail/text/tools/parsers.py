"""The built-in tool parsers."""

from manyrail.sdk.tools import ToolParser
from manyrail.text.tools.json_calls import JsonCallParser
from manyrail.text.tools.scanner import Step


class Hermes(JsonCallParser):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Hermes and Qwen write."""

    markers = ("<tool_call>", "</tool_call>")
    layout = (
        '<tool_call>\n{"name": "',
        '", "arguments": ',
        '}\n</tool_call>\n<tool_call>\n{"name": "',
        "}\n</tool_call>",
    )

    def _read_reply(self) -> Step[None]:
        while (yield from self._read_content_until("<tool_call>")):
            if (yield from self._read_one_or_list()):
                yield from self._discard("</tool_call>")


class Llama3Json(JsonCallParser):
    """`{"name": ..., "parameters": ...}`, at the reply's start or after `<|python_tag|>`."""

    markers = ("<|python_tag|>",)
    layout = ('{"name": "', '", "parameters": ', '}; {"name": "', "}")

    def _read_reply(self) -> Step[None]:
        while True:
            while (yield from self._read_call()):
                if not (yield from self._discard(";")):
                    yield from self._text.take(",")
            if not (yield from self._read_content_until("<|python_tag|>")):
                return

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        """With no marker to go by, any other object is an answer in JSON."""
        return name in self.tools and has_arguments


class BareJson(Llama3Json):
    """One object on each line: for calls that a grammar enforces, if no format is known."""

    layout = ('{"name": "', '", "arguments": ', '}\n{"name": "', "}")


class Mistral(JsonCallParser):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or the newer `[TOOL_CALLS]name[ARGS]{}`."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    layout = ('[TOOL_CALLS][{"name": "', '", "arguments": ', '}, {"name": "', "}]")

    def _read_reply(self) -> Step[None]:
        text = self._text
        while (yield from self._read_content_until("[TOOL_CALLS]")):
            yield from text.take_while(str.isspace)
            if name := (yield from text.take_while(lambda c: c.isalnum() or c in "_-.")):
                if (yield from text.take("[CALL_ID]")):
                    yield from text.take_while(str.isalnum)
                yield from text.take("[ARGS]")
                yield from text.take_while(str.isspace)
                if (yield from text.peek()) == "{":
                    yield from self._stream_call(name)
            elif not (yield from text.sees(self.markers)):
                yield from self._read_one_or_list()


TOOL_PARSERS: dict[str, type[ToolParser]] = {
    "hermes": Hermes,
    "llama3_json": Llama3Json,
    "mistral": Mistral,
}
