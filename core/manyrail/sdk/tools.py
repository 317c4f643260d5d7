"""The contract for a parser of a model's tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

Piece = tuple[Literal["content", "name", "arguments"], str]
"""What a `ToolParser` yields: a kind, and its text."""


class ToolParser(ABC):
    """A streaming parser that extracts the tool calls from one reply.

    It yields `(kind, text)` pieces. "content" is text for the user. A "name" begins a call, and the
    "arguments" pieces after it concatenate to that call's JSON. A piece cannot be retracted, and
    the result must not depend on how the text was chunked. What proves not to be a call is content.
    """

    markers: ClassVar[tuple[str, ...]] = ()
    """Special tokens that the parser must see. Other special tokens are left out of the text."""

    layout: ClassVar[tuple[str, str, str, str] | None] = None
    """The fixed text around the calls, for when a grammar forces the model to call a tool.

    In order: the text before the first name, between a name and its arguments, from there to the
    next name, and after the last arguments. With None, forced calls are bare JSON, which core
    parses itself.
    """

    def __init__(self, tools: Mapping[str, Mapping[str, Any]]) -> None:
        """Takes the JSON schema of each tool's arguments, by name, and keeps it as `self.tools`."""
        self.tools = tools
        """The JSON schema of each tool's arguments, by the tool's name."""

    @abstractmethod
    def feed(self, text: str) -> Iterable[Piece]:
        """Consumes the next chunk of text, and yields the pieces that have become certain."""

    @abstractmethod
    def finish(self) -> Iterable[Piece]:
        """Yields whatever was held back. The reply may have been cut off anywhere."""
