"""Builds settings dataclasses from untyped values: keywords, flags or YAML."""

import contextlib
import dataclasses
import difflib
import functools
import json
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from manyrail.sdk.errors import SettingsError

T = TypeVar("T")
Arity = Literal["none", "one", "many"]
"""How many values a flag takes."""
Reader = Callable[[Any, str], Any]
"""Takes a setting's value in spellings of its own, and its name. Returns what its type reads."""

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SIZE_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
_FiniteFloat = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_MAX_CHOICES_SHOWN = 8


def setting(
    default: Any,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    read: Reader | None = None,
) -> Any:
    """A dataclass field with its help text, and the inclusive bounds of a number."""
    metadata = {"help": help, "low": low, "high": high, "read": read}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def secret_setting(help: str, read: Reader) -> Any:
    """An optional setting that the dataclass's repr leaves out. `read` must not quote it."""
    return dataclasses.field(default=None, repr=False, metadata={"help": help, "read": read})


@dataclasses.dataclass(frozen=True)
class Setting:
    """A field of a settings dataclass, and its type less None."""

    field: dataclasses.Field[Any]
    hint: Any

    @property
    def arity(self) -> Arity:
        if self.hint is bool:
            return "none"
        return "many" if typing.get_origin(self.hint) is tuple else "one"

    @property
    def is_secret(self) -> bool:
        return not self.field.repr

    @property
    def is_nested(self) -> bool:
        return dataclasses.is_dataclass(self.hint)

    @property
    def is_free_form(self) -> bool:
        """Whether it is any JSON object, as an optional mapping is."""
        return typing.get_origin(self.hint) is dict and self.field.default is None

    @property
    def has_keys(self) -> bool:
        return self.is_nested or typing.get_origin(self.hint) is dict

    def read(self, value: Any, prefix: str = "") -> Any:
        """Converts and checks a value. None, which stands for the default, stays None."""
        name = prefix + self.field.name
        if value is not None and (read := self.field.metadata.get("read")):
            value = read(value, name)
        if value is None:
            return None
        value = convert_value(value, self.hint, name)
        _check_bounds(value, self.field.metadata, name)
        return value


@functools.cache
def settings_of(*classes: type) -> Mapping[str, Setting]:
    """The settings of these dataclasses, by name."""
    settings = {}
    for cls in classes:
        hints = typing.get_type_hints(cls)
        for field in dataclasses.fields(cls):
            settings[field.name] = Setting(field, unwrap_optional(hints[field.name]))
    return settings


def from_values(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds a dataclass, converting each value to its field's type. None leaves the default.

    `prefix` goes before the fields' names in errors, as in `cpu.threads`.
    """
    settings = settings_of(typing.cast(type, cls))
    converted = {}
    for name, value in normalize_keys(values).items():
        if name not in settings:
            known = [prefix + known for known in settings]
            raise unknown_name_error("setting", prefix + name, known)
        converted[name] = settings[name].read(value, prefix)
    return cls(**{name: value for name, value in converted.items() if value is not None})


def normalize_keys(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Turns keys that are spelt as flags, such as `--max-model-len`, into field names."""
    normalized: dict[str, Any] = {}
    for key, value in values.items():
        name, dot, json_keys = str(key).strip().lstrip("-").partition(".")
        name = name.replace("-", "_") + dot + json_keys
        if name in normalized:
            raise SettingsError(f"the setting {name} is given twice")
        normalized[name] = value
    return normalized


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> SettingsError:
    """The error for an unknown name. It suggests the closest known one, or lists a few."""
    known = list(known)
    message = f"unknown {kind} {name!r}"
    if closest := difflib.get_close_matches(name.lower(), known, n=1):
        message += f"; did you mean {closest[0]!r}?"
    elif len(known) <= _MAX_CHOICES_SHOWN:
        message += f"; the choices are: {', '.join(known) or 'none'}"
    return SettingsError(message)


def unwrap_optional(hint: Any) -> Any:
    """`X` for the type hint `X | None`; any other hint unchanged."""
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return hint
    return next(option for option in typing.get_args(hint) if option is not type(None))


def convert_value(value: Any, hint: Any, name: str) -> Any:
    """Converts the value of the setting `name` to the type `hint`."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint in _TYPE_NAMES:
        try:
            return msgspec.convert(
                _to_builtin(value, hint), _FiniteFloat if hint is float else hint
            )
        except (ValueError, OverflowError, msgspec.ValidationError):
            raise SettingsError(f"{name} must be {_TYPE_NAMES[hint]}, not {value!r}") from None
    if origin is Literal and value not in arguments:
        choices = ", ".join(map(str, arguments))
        raise SettingsError(f"{name} {value!r} is not supported; the choices are: {choices}")
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else [value]
        return origin(convert_value(item, arguments[0], name) for item in items)
    if origin is dict:
        return read_mapping(value, name, allow_json=False)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and not isinstance(value, hint):
        return from_values(hint, read_mapping(value, name), f"{name}.")
    return value  # a plugin's option may be of any other type, which the plugin then checks


def read_mapping(value: Any, name: str, *, allow_json: bool = True) -> dict[str, Any]:
    """Reads a mapping, or its JSON as a flag gives it."""
    try:
        parsed = json.loads(value) if allow_json and isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, Mapping):
        raise SettingsError(f"{name} must be a mapping, not {value!r}")
    return dict(parsed)


def read_json_value(value: Any) -> Any:
    """Reads the text after a dotted flag: as JSON, `True` or `4k` if it can, or else as text."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value.lower() if value in ("True", "False") else value)
    return _parse_number(value) if re.fullmatch(r"\d{1,18}(\.\d+)?[kmgKMG]", value) else value


def _to_builtin(value: Any, hint: type) -> Any:
    """Reads the spellings that msgspec does not know: paths, `yes`, `4k` and numpy's numbers."""
    if hint is str:
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str):
        text = value.strip()
        value = _BOOLEANS.get(text.lower()) if hint is bool else _parse_number(text)
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if float(value).is_integer() else float(value)  # type: ignore[call-overload]
    return value


def _parse_number(text: str) -> float:
    """Parses a number or a size: `4k` is 4,000 and `4K` is 4,096, and likewise m and g."""
    if text[-1:] in _SIZE_SUFFIXES:
        return round(float(text[:-1]) * _SIZE_SUFFIXES[text[-1]])
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _check_bounds(value: Any, metadata: Mapping[str, Any], name: str) -> None:
    if (low := metadata.get("low")) is not None and value < low:
        raise SettingsError(f"{name} must be at least {low}, not {value}")
    if (high := metadata.get("high")) is not None and value > high:
        raise SettingsError(f"{name} must be at most {high}, not {value}")
