"""What all syntaxes of reasoning share, and the usual one: a pair of tags, as `<think>` has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from manyrail.text.tools.grammar_builder import GrammarBuilder
from manyrail.text.tools.scanner import Resumable, Scanner

ReasoningState = Literal["open", "possible", "closed"]
"""After some text: whether reasoning is under way, may begin, or has given way to the answer."""

Emit = Callable[[str], None]


@dataclass
class ReplySink:
    """Takes what a format's parser finds in a reply."""

    state: ReasoningState
    emit_reasoning: Emit
    emit_answer: Emit


class ReasoningParser:
    """A streaming parser. `feed` and `finish` return the new reasoning and the new answer text.

    `parse` reads a whole reply from a scanner, and gives a sink those two parts.
    """

    def __init__(
        self, parse: Callable[[Scanner, ReplySink], Resumable[None]], is_open: bool
    ) -> None:
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        state: ReasoningState = "open" if is_open else "possible"
        self._sink = ReplySink(state, self._reasoning.append, self._answer.append)
        self._parsing = parse(self._scanner, self._sink)

    @property
    def state(self) -> ReasoningState:
        """The state after the text so far. A marker counts once all of it has come."""
        return self._sink.state

    def feed(self, text: str) -> tuple[str, str]:
        self._scanner.feed(text)
        return self._resume()

    def finish(self) -> tuple[str, str]:
        self._scanner.finish()
        return self._resume()

    def _resume(self) -> tuple[str, str]:
        next(self._parsing, None)
        reasoning = "".join(self._reasoning)
        answer = "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return reasoning, answer


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(ABC):
    """How a family of models sets its reasoning apart from its answer."""

    markers: tuple[str, ...]
    """Special tokens that the parser must see."""
    signature: str
    """Text by which a chat template or a response template shows that it uses this format."""
    separator: str = ""
    """The whitespace between reasoning and an answer."""
    answer_header: str = ""
    """What an answer begins with, whether or not there was reasoning."""
    stop_markers: tuple[str, ...] = ()
    """Tokens that end a reply, even if a checkpoint does not list them as EOS."""

    def create_parser(self, is_open: bool) -> ReasoningParser:
        """`is_open` says that the prompt ends inside the reasoning, so the output starts there."""
        return ReasoningParser(self._parse, is_open)

    @property
    @abstractmethod
    def opening(self) -> str:
        """The text that begins reasoning."""

    @property
    @abstractmethod
    def closing(self) -> str:
        """The text that ends reasoning, after which the model may answer or call a tool."""

    def is_open_after(self, text: str) -> bool:
        """Whether a prompt that no chat template wrote ends inside reasoning."""
        return text.rfind(self.opening.strip()) > text.rfind(self.closing)

    @abstractmethod
    def state_after(self, prompt: str, continued_message: str | None = None) -> ReasoningState:
        """Returns the state of reasoning at a prompt's end. Tags that a user typed do not count.

        `continued_message` is the final message's content, under `continue_final_message`.
        """

    @abstractmethod
    def rule(self, grammar: GrammarBuilder, is_open: bool) -> str:
        """Matches reasoning or, if the prompt has opened it, the rest of it."""

    @abstractmethod
    def _parse(self, scanner: Scanner, sink: ReplySink) -> Resumable[None]:
        """Parses the model's whole output."""


@dataclass(frozen=True, kw_only=True)
class TagFormat(ReasoningFormat):
    """Reasoning between two tags, at the start of a reply."""

    start: str
    end: str
    may_skip_start: bool = False
    """Whether a model that chooses not to reason writes the end tag alone."""
    may_reopen: bool = False
    """Whether the model may reason even though the prompt has closed its reasoning."""

    @property
    def opening(self) -> str:
        return self.start

    @property
    def closing(self) -> str:
        return self.end

    def state_after(self, prompt: str, continued_message: str | None = None) -> ReasoningState:
        if continued_message and continued_message.strip():
            is_open = self.start in continued_message and self.end not in continued_message
            return "open" if is_open else "closed"
        prompt = prompt.rstrip()
        if prompt.endswith(self.start.rstrip()):
            return "open"
        if prompt.endswith(self.end) and not self.may_reopen:
            return "closed"
        return "possible"

    def rule(self, grammar: GrammarBuilder, is_open: bool) -> str:
        rest = grammar.text_until(self.end)
        if is_open:
            return rest
        # GLM-4.5 begins its replies with a newline.
        alternatives = [rf'"\n"? {grammar.literal(self.start)} {rest}']
        if self.may_skip_start:
            alternatives.append(grammar.literal(self.end))
        return grammar.any_of(alternatives)

    def _parse(self, scanner: Scanner, sink: ReplySink) -> Resumable[None]:
        tag = self.start.rstrip()
        if (yield from scanner.consume_after_space(tag)):  # some models repeat the prompt's tag
            yield from scanner.consume(self.start.removeprefix(tag))
            scanner.flush()
            sink.state = "open"
        elif self.may_skip_start and (yield from scanner.starts_with([self.end])):
            sink.state = "open"
        if sink.state == "open":
            if not (yield from scanner.stream_until([self.end], sink.emit_reasoning)):
                return
            sink.state = "closed"
            yield from scanner.consume(self.end)
            for char in self.separator:
                yield from scanner.consume(char)
            scanner.flush()
        sink.state = "closed"
        yield from scanner.stream_until([], sink.emit_answer)


THINK = TagFormat(
    start="<think>",
    end="</think>",
    markers=("<think>", "</think>"),
    signature="</think>",
    separator="\n\n",
)
MISTRAL_THINK = TagFormat(
    start="[THINK]", end="[/THINK]", markers=("[THINK]", "[/THINK]"), signature="[/THINK]"
)
MINIMAX_M3_THINK = TagFormat(
    start="<mm:think>",
    end="</mm:think>",
    markers=("<mm:think>", "</mm:think>"),
    signature="</mm:think>",
    may_skip_start=True,
)
GEMMA4_THOUGHT = TagFormat(
    start="<|channel>thought\n",
    end="<channel|>",
    markers=("<|channel>", "<channel|>"),
    signature="<channel|>",
    stop_markers=("<|tool_response>",),
    may_reopen=True,  # or the word "thought" would be left in the answer
)
