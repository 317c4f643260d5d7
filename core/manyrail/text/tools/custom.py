"""Custom tools, whose input is free text.

Models learned only function calls, so they see a function with one string argument.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from manyrail.text.chat.messages import CUSTOM_INPUT_KEY

INPUT_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_INPUT_KEY: {"type": "string", "description": "The input, as raw text."}},
    "required": [CUSTOM_INPUT_KEY],
}

_SYNTAX_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}
_OPENING = f'{{"{CUSTOM_INPUT_KEY}":"'
_STRING_START = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT_KEY}"\s*:\s*"')
_HIGH_SURROGATE = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_UNFINISHED_ESCAPE = re.compile(rf"({_HIGH_SURROGATE})?(\\(u[0-9a-fA-F]{{0,3}})?)?")
_ESCAPE = re.compile(
    rf'{_HIGH_SURROGATE}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt]'
)
_QUOTE_OR_BACKSLASH = re.compile(r'["\\]')


class InputGrammar(NamedTuple):
    """What the input of a custom tool must match."""

    syntax: str
    definition: str


def read_input_grammar(custom: Mapping[str, Any]) -> InputGrammar | None:
    """Returns the grammar in a custom tool's `format`, if any. Raises `ValueError` if it is bad."""
    match custom.get("format"):
        case None | {"type": "text"}:
            return None
        case {
            "type": "grammar",
            "grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(definition)},
        }:
            return InputGrammar(syntax, definition)
    raise ValueError(
        'needs as its format {"type": "text"} or '
        '{"type": "grammar", "grammar": {"syntax": "lark" or "regex", "definition": ...}}'
    )


def as_function(custom: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the function that a chat template is given for a valid custom tool."""
    paragraphs = [custom.get("description")]
    if grammar := read_input_grammar(custom):
        syntax_name = _SYNTAX_NAMES[grammar.syntax]
        paragraphs.append(f"The input must match this {syntax_name}:\n{grammar.definition}")
    description = "\n\n".join(filter(None, paragraphs))
    return {"name": custom["name"], "description": description, "parameters": INPUT_SCHEMA}


class InputDecoder:
    """Extracts a custom tool's input from the JSON arguments of its call, as they arrive.

    Nothing may constrain the model, so arguments of another shape are held until they end. Their
    one string is then the input or, failing that, their whole text.
    """

    def __init__(self) -> None:
        self._held = ""
        self._is_in_string = False
        self._is_done = False

    def feed(self, arguments: str) -> str:
        """Returns the text that the input has gained."""
        if self._is_done:
            return ""
        self._held += arguments
        if not self._is_in_string and (start := _STRING_START.match(self._held)):
            self._held = self._held[start.end() :]
            self._is_in_string = True
        if self._is_in_string:
            return self._decode_string()
        if arguments.rstrip().endswith("}") and _load_object(self._held) is not None:
            return self.finish()
        return ""

    def finish(self) -> str:
        """Returns the rest of the input, once the arguments have ended or been cut off."""
        was_done = self._is_done
        self._is_done = True
        if was_done or self._is_in_string or _OPENING.startswith("".join(self._held.split())):
            return ""
        arguments = _load_object(self._held)
        if arguments is None:
            return self._held
        values = list(arguments.values())
        if CUSTOM_INPUT_KEY in arguments:
            values = [arguments[CUSTOM_INPUT_KEY]]
        match values:
            case []:
                return ""
            case [str(text)]:
                return _without_surrogates(text)
        return self._held.rstrip()

    def _decode_string(self) -> str:
        """Decodes the held text up to the closing quote, or to an escape that is unfinished."""
        text = self._held
        parts = []
        position = 0
        while special := _QUOTE_OR_BACKSLASH.search(text, position):
            parts.append(text[position : special.start()])
            position = special.start()
            self._is_done = special[0] == '"'
            if self._is_done or _UNFINISHED_ESCAPE.fullmatch(text, position):
                self._held = text[position:]
                return "".join(parts)
            if escape := _ESCAPE.match(text, position):
                parts.append(_without_surrogates(json.loads(f'"{escape[0]}"')))
                position = escape.end()
            else:  # such as a regex's `\d`, which the model did not escape
                parts.append("\\")
                position += 1
        self._held = ""
        return "".join(parts) + text[position:]


def _load_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _without_surrogates(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
