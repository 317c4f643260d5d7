"""Builds the Lark grammar of a whole chat response: reasoning, then tool calls or content."""

from collections.abc import Mapping

from manyrail.sdk.errors import RequestError
from manyrail.text.grammar.lark import StructuredOutputsParams, to_expression
from manyrail.text.tools.grammar_builder import (
    CallRules,
    GrammarBuilder,
    UnsupportedSyntaxError,
    excluding,
)
from manyrail.text.tools.input_grammar import InputLimits
from manyrail.text.tools.reply_format import ReplyFormat
from manyrail.text.tools.streaming_parser import StreamingToolParser, is_plain_name

# Separate lexemes, as a longer one would swallow the newline that an answer begins with.
_NEWLINES = r'"\n"? "\n"? "\n"?'


def build_response_grammar(
    reply_format: ReplyFormat,
    structured_outputs: StructuredOutputsParams | None,
    marker_ids: Mapping[str, int],
    input_limits: InputLimits | None = None,
) -> StructuredOutputsParams | None:
    """Returns the grammar of a response, or None if nothing constrains it.

    The user's `structured_outputs` constrains only the answer, and neither reasoning nor calls.
    """
    tool_choice = reply_format.tool_choice
    if not (tool_choice.needs_grammar or structured_outputs):
        return None
    builder = _ResponseGrammarBuilder(reply_format, marker_ids, input_limits)
    if tool_choice.is_forced:
        alternatives = [builder.calls()]
    elif structured_outputs is None:
        alternatives = [builder.calls(), builder.free_answer()]
    else:
        alternatives = [builder.structured_answer(structured_outputs)]
        if reply_format.tool_parser:
            alternatives.append(builder.calls())
    return StructuredOutputsParams(grammar=builder.grammar.source(" | ".join(alternatives)))


class _ResponseGrammarBuilder:
    """Each method returns an expression for one kind of response, reasoning included."""

    def __init__(
        self,
        reply_format: ReplyFormat,
        marker_ids: Mapping[str, int],
        input_limits: InputLimits | None,
    ) -> None:
        self.grammar = GrammarBuilder(marker_ids, input_limits, reply_format.message_markers)
        self._format = reply_format
        self._call_rules = self._add_call_rules()
        self._reasoning = ""
        self._separator = ""
        self._answer_header = ""
        if reasoning := reply_format.reasoning:
            self._reasoning = reasoning.rule(self.grammar, reply_format.starts_in_reasoning)
            self._separator = reasoning.separator
            self._answer_header = self.grammar.literal(reasoning.answer_header)

    def calls(self) -> str:
        opening, rest = next(iter(self._call_rules.by_opening.items()))
        calls = f"{self.grammar.literal(opening)} {rest}"
        if self._format.calls_are_messages:
            return f"{self._reasoning_then('')} {calls}"
        if self._format.has_builtin_tool_parser:
            return f"{self._reasoning_then('')} {self._answer_header} {_NEWLINES} {calls}"
        # A plugin's parser is given exactly its `layout`.
        return f"{self._reasoning_then(self._separator)} {self._answer_header} {calls}"

    def structured_answer(self, structured_outputs: StructuredOutputsParams) -> str:
        answer = self.grammar.rule(to_expression(structured_outputs))
        return f"{self._reasoning_then(self._separator)} {self._answer_header} {answer}"

    def free_answer(self) -> str:
        """Matches any text, except that a tool call, once begun, must meet its constraint."""
        grammar = self.grammar
        (opening, rest), *other_openings = self._call_rules.by_opening.items()
        if self._format.calls_are_messages:
            alternatives = [grammar.terminal(excluding(self._format.markers))]
        elif self._call_rules.is_announced:
            # A model that called a tool while reasoning must not end there, but call it again.
            alternatives = [r"/\s*\S(?s:.*)/" if self._reasoning else "FREE"]
            for opening, rest in self._call_rules.by_opening.items():
                alternatives.append(f"{grammar.text_until(opening)} {rest}")
        else:  # a response that begins as a call does must be one
            first_char = rf"\x{{{ord(opening):x}}}" if opening else ""
            alternatives = [rf"/\s*[^\s{first_char}](?s:.*)/"]
            for opening, rest in other_openings:
                alternatives.append(f"{_NEWLINES} {grammar.literal(opening)} {rest}")
        return f"{self._reasoning_then('')} {self._answer_header} {grammar.any_of(alternatives)}"

    def _reasoning_then(self, separator: str) -> str:
        """Matches optional reasoning or, if the prompt has opened it, the rest of it."""
        if not self._reasoning:
            return ""
        expression = f"{self._reasoning} {self.grammar.literal(separator)}"
        return expression if self._format.starts_in_reasoning else f"({expression})?"

    def _add_call_rules(self) -> CallRules:
        parser = self._format.tool_parser
        tool_choice = self._format.tool_choice
        if parser is None:
            return CallRules({})
        if issubclass(parser, StreamingToolParser):
            quotes_names = parser.layout is not None and parser.layout[0].endswith('"')
            for name, constraint in tool_choice.constraints.items():
                if constraint is not None and not (quotes_names or is_plain_name(name)):
                    raise UnsupportedSyntaxError(f"it cannot write the name {name!r:.80}")
            return parser.call_rules(self.grammar, tool_choice)
        if parser.layout is None:
            raise RequestError(
                'this tool_call_parser has no layout, so tool_choice "auto" cannot go with strict '
                "tools, a custom tool's grammar, allowed_tools or structured output",
                "tool_choice",
            )
        return self.grammar.json_calls(tool_choice, parser.layout, parser.markers)
