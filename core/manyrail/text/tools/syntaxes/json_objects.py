"""The syntaxes in which a whole call is one JSON object, and Mistral's later ones."""

from manyrail.text.tools.grammar_builder import CallRules, GrammarBuilder
from manyrail.text.tools.scanner import Resumable
from manyrail.text.tools.syntaxes.json_tool_parser import JsonToolParser
from manyrail.text.tools.tool_choice import ToolChoice


class HermesToolParser(JsonToolParser):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Hermes and Qwen write."""

    example = '<tool_call>\n{"name": "tool_name", "arguments": {"key": "value"}}\n</tool_call>'
    markers = ("<tool_call>", "</tool_call>")
    layout = (
        '<tool_call>\n{"name": "',
        '", "arguments": ',
        '}\n</tool_call>\n<tool_call>\n{"name": "',
        "}\n</tool_call>",
    )

    def _parse(self) -> Resumable[None]:
        yield from self._parse_calls_between(*self.markers)


class NemotronJsonToolParser(JsonToolParser):
    """`<TOOLCALL>[{"name": ..., "arguments": ...}]</TOOLCALL>`, as Nemotron Nano 2 writes."""

    example = '<TOOLCALL>[{"name": "tool_name", "arguments": {"key": "value"}}]</TOOLCALL>'
    markers = ("<TOOLCALL>", "</TOOLCALL>")
    layout = ('<TOOLCALL>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</TOOLCALL>")

    def _parse(self) -> Resumable[None]:
        yield from self._parse_calls_between(*self.markers)


class Llama3JsonToolParser(JsonToolParser):
    """`{"name": ..., "parameters": ...}`, at the reply's start or after `<|python_tag|>`."""

    example = '{"name": "tool_name", "parameters": {"key": "value"}}'
    markers = ("<|python_tag|>",)
    layout = ('{"name": "', '", "parameters": ', '}; {"name": "', "}")

    def _parse(self) -> Resumable[None]:
        while True:
            while (yield from self._parse_call()):
                if not (yield from self._discard(";")):
                    yield from self._scanner.consume(",")
            if not (yield from self._parse_content_until("<|python_tag|>")):
                return

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        """No marker announces a call, so any object but a known tool's call is JSON content."""
        return name in self.tools and has_arguments


class BareJsonToolParser(Llama3JsonToolParser):
    """One JSON object per line: for calls that a grammar enforces, if no format is known."""

    layout = ('{"name": "', '", "arguments": ', '}\n{"name": "', "}")


class MistralToolParser(JsonToolParser):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or the newer `[TOOL_CALLS]name[ARGS]{}`."""

    example = '[TOOL_CALLS][{"name": "tool_name", "arguments": {"key": "value"}}]'
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    layout = ('[TOOL_CALLS][{"name": "', '", "arguments": ', '}, {"name": "', "}]")

    def _parse(self) -> Resumable[None]:
        scanner = self._scanner
        while (yield from self._parse_content_until("[TOOL_CALLS]")):
            name = yield from self._parse_name()
            if name:  # the newer format
                if (yield from scanner.consume("[CALL_ID]")):
                    yield from scanner.consume_while(str.isalnum)
                yield from scanner.consume("[ARGS]")
                yield from scanner.consume_while(str.isspace)
                if (yield from scanner.peek()) == "{":
                    yield from self._stream_call(name)
            elif not (yield from scanner.starts_with(self.markers)):
                yield from self._parse_call_or_list()


class Mistral3ToolParser(MistralToolParser):
    """Reads the same, and forces the newer format."""

    example = '[TOOL_CALLS]tool_name[ARGS]{"key": "value"}'
    layout = ("[TOOL_CALLS]", "[ARGS]", "[TOOL_CALLS]", "")


class MistralCallIdToolParser(MistralToolParser):
    """Reads the same, and forces the format of Mistral Small 3.2, in which a call has an id."""

    example = '[TOOL_CALLS]tool_name[CALL_ID]abcdefghi[ARGS]{"key": "value"}'
    layout = ("[TOOL_CALLS]", "[ARGS]", "[TOOL_CALLS]", "")

    @classmethod
    def call_rules(cls, grammar: GrammarBuilder, tool_choice: ToolChoice) -> CallRules:
        call_id = f"{grammar.literal('[CALL_ID]')} /[A-Za-z0-9]{{9}}/"
        call = grammar.any_of(
            f"{grammar.literal(name)} ({call_id})? {grammar.literal('[ARGS]')} "
            + grammar.json_arguments(name, constraint)
            for name, constraint in tool_choice.constraints.items()
        )
        calls = grammar.repeated(call, "[TOOL_CALLS]", tool_choice.is_parallel)
        return CallRules({"[TOOL_CALLS]": calls})
