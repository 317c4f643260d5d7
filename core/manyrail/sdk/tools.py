"""How a model writes its tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

Piece = tuple[Literal["content", "name", "arguments"], str]


class ToolParser(ABC):
    """Finds the calls in one reply, while it is being written.

    It gives pieces, each a kind and some text. "content" is for the user. A "name" begins a call,
    and the "arguments" after it join up to that call's JSON. A piece cannot be taken back, and the
    result must not depend on where the text was cut. What proves not to be a call is content.
    """

    markers: ClassVar[tuple[str, ...]] = ()
    """Tokens that it must see, though special tokens are otherwise left out of the text."""

    layout: ClassVar[tuple[str, str, str, str] | None] = None
    """The text before the first name, between a name and its arguments, from there to the next
    name, and after the last arguments. Calls that a grammar enforces are written so; without a
    layout they are bare JSON, which core reads itself.
    """

    def __init__(self, tools: Mapping[str, Mapping[str, Any]]) -> None:
        self.tools = tools
        """By name, the JSON schema of each tool's arguments."""

    @abstractmethod
    def feed(self, text: str) -> Iterable[Piece]:
        """Takes more text, and gives what has become certain."""

    @abstractmethod
    def finish(self) -> Iterable[Piece]:
        """Gives what was held back. The reply may have been cut off anywhere."""
