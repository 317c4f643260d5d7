"""Reads a JSON schema. What llguidance would take but not keep to is narrowed, or else refused."""

import json
from collections.abc import Iterator
from typing import Any

from manyrail.sdk.errors import RequestError

_Schema = dict[str, Any]

_EXACT = 2**53  # llguidance reads numbers as doubles
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_KEYWORDS_OF_NAMES = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


def read_schema(given: object, name: str) -> _Schema:
    """A copy, from a dict or from text. `name` says where in the request it is."""
    try:
        schema = _parse(given)
        for part in _subschemas(schema):
            _drop_idle_keywords(part)
            _keep_integers_exact(part)
            _close_narrow_range(part)
            _check_min_properties(part)
        return schema
    except RecursionError:
        reason = "it is nested too deeply"
    except UnicodeEncodeError:
        reason = "it holds a lone surrogate"
    except (TypeError, ValueError) as error:
        reason = str(error)
    raise RequestError(f"{name} is not a usable JSON schema: {reason}", name.partition(".")[0])


def _parse(given: object) -> _Schema:
    value = json.loads(given.removeprefix("\ufeff")) if isinstance(given, str) else given
    if value is True:
        return {}
    if not isinstance(value, dict):
        raise TypeError(f"it must be an object, not {type(value).__name__}")
    if "x-guidance" in value:
        raise ValueError("x-guidance is not supported")
    schema: _Schema = json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    return schema


def _subschemas(value: object) -> Iterator[_Schema]:
    """Under unknown keywords too, since a reference can point anywhere."""
    if isinstance(value, list):
        for item in value:
            yield from _subschemas(item)
    elif isinstance(value, dict):
        yield value
        for keyword, child in value.items():
            if keyword in _KEYWORDS_OF_NAMES and isinstance(child, dict):
                yield from _subschemas(list(child.values()))
            elif keyword not in _DATA_KEYWORDS:
                yield from _subschemas(child)


def _drop_idle_keywords(schema: _Schema) -> None:
    """Schema generators write these, which rule nothing out, and llguidance would refuse them."""
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("propertyNames") in (True, {}, {"type": "string"}):
        del schema["propertyNames"]


def _keep_integers_exact(schema: _Schema) -> None:
    """The bounds of a 64-bit type are common, and can be drawn in. Any other would be rounded."""
    for keyword, side in _BOUNDS.items():
        if type(bound := schema.get(keyword)) is int and bound * side > _EXACT:
            schema[keyword] = side * _EXACT
    for keyword in ("const", "enum", "multipleOf", *_BOUNDS):
        if _holds_inexact_integer(schema.get(keyword)):
            raise ValueError(f"{keyword} has an integer beyond 2**53")


def _holds_inexact_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(
            map(_holds_inexact_integer, value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, int) and abs(value) > _EXACT


def _close_narrow_range(schema: _Schema) -> None:
    """In a range narrower than 1, llguidance lets an excluded whole number through."""
    bounds = {key: schema[key] for key in _BOUNDS if type(schema.get(key)) in (int, float)}
    lows = [bound for key, bound in bounds.items() if _BOUNDS[key] < 0]
    highs = [bound for key, bound in bounds.items() if _BOUNDS[key] > 0]
    if not (lows and highs and 0 < (width := min(highs) - max(lows)) < 1):
        return
    for exclusive, inclusive, bound in (
        ("exclusiveMinimum", "minimum", max(lows)),
        ("exclusiveMaximum", "maximum", min(highs)),
    ):
        if bounds.get(exclusive) == bound and bound % 1 == 0:
            schema[inclusive] = bound - _BOUNDS[inclusive] * float(f"{width / 1e6:.0e}")


def _check_min_properties(schema: _Schema) -> None:
    """llguidance counts members, and cannot stop a model from repeating a name of its own."""
    least, required = schema.get("minProperties"), schema.get("required", [])
    if isinstance(least, int | float) and isinstance(required, list) and least > len(required) + 1:
        raise ValueError("minProperties can ask for at most one property beyond those required")
