"""Reads a YAML file of settings, as people save them."""

import json
from pathlib import Path
from typing import Any

import yaml

from manyrail.engine.typed import normalize_keys
from manyrail.sdk.errors import SettingsError


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, for each setting's type to read: YAML would turn 0123 into 83."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise SettingsError(f"{key.value} is given twice (line {key.start_mark.line + 1})")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _as_text(_loader: _Loader, node: yaml.Node) -> str:
    return str(node.value)


for _tag in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_text)


def read_config_file(path: str | Path) -> dict[str, Any]:
    try:
        content = Path(path).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content))
        values = yaml.load(text.replace("\N{NO-BREAK SPACE}", " "), _Loader)  # pasted from a page
        if not isinstance(values, dict | None):
            raise SettingsError("it must hold lines of the form `setting: value`")
        return normalize_keys(values or {})
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise SettingsError(f"cannot read {path}: {error.problem}{line}") from None
    except (OSError, ValueError, TypeError, RuntimeError, yaml.YAMLError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None


def merge_config_file(given: dict[str, Any]) -> dict[str, Any]:
    """Lays the given values over those of the file that `config` names. None means not given."""
    values = {name: value for name, value in given.items() if value is not None}
    if (path := values.pop("config", None)) is None:
        return values
    stored = read_config_file(path)
    for name in [name for name in stored if name.startswith("no_")]:  # as in --no-enable-...
        if str(stored[name]).lower() in ("true", "yes", "on"):
            del stored[name]
            stored[name.removeprefix("no_")] = False
    for name, value in values.items():
        if isinstance(value, dict) and isinstance(stored.get(name), dict):
            values[name] = stored[name] | value
    return stored | values
