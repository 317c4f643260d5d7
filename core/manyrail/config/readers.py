"""Readers for the settings that have spellings of their own. Each can read its result again."""

import json
import re
from typing import Any

from manyrail.config.parsing import read_mapping
from manyrail.config.quantization import CHECKPOINT_FORMATS, ONLINE_QUANTIZATIONS
from manyrail.sdk.errors import SettingsError

_DTYPE_ALIASES = {
    "half": "float16",
    "float": "float32",
    "fp8_e4m3": "fp8",
    "float8_e4m3fn": "fp8",
    "int8_per_token_head": "int8",
}
_LOG_LEVEL_ALIASES = {"warn": "warning", "fatal": "critical"}


def read_dtype(value: object, _name: str) -> str:
    dtype = str(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(dtype, dtype)


def read_log_level(value: object, _name: str) -> str:
    level = str(value).lower()
    return _LOG_LEVEL_ALIASES.get(level, level)


def read_model_impl(value: object, _name: str) -> object:
    return "manyrail" if value == "vllm" else value  # its name for an engine's own families


def read_max_model_len(value: object, _name: str) -> object:
    return None if str(value) in ("auto", "-1") else value


def read_json_object(value: object, name: str) -> dict[str, Any]:
    """Copies a mapping into JSON's types, so that every process sees the same."""
    mapping = read_mapping(value, name)
    try:
        copy: dict[str, Any] = json.loads(json.dumps(mapping))
    except (TypeError, ValueError) as error:
        raise SettingsError(f"{name} must hold only JSON data: {error}") from None
    return copy


def read_json_list(value: Any, name: str) -> Any:
    """Parses a list if it is one piece of JSON, the form that vLLM takes."""
    text = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not (isinstance(text, str) and text.startswith("[")):
        return value
    try:
        return json.loads(text)
    except ValueError as error:
        raise SettingsError(f"{name} is not a JSON list: {error}") from None


def read_token(value: object, name: str) -> str | None:
    """Checked here, as the errors of the usual parser and of the HTTP client would quote it."""
    if str(value).lower() == "true":  # vLLM's way to ask for the login's token
        return None
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value.strip()):
        raise SettingsError(f"{name} must be one word of ASCII text")
    return value.strip()


def read_quantization(value: object, name: str) -> str | None:
    method = str(value).lower()
    if method == "none":
        return None
    if method not in (*ONLINE_QUANTIZATIONS, *CHECKPOINT_FORMATS):
        formats = dict.fromkeys(CHECKPOINT_FORMATS.values())  # each once, in order
        raise SettingsError(
            f"{name}={value!r} is not supported: give {' or '.join(ONLINE_QUANTIZATIONS)}, "
            f"or the checkpoint's own format ({', '.join(formats)})"
        )
    return method


def read_class_name(value: object, _name: str) -> object:
    """A class stands for its `module.Class`, by which the engine's process imports it."""
    return f"{value.__module__}.{value.__qualname__}" if isinstance(value, type) else value
