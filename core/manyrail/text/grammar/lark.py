"""Converts `structured_outputs` to a grammar in llguidance's dialect of Lark.

An *expression* is Lark that can stand anywhere in a rule's body, so that grammars compose.
"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from manyrail.config.vllm.keywords import STRUCTURED_OUTPUTS_KEYWORDS, with_vllm_keywords
from manyrail.sdk.errors import RequestError
from manyrail.text.grammar.gbnf import gbnf_to_lark, is_gbnf
from manyrail.text.grammar.json_schema.normalize import as_request_error, normalize_schema
from manyrail.text.grammar.json_schema.unique_items import (
    UniqueItemsGrammarBuilder,
    has_unique_items,
)

if TYPE_CHECKING:
    from manyrail.text.tokenizer import Tokenizer

PARAM = "structured_outputs"
_WHITESPACE = r"[ \t\n\r]{1,24}"  # without a bound, a model may write nothing else
_KINDS = ("json", "regex", "choice", "grammar", "json_object")


@with_vllm_keywords(STRUCTURED_OUTPUTS_KEYWORDS)
@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The constraint on a request's output. Set exactly one field."""

    json: str | dict[str, Any] | None = None
    """A JSON schema."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """In Lark's syntax, or GBNF."""
    json_object: bool | None = None


def to_lark(params: StructuredOutputsParams) -> str:
    """Returns a complete grammar. It does not check that the grammar compiles."""
    if constraint_kind(params) == "grammar":
        return _read_grammar(params.grammar)
    return f"start: {to_expression(params)}"


def to_expression(params: StructuredOutputsParams) -> str:
    """Returns the constraint as an expression, to embed in a larger grammar."""
    match constraint_kind(params):
        case "json":
            return json_expression(params.json)
        case "json_object" if params.json_object is True:
            return json_expression({"type": "object"})
        case "json_object":
            raise RequestError(f"{PARAM}.json_object must be true or false", PARAM)
        case "regex":
            return regex_expression(params.regex)
        case "choice":
            return _choice_expression(params.choice)
    return f"%lark {{\n{_read_grammar(params.grammar)}\n}}"


def json_expression(schema: object, name: str = f"{PARAM}.json") -> str:
    """Matches JSON that fits a schema, with no whitespace around it. `name` is for errors."""
    with as_request_error(name):
        document = normalize_schema(schema)
        if has_unique_items(document):
            builder = UniqueItemsGrammarBuilder(document, _WHITESPACE, _json_directive, _quote)
            return builder.build()
        return _json_directive(document.root)


def literal_expression(text: str, tokenizer: "Tokenizer | None" = None) -> str:
    """Matches exactly `text`. With a tokenizer, a special token's text matches that token."""
    if tokenizer:
        token_id = tokenizer.backend.token_to_id(text)
        if token_id in tokenizer.special_ids:
            return f"<[{token_id}]>"
    return _quote(text)


def constraint_kind(params: StructuredOutputsParams) -> str:
    """Returns the name of the one field that is set, or raises `RequestError`."""
    if not isinstance(params, StructuredOutputsParams):
        raise RequestError(
            f"{PARAM} must be a StructuredOutputsParams, not {type(params).__name__}", PARAM
        )
    given = [kind for kind in _KINDS if getattr(params, kind) is not None]
    if params.json_object is False:
        given.remove("json_object")
    if len(given) != 1:
        raise RequestError(
            f"{PARAM} needs exactly one of {', '.join(_KINDS)}, "
            f"but has {' and '.join(given) or 'none'}",
            PARAM,
        )
    return given[0]


def _json_directive(schema: dict[str, Any]) -> str:
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
    return f"%json {_quote(schema | options)}"


def regex_expression(regex: object) -> str:
    from llguidance import regex_to_lark

    text = _require_text("regex", regex)
    num_trailing_backslashes = len(text) - len(text.rstrip("\\"))
    if num_trailing_backslashes % 2:  # llguidance would drop the last one
        raise RequestError(f"{PARAM}.regex ends in a lone backslash", PARAM)
    escaped = regex_to_lark(text, use_ascii="d")  # \d is 0 to 9
    return f"/{escaped or '(?:)'}/"


def _choice_expression(choices: object) -> str:
    if not isinstance(choices, list | tuple) or not choices:
        raise RequestError(f"{PARAM}.choice must be a list of at least one string", PARAM)
    # As one terminal: a rule may have only some two thousand alternatives.
    alternatives = " | ".join(_quote(_require_text("choice", choice)) for choice in choices)
    return f"%lark {{\nstart: CHOICE\nCHOICE: {alternatives}\n}}"


def _read_grammar(grammar: object) -> str:
    text = _require_text("grammar", grammar).removeprefix("\ufeff")
    try:
        return gbnf_to_lark(text) if is_gbnf(text) else text
    except ValueError as error:
        raise RequestError(f"{PARAM}.grammar is not usable GBNF: {error}", PARAM) from None


def _require_text(kind: str, value: object) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{PARAM}.{kind} takes text, not {type(value).__name__}", PARAM)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{PARAM}.{kind} holds a lone surrogate", PARAM) from None
    return value


def _quote(value: object) -> str:
    """Writes a value as compact JSON. A string is then a Lark literal, with DEL escaped too."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("\x7f", r"\u007f")
