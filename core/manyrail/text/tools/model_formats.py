"""Chooses the parsers of a model, from its settings and its checkpoint, and then of a request."""

from dataclasses import dataclass

from manyrail.sdk.errors import RequestError
from manyrail.sdk.tools import ToolParser
from manyrail.text.tools.detection import DetectedFormats
from manyrail.text.tools.parsers import REASONING_PARSERS
from manyrail.text.tools.reasoning import THINK, ReasoningFormat
from manyrail.text.tools.reply_format import ReplyFormat, required_reasoning_parser
from manyrail.text.tools.streaming_parser import StreamingToolParser
from manyrail.text.tools.syntaxes.json_objects import BareJsonToolParser
from manyrail.text.tools.tool_choice import ToolChoice


@dataclass(frozen=True)
class ModelFormats:
    """What the settings name, and what the checkpoint shows. A name wins."""

    named_tool_parser: type[ToolParser] | None
    reasoning_parser_name: str | None
    detected: DetectedFormats
    separates_reasoning: bool = False
    """Whether the request's API has a place of its own for reasoning, which clients expect."""

    @property
    def tool_parser(self) -> type[ToolParser] | None:
        named = self.named_tool_parser
        detected = self.detected.tool_parser
        # One name covers a syntax's later variants, which are its subclasses.
        if named is None or (detected is not None and issubclass(detected, named)):
            return detected
        return named

    @property
    def reasoning(self) -> ReasoningFormat | None:
        name = self.reasoning_parser_name or required_reasoning_parser(self.tool_parser)
        return REASONING_PARSERS[name] if name else self.detected.reasoning

    def reply_format(
        self, tool_choice: ToolChoice, prompt: str, continued_message: str | None
    ) -> ReplyFormat:
        """Returns the format of the replies to a prompt, or raises `RequestError`.

        `continued_message` is the final message's content, under `continue_final_message`.
        """
        tool_parser = self._select_tool_parser(tool_choice)
        reasoning = self.reasoning
        state = reasoning.state_after(prompt, continued_message) if reasoning else "closed"
        if state == "closed" or self._leaves_reasoning_in_content(tool_choice):
            reasoning = None
        required_name = required_reasoning_parser(tool_parser)
        if required_name and reasoning is not REASONING_PARSERS[required_name]:
            raise RequestError(
                "this model makes each tool call in a new message, so tools need reasoning_parser "
                f'to be {required_name} or unset, and tool_choice "none" to continue a message',
                "tool_choice",
            )
        starts_in_reasoning = reasoning is not None and state == "open"
        return ReplyFormat(tool_choice, tool_parser, reasoning, starts_in_reasoning)

    def _leaves_reasoning_in_content(self, tool_choice: ToolChoice) -> bool:
        """Clients read `<think>` themselves. So unasked, it is split off only to find the calls."""
        if self.reasoning is not THINK or self.reasoning_parser_name or self.separates_reasoning:
            return False
        return self.named_tool_parser is not None or tool_choice.mode != "auto"

    def _select_tool_parser(self, tool_choice: ToolChoice) -> type[ToolParser] | None:
        """Returns the parser for a request's tool calls, or None if it may make none."""
        parser = self.tool_parser
        if tool_choice.mode == "none":
            return None
        if tool_choice.is_forced:
            has_grammar = parser and (parser.layout or issubclass(parser, StreamingToolParser))
            return parser if has_grammar else BareJsonToolParser
        if parser is None:
            raise RequestError(
                'tool_choice "auto" needs a tool_call_parser to be set: the checkpoint shows no '
                'known syntax of tool calls; "required" and a named tool still work',
                "tool_choice",
            )
        return parser
