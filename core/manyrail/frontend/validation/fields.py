"""Type and range checks for single request fields.

Each `check_*` function returns the value as a plain Python type, or raises a `RequestError` that
names the field.
"""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn

from manyrail.sdk.errors import RequestError

_INT64_MIN = -(2**63)
_INT64_MAX = 2**63 - 1
_MAX_CACHE_SALT_CHARS = 1024  # the salt goes into every block hash


def raise_invalid(name: str, expected: str, value: object) -> NoReturn:
    """Raises the error "`name` must be `expected`, not `value`", with a long value shortened."""
    try:
        value_repr = reprlib.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits
        value_repr = "so large a number"
    raise RequestError(f"{name} must be {expected}, not {value_repr}", name)


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise_invalid(name, "true or false", value)
    return value


def check_integer(
    name: str, value: Any, low: int = _INT64_MIN, high: int | None = _INT64_MAX
) -> int:
    """Checks an integer from `low` to `high` inclusive. With `high=None` there is no maximum."""
    if not _is_integer(value):
        raise_invalid(name, "a whole number", value)
    if int(value) < low:
        raise_invalid(name, f"at least {low}", value)
    if high is not None and int(value) > high:
        raise_invalid(name, f"at most {high}", value)
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    """Checks a real number from `low` to `high` inclusive."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):  # NaN fails both comparisons
        raise_invalid(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def check_text(name: str, value: object) -> str:
    """Checks a string that can be encoded as UTF-8."""
    if not isinstance(value, str):
        raise_invalid(name, "text", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} holds a lone surrogate at character {error.start}", name
        ) from None
    return value


def check_list(name: str, values: object) -> list[Any]:
    """Checks any iterable but a string, bytes or a mapping, and returns it as a new list."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise_invalid(name, "a list", values)
    return list(values)


def check_token_ids(name: str, values: Any, vocab_size: int) -> list[int]:
    """Checks a list, NumPy array or tensor of token ids."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    token_ids = check_list(name, values)
    if not token_ids:
        return token_ids

    # Fast path for long prompts: no Python-level loop.
    are_plain_ints = set(map(type, token_ids)) == {int}
    if are_plain_ints and min(token_ids) >= 0 and max(token_ids) < vocab_size:
        return token_ids

    for token_id in token_ids:
        if not _is_integer(token_id) or not 0 <= int(token_id) < vocab_size:
            raise_invalid(name, f"token ids from 0 to {vocab_size - 1}", token_id)
    return list(map(int, token_ids))


def check_cache_salt(value: object) -> str:
    """Checks a `cache_salt`, and returns "" if there is none."""
    if value is None:
        return ""
    salt = check_text("cache_salt", value)
    if not 0 < len(salt) <= _MAX_CACHE_SALT_CHARS:
        raise_invalid("cache_salt", f"of 1 to {_MAX_CACHE_SALT_CHARS} characters", value)
    return salt


def check_truncation(value: object) -> int | None:
    """Checks a `truncate_prompt_tokens`: None, -1, or at least 1."""
    if value is None:
        return None
    name = "truncate_prompt_tokens"
    return -1 if check_integer(name, value) == -1 else check_integer(name, value, low=1)


def as_input_list(inputs: Any) -> list[Any]:
    """Returns the inputs in an argument: a text, a mapping, token ids, or a list of those."""
    if hasattr(inputs, "tolist"):
        inputs = inputs.tolist()
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs]
    items = list(inputs)
    return [items] if items and isinstance(items[0], Integral) else items


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
