"""How the replies to one chat request are written, and so how they are parsed."""

from dataclasses import dataclass

from manyrail.sdk.tools import ToolParser
from manyrail.text.tools.output_parser import ChatOutputParser, ParsedOutput
from manyrail.text.tools.reasoning import ReasoningFormat
from manyrail.text.tools.streaming_parser import StreamingToolParser
from manyrail.text.tools.tool_choice import ToolChoice


@dataclass(frozen=True)
class ReplyFormat:
    """The syntaxes that a reply may use. Either is None if the reply can have no such part."""

    tool_choice: ToolChoice
    tool_parser: type[ToolParser] | None
    reasoning: ReasoningFormat | None
    starts_in_reasoning: bool = False
    """Whether the prompt ends inside an open reasoning block."""

    @property
    def markers(self) -> list[str]:
        """The special tokens that the parsers must see."""
        reasoning_markers = self.reasoning.markers if self.reasoning else ()
        tool_markers = self.tool_parser.markers if self.tool_parser else ()
        return [*reasoning_markers, *tool_markers]

    @property
    def has_builtin_tool_parser(self) -> bool:
        return self.tool_parser is not None and issubclass(self.tool_parser, StreamingToolParser)

    @property
    def calls_are_messages(self) -> bool:
        """Whether each call has a message of its own, instead of being part of the answer."""
        return required_reasoning_parser(self.tool_parser) is not None

    @property
    def message_markers(self) -> tuple[str, ...]:
        """The markers that end a call wherever they stand, since they end its message."""
        return self.reasoning.markers if self.reasoning and self.calls_are_messages else ()

    def create_parser(self, output: ParsedOutput, has_grammar: bool = False) -> ChatOutputParser:
        """Creates the parser of one reply."""
        reasoning_parser = None
        if self.reasoning:
            reasoning_parser = self.reasoning.create_parser(self.starts_in_reasoning)
        tool_parser = None
        tool_parser_for_reasoning = None
        if self.tool_parser:
            tool_parser = self.tool_parser(self.tool_choice.schemas)
            # A grammar leaves reasoning free, so a call there might break its schema. And a
            # plugin's parser may hold all its text back, which would stop reasoning streaming.
            if self.reasoning and not has_grammar and self.has_builtin_tool_parser:
                tool_parser_for_reasoning = self.tool_parser(self.tool_choice.schemas)
        return ChatOutputParser(
            output,
            reasoning_parser,
            tool_parser,
            self.tool_choice.is_parallel,
            tool_parser_for_reasoning,
            self.tool_choice.custom_tools,
        )


def required_reasoning_parser(tool_parser: type[ToolParser] | None) -> str | None:
    """Returns the name of the reasoning parser that a tool parser cannot do without, if any."""
    if tool_parser and issubclass(tool_parser, StreamingToolParser):
        return tool_parser.reasoning_parser
    return None
