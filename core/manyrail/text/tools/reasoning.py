"""Sets apart what a model writes between `<think>` and `</think>`."""

from typing import Literal

from manyrail.text.tools.scanner import Scanner, Step

OPEN, CLOSE = "<think>", "</think>"
GAP = "\n\n"
"""What models put between their reasoning and their answer."""

REASONING_PARSERS = ("deepseek_r1", "qwen3")
"""They differ only in who writes the opening tag, which the prompt shows."""

Thinking = Literal["open", "possible", "over"]


def thinking_after(prompt: str, continued: str | None = None) -> Thinking:
    """Where a prompt leaves the model. Tags that a user typed further up do not count.

    `continued` is the final message, if the model is to go on with it.
    """
    if continued and continued.strip():
        return "open" if OPEN in continued and CLOSE not in continued else "over"
    ending = prompt.rstrip()
    return "open" if ending.endswith(OPEN) else "over" if ending.endswith(CLOSE) else "possible"


class ReasoningParser:
    """`feed` and `finish` return the reasoning and the answer that have become certain."""

    def __init__(self, is_open: bool) -> None:
        self._text = Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._steps = self._read_reply(is_open)

    def feed(self, text: str) -> tuple[str, str]:
        self._text.add(text)
        return self._advance()

    def finish(self) -> tuple[str, str]:
        self._text.end()
        return self._advance()

    def _advance(self) -> tuple[str, str]:
        next(self._steps, None)
        parts = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return parts

    def _read_reply(self, is_open: bool) -> Step[None]:
        text = self._text
        if opens := (yield from text.take_after_space(OPEN)):  # some repeat the template's tag
            text.release()
        if (opens or is_open) and (yield from text.pass_on([CLOSE], self._reasoning.append)):
            yield from text.take(CLOSE)
            for character in GAP:
                yield from text.take(character)
            text.release()
        yield from text.pass_on([], self._answer.append)
