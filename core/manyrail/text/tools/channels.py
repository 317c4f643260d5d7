"""Replies that are a series of messages, whose headers say which are reasoning, answer or call."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from manyrail.text.tools.grammar_builder import GrammarBuilder, excluding
from manyrail.text.tools.reasoning import Emit, ReasoningFormat, ReasoningState, ReplySink
from manyrail.text.tools.scanner import Resumable, Scanner

NEXT_MESSAGE = "<|start|>assistant"
HARMONY_CALL_START = "<|channel|>commentary to="
BODY_START = "<|message|>"

_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=", BODY_START)
_HEADER = re.compile(r"(\s*(<\|(start|channel|constrain)\|>\w*|to=[^\s<]*|json\b))*\s*")
_CHANNEL = re.compile(r"<\|channel\|>(\w+)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


class _Route(NamedTuple):
    """Where a message's body goes. `prefix` and `suffix` surround it for the tool parser."""

    is_reasoning: bool
    prefix: str = ""
    suffix: str = ""


@dataclass(frozen=True, kw_only=True)
class ChannelFormat(ReasoningFormat):
    """Messages of the form `<|start|>assistant HEADER <|message|> BODY END`.

    The prompt ends with the first message's `<|start|>assistant`.
    """

    reasoning_header: str
    message_ends: tuple[str, ...]
    """The first ends a message that another one follows."""

    @property
    def opening(self) -> str:
        return self.reasoning_header

    @property
    def closing(self) -> str:
        return self.message_ends[0] + NEXT_MESSAGE

    def state_after(self, prompt: str, continued_message: str | None = None) -> ReasoningState:
        return "possible" if continued_message is None else "closed"

    def rule(self, grammar: GrammarBuilder, is_open: bool) -> str:
        header = grammar.literal(self.reasoning_header)
        body = grammar.terminal_then(excluding(self.markers), self.message_ends[0])
        return grammar.rule(f"{header} {body} {grammar.literal(NEXT_MESSAGE)}")

    @abstractmethod
    def _route(self, channel: str, recipient: str) -> _Route:
        """Says what a message is, by the parts of its header. A missing part is ""."""

    def _parse(self, scanner: Scanner, sink: ReplySink) -> Resumable[None]:
        has_reasoned = False
        while (yield from scanner.peek()):
            if sink.state == "open":  # the prompt has the header
                route = _Route(is_reasoning=True)
            else:
                route = yield from self._parse_header(scanner, sink.emit_answer)
            sink.state = "open" if route.is_reasoning else "closed"
            if route.is_reasoning and has_reasoned:
                sink.emit_reasoning("\n")
            has_reasoned |= route.is_reasoning
            emit = sink.emit_reasoning if route.is_reasoning else sink.emit_answer
            emit(route.prefix)
            # A model may begin its next message without ending this one.
            yield from scanner.stream_until([*self.message_ends, "<|start|>", "<|channel|>"], emit)
            emit(route.suffix)
            sink.state = "possible"
            for end in self.message_ends:
                yield from scanner.consume(end)
            scanner.flush()

    def _parse_header(self, scanner: Scanner, emit_answer: Emit) -> Resumable[_Route]:
        """Consumes a header, if there is one. Text without one is part of the answer."""
        yield from scanner.consume_while(str.isspace)
        if not (yield from scanner.starts_with(_HEADER_STARTS)):
            return _Route(is_reasoning=False)
        header = yield from scanner.consume_until([BODY_START, *self.message_ends])
        has_body = yield from scanner.consume(BODY_START)
        scanner.flush()
        if not has_body:  # the reply was cut off, or the model ran its text into the header
            emit_answer(_HEADER.sub("", header, count=1))
            return _Route(is_reasoning=False)
        channel = _CHANNEL.search(header)
        recipient = _RECIPIENT.search(header)
        return self._route(channel[1] if channel else "", recipient[1] if recipient else "")


class HarmonyFormat(ChannelFormat):
    """gpt-oss reasons in the `analysis` channel. A message with a recipient is a call."""

    def _route(self, channel: str, recipient: str) -> _Route:
        if recipient in ("", "user", "assistant"):
            return _Route(is_reasoning=channel == "analysis")
        # The model writes a call's header in several orders. The tool parser is given one.
        header = f"{HARMONY_CALL_START}{recipient}{BODY_START}"
        return _Route(is_reasoning=False, prefix=header, suffix="<|call|>")


class MuseFormat(ChannelFormat):
    """Muse reasons in messages `to=self`. The body of a call names its tool again."""

    def _route(self, channel: str, recipient: str) -> _Route:
        return _Route(is_reasoning=recipient == "self")


_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
HARMONY = HarmonyFormat(
    markers=("<|start|>", "<|channel|>", "<|constrain|>", BODY_START, *_HARMONY_ENDS),
    signature="<|channel|>analysis",
    reasoning_header=f"<|channel|>analysis{BODY_START}",
    answer_header=f"<|channel|>final{BODY_START}",
    message_ends=_HARMONY_ENDS,
    stop_markers=("<|call|>", "<|return|>"),
)
MUSE = MuseFormat(
    markers=("<|start|>", BODY_START, "<|eom|>", "<|eot|>"),
    signature="to=self<|message|>",
    reasoning_header=f" to=self{BODY_START}",
    answer_header=f" to=user{BODY_START}",
    message_ends=("<|eom|>", "<|eot|>"),
    stop_markers=("<|eot|>",),
)
