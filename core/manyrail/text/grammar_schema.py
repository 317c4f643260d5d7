"""Reads a JSON schema, and refuses what llguidance would take but not keep to."""

import json
from typing import Any

from manyrail.sdk.errors import RequestError


def read_schema(schema: object, name: str) -> dict[str, Any]:
    """From a dict or from text. `name` says where in the request it is."""
    try:
        return _read(schema)
    except RecursionError:
        reason = "it is nested too deeply"
    except UnicodeEncodeError:
        reason = "it holds a lone surrogate"
    except (TypeError, ValueError) as error:
        reason = str(error)
    raise RequestError(f"{name} is not a usable JSON schema: {reason}", name.partition(".")[0])


def _read(given: object) -> dict[str, Any]:
    schema = json.loads(given.removeprefix("\ufeff")) if isinstance(given, str) else given
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise TypeError(f"it must be an object, not {type(schema).__name__}")
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported")
    json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
    return schema
