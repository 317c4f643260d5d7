"""Compiles the grammars of a request's tools one by one, to find those that are at fault."""

import time
from collections.abc import Callable

from manyrail.frontend.params import SamplingParams, StructuredOutputsParams
from manyrail.frontend.validation.structured_output import (
    LARK_POSITION,
    StructuredOutputValidator,
    error_under_field,
)
from manyrail.sdk.errors import RequestError
from manyrail.text.tools.tool_choice import ToolChoice


class ToolGrammarChecker:
    """Checks the tools of one request, which share one `grammar_timeout`."""

    def __init__(self, validator: StructuredOutputValidator, timeout: float) -> None:
        self._validator = validator
        self._timeout = timeout
        self._seconds = 0.0

    def check_input(self, name: str, lark: str) -> None:
        """Checks the translated grammar of a custom tool's input."""
        self.check(name, StructuredOutputsParams(grammar=lark))

    def check(self, name: str, constraint: StructuredOutputsParams) -> None:
        try:
            grammar = self._validator(SamplingParams(structured_outputs=constraint))
        except RequestError as error:
            message = LARK_POSITION.sub("", str(error))  # the user did not write that Lark
            raise error_under_field(RequestError(message, error.param), f"tools.{name}") from None
        assert grammar is not None
        self._seconds += grammar.compile_seconds
        if self._seconds > self._timeout:
            raise RequestError(
                f"the tools up to {name} take more than grammar_timeout, {self._timeout:g} "
                "seconds, to compile",
                "tools",
            )


def enforce_where_possible(
    tool_choice: ToolChoice, compiles: Callable[[ToolChoice], bool], timeout: float
) -> ToolChoice:
    """Makes strict each function whose schema can be enforced. The others stay as they are.

    Each failure may take a whole `timeout`, so tools that are not reached within one stay too.
    """
    names = [name for name, constraint in tool_choice.constraints.items() if constraint is None]
    if not names or compiles(tool_choice.enforcing(names)):
        return tool_choice.enforcing(names)

    deadline = time.monotonic() + timeout
    enforceable = []
    for name in names:
        alone = ToolChoice("auto", {name: tool_choice.schemas[name]}).enforcing([name])
        if time.monotonic() < deadline and compiles(alone):
            enforceable.append(name)
    stricter = tool_choice.enforcing(enforceable)
    return stricter if enforceable and compiles(stricter) else tool_choice
