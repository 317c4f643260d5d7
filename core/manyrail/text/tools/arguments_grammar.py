"""Builds the grammar of a tool's arguments, for the syntaxes in which they are not JSON."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from manyrail.text.chat.messages import CUSTOM_INPUT_KEY
from manyrail.text.grammar.json_schema.document import Schema, constraint_keywords, subschemas
from manyrail.text.grammar.json_schema.normalize import as_request_error, normalize_schema
from manyrail.text.grammar.json_schema.unions import allowed_types, enumerate_values, union_branches
from manyrail.text.grammar.lark import json_expression, literal_expression, regex_expression
from manyrail.text.tools.custom import InputGrammar
from manyrail.text.tools.grammar_builder import (
    OPTIONAL_SPACE,
    GrammarBuilder,
    UnsupportedSyntaxError,
    excluding,
    forbid_extra_arguments,
)
from manyrail.text.tools.tool_choice import Constraint

_KEYWORDS_BY_TYPE = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
    "string": {"type", "minLength", "maxLength", "pattern"},
}
_NON_STRING_KEYWORDS = frozenset(
    """items prefixItems additionalItems unevaluatedItems minItems maxItems uniqueItems contains
    properties patternProperties additionalProperties unevaluatedProperties propertyNames required
    minProperties maxProperties dependencies dependentRequired dependentSchemas
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf""".split()  # noqa: SIM905 - by type
)
_KEYWORD_VALUE_TYPES = {
    **dict.fromkeys(["minItems", "maxItems", "minLength", "maxLength"], int),
    "properties": dict,
    "required": list,
    "anyOf": list,
    "pattern": str,
}
_UNLISTED_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_MAX_DEPTH = 8  # deeper values, as those of a recursive schema, are written as JSON
_MAX_COUNTED_ITEMS = 256


class ArgumentsGrammar(ABC):
    """Turns one tool's constraint into rules. A subclass says how a key and its value are written.

    Every such syntax takes JSON for a value too, so whatever a subclass cannot write is JSON.
    A method that takes a schema returns an expression that matches it.
    """

    separator: ClassVar[str] = ""
    """What stands between two arguments."""
    reserved_chars: ClassVar[str]
    """The characters that would end a key."""

    def __init__(self, grammar: GrammarBuilder, name: str, constraint: Constraint) -> None:
        self._grammar = grammar
        self._name = name
        self._constraint = constraint
        schema = constraint if isinstance(constraint, Mapping) else {}
        self._field = f"tools.{name}"
        with as_request_error(self._field):
            self._document = normalize_schema(forbid_extra_arguments(schema))
            _check_keyword_values(self._document.root)
        self._json_rules: dict[str, str] = {}
        self._member_rules: dict[tuple[str, int, int], str] = {}

    def build(self) -> str:
        """Matches all the arguments, without any brackets around them."""
        if self._constraint is None:
            return self._any_number_of(self._any_member(), self._grammar.literal(self.separator))
        if isinstance(self._constraint, InputGrammar):
            return self._input_member(literal_expression(CUSTOM_INPUT_KEY), self._constraint)
        root = self._document.root
        if constraint_keywords(root) & {"$ref", "anyOf"}:
            del root["type"]  # the schemas that it stands for have their own
        with as_request_error(self._field):
            branches = [branch | {"type": "object"} for branch in self._object_branches(root)]
            if not branches or not all(self._is_plain(branch, "object") for branch in branches):
                raise UnsupportedSyntaxError(f"it cannot enforce the parameters of {self._field}")
            return self._grammar.any_of(self._members(branch, depth=0) for branch in branches)

    @abstractmethod
    def _member(self, key: str, schema: Any, depth: int) -> str:
        """Matches a key and its value. `key` is an expression."""

    @abstractmethod
    def _any_member(self) -> str:
        """Matches any key and value, as the model would write them without a grammar."""

    @abstractmethod
    def _input_member(self, key: str, input_grammar: InputGrammar) -> str:
        """Matches the one argument of a custom tool. `key` is an expression."""

    def _any_number_of(self, item: str, separator: str) -> str:
        item = self._grammar.rule(item)
        return self._grammar.rule(f"({item} ({separator} {item})*)?")

    def _any_literal(self, string: str, key: str) -> str:
        """Matches a `string`, a word or number, or a list or object of such values."""
        comma = self._grammar.terminal(f'"," {OPTIONAL_SPACE}')

        def make_body(value: str) -> str:
            items = self._any_number_of(value, comma)
            members = self._any_number_of(f'({key}) ":" " "? {value}', comma)
            return f'{string} | /[A-Za-z0-9.+-]+/ | "[" {items} "]" | "{{" {members} "}}"'

        return self._grammar.recursive_rule(make_body)

    def _unlisted_member(self, key: str, schema: Any, depth: int) -> str | None:
        """Matches a property that the schema allows but does not list, if the syntax can."""
        return self._member(key, schema, depth)

    def _ordered(self, keys: list[str]) -> list[str]:
        """Puts keys in the order in which the model learned to write them."""
        return keys

    def _members(self, schema: Schema, depth: int) -> str:
        """Matches an object's properties: the listed ones in order, and then any others."""
        grammar = self._grammar
        separator = grammar.literal(self.separator)
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        keys = self._ordered(list(dict.fromkeys([*properties, *required])))
        others = schema.get("additionalProperties", True)

        # From the last key back. `start` matches the keys from here on, and `rest` does the same
        # after a member, when each needs a separator before it.
        start = '""'
        rest = ""
        if others is not False:
            listed = " | ".join(map(literal_expression, keys or [""]))
            key_terminal = grammar.terminal(f"{_UNLISTED_KEY} & ~({listed})")
            if member := self._unlisted_member(key_terminal, others, depth + 1):
                rest = grammar.rule(f"({separator} {member})*")
                start = grammar.rule(f"({member} {rest})?")
        for key in reversed(keys):
            value = properties.get(key, others)
            if not self._branches(value):
                if key in required:
                    raise ValueError(f"it requires {key!r:.80}, and allows no value for it")
                continue
            member = self._listed_member(key, value, depth + 1)
            if key in required:
                start = grammar.rule(f"{member} {rest}")
                rest = grammar.rule(f"{separator} {member} {rest}")
            else:
                start = grammar.rule(f"{member} {rest} | {start}")
                rest = grammar.rule(f"({separator} {member})? {rest}")
        return start

    def _listed_member(self, key: str, schema: Any, depth: int) -> str:
        """Adds each rule once, or a recursive schema would grow exponentially with its depth."""
        cache_key = (key, id(schema), depth)
        if cache_key not in self._member_rules:
            member = self._member(literal_expression(key), schema, depth)
            self._member_rules[cache_key] = self._grammar.rule(member)
        return self._member_rules[cache_key]

    def _items(self, schema: Schema, item: str) -> str:
        """Matches as many of `item` as an array's schema allows."""
        minimum = schema.get("minItems", 0)
        maximum = schema.get("maxItems")
        if maximum == 0:
            return '""'
        item = self._grammar.rule(item)
        if maximum == 1:
            items = item
        else:
            counts = f"{{{max(minimum - 1, 0)},{'' if maximum is None else maximum - 1}}}"
            items = f"{item} ({self._grammar.literal(self.separator)} {item}){counts}"
        return items if minimum else f"({items})?"

    def _string(self, schema: Schema, end: str, padding: str = "") -> str:
        """Matches a string that has no escapes, and then `padding` and `end`."""
        parts = []
        if "minLength" in schema or "maxLength" in schema:
            counts = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            parts.append(f"/(?s:.{{{counts}}})/")
        if pattern := schema.get("pattern"):  # it may match anywhere, unless it is anchored
            before = "" if pattern.startswith("^") else "FREE"
            after = "" if pattern.endswith("$") else "FREE"
            parts.append(f"({before} {regex_expression(pattern)} {after})")
        if not parts:
            return self._grammar.text_until(end)
        return self._grammar.terminal_then(" & ".join([*parts, excluding([end])]), padding + end)

    def _one_of(self, texts: list[str], end: str) -> str:
        """Matches one of `texts`, and then `end`."""
        return self._grammar.terminal_then(" | ".join(map(literal_expression, texts)), end)

    def _json(self, schema: Schema) -> str:
        """Matches a part of the schema as JSON."""
        standalone = self._with_definitions(schema)
        cache_key = json.dumps(standalone)
        if cache_key not in self._json_rules:
            self._document.charge_work(len(cache_key) // 8)
            expression = json_expression(standalone, self._field)
            self._json_rules[cache_key] = self._grammar.rule(expression)
        return self._json_rules[cache_key]

    def _branches(self, schema: Any) -> list[Schema]:
        """Splits a schema into alternatives of one type each, where it can.

        Those that have few values become an `enum`, with either only strings or none.
        """
        branches: list[Schema] = []
        constants = []
        for branch in union_branches(schema, self._document):
            if not isinstance(branch, dict | bool):
                raise TypeError("a $ref points at something that is no schema")
            branch = branch if isinstance(branch, dict) else {}
            keywords = constraint_keywords(branch)
            if "allOf" in keywords or "$ref" in keywords or "type" not in keywords:
                parts = [branch]
            else:
                parts = [_of_one_type(branch, name) for name in allowed_types(branch)]
            for part in parts:
                values = enumerate_values(part, self._document)
                if values is None:
                    branches.append(part)
                else:
                    constants += values
        strings = [value for value in constants if isinstance(value, str)]
        others = [value for value in constants if not isinstance(value, str)]
        if strings:
            branches.append({"type": "string", "enum": strings})
        if others:
            branches.append({"enum": others})
        return branches

    def _is_plain(self, schema: Schema, type_name: str, depth: int = 0) -> bool:
        """Whether a schema has that type, and only constraints that this class can write."""
        if schema.get("type") != type_name or depth > _MAX_DEPTH:
            return False
        if not constraint_keywords(schema) <= _KEYWORDS_BY_TYPE[type_name]:
            return False
        if type_name == "array":
            counts = [schema.get("minItems", 0), schema.get("maxItems", 0)]
            is_countable = all(count in range(_MAX_COUNTED_ITEMS + 1) for count in counts)
            items = schema.get("items", True)
            return is_countable and isinstance(items, dict | bool) and bool(self._branches(items))
        if type_name == "object":
            keys = [*schema.get("properties", ()), *schema.get("required", ())]
            return all(map(self._can_write_key, keys))
        return True

    def _can_write_key(self, key: str) -> bool:
        is_trimmed = bool(key) and key == key.strip() and key.isprintable()
        return is_trimmed and set(key).isdisjoint(self.reserved_chars)

    def _object_branches(self, schema: Schema) -> list[Schema]:
        branches = union_branches(schema, self._document)
        return [{} if branch is True else branch for branch in branches]

    def _with_definitions(self, schema: Schema) -> Schema:
        """Copies a part of the schema, together with the parts that it refers to."""
        standalone: Schema = _without_definitions(schema)
        definitions: dict[str, Any] = {}
        names_by_reference: dict[str, str] = {}
        pending = [standalone]
        while pending:
            for subschema in subschemas(pending.pop()):
                target = self._document.look_up(subschema.get("$ref"))
                if target is None:
                    continue
                name = names_by_reference.setdefault(subschema["$ref"], f"d{len(definitions)}")
                subschema["$ref"] = f"#/$defs/{name}"
                if name not in definitions:
                    definitions[name] = _without_definitions(target)
                    pending.append(definitions[name])
        return standalone | {"$defs": definitions} if definitions else standalone


def _of_one_type(schema: Schema, type_name: object) -> Schema:
    """Narrows a schema to one of its types. A string is then free of other types' keywords."""
    dropped = _NON_STRING_KEYWORDS if type_name == "string" else ()
    kept = {key: value for key, value in schema.items() if key not in dropped}
    return {**kept, "type": type_name}


def _check_keyword_values(root: Schema) -> None:
    """Checks the keywords that are read here. llguidance checks the rest."""
    for schema in subschemas(root):
        for keyword, expected in _KEYWORD_VALUE_TYPES.items():
            if keyword in schema and type(schema[keyword]) is not expected:
                raise ValueError(f"{keyword} has the wrong type")
        children = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
        children += [schema.get("additionalProperties", True)]
        if not all(isinstance(child, dict | bool) for child in children):
            raise ValueError("a schema in it is neither an object nor a boolean")
        if not all(isinstance(key, str) for key in schema.get("required", ())):
            raise ValueError("required must list strings")


def _without_definitions(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
    return copy.deepcopy(kept)
