"""Reads the YAML file of settings that `--config` names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from manyrail.config.dotted import deep_merge
from manyrail.config.parsing import Setting, convert_value, normalize_keys, read_mapping
from manyrail.config.speculative import merge_speculative_config
from manyrail.sdk.errors import SettingsError
from manyrail.utils.encoding import decode_text


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys, and leaves scalars as text.

    Each setting's type then reads its own text: YAML would turn the revision 0123 into 83.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise SettingsError(f"{key.value} is given twice (line {key.start_mark.line + 1})")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _SettingsLoader(_Loader):
    """A loader that also refuses a key with nothing after it, which YAML reads as null.

    Such a key is a boolean flag without its `true`, or has lost its value. `null` itself passes.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:
            if value.tag == "tag:yaml.org,2002:null" and not value.value:
                name = str(key.value).lstrip("-").replace("-", "_")
                raise SettingsError(
                    f"{name} has no value (line {key.start_mark.line + 1}); "
                    "give it one, such as true for a switch, or remove it"
                )
        return super().construct_mapping(node, deep)


class _JsonLoader(yaml.SafeLoader):
    """A loader for free-form JSON settings, which have no types of their own to read text by."""


def _as_text(_loader: yaml.SafeLoader, node: yaml.Node) -> str:
    return str(node.value)


for _tag in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_text)
_JsonLoader.add_constructor("tag:yaml.org,2002:timestamp", _as_text)
_JsonLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789"
)  # YAML 1.1 reads 1e-6 as text


def read_config_file(path: str | Path, loader: type[yaml.SafeLoader] = _Loader) -> dict[str, Any]:
    """Reads a YAML mapping. Its keys become field names, and its scalars stay text."""
    try:
        content = Path(path).expanduser().read_bytes()
        text = decode_text(content)
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # pasted from a web page
        values = yaml.load(text, loader)
        if not isinstance(values, dict | None):
            raise SettingsError("it must hold lines of the form `setting: value`")
        return normalize_keys(values or {})
    except yaml.MarkedYAMLError as error:  # its message quotes the line, maybe with an API key
        line = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise SettingsError(f"cannot read {path}: {error.problem}{line}") from None
    except (OSError, ValueError, TypeError, RuntimeError, yaml.YAMLError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None


def read_settings_file(path: str | Path, settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Reads a file of options. Its scalars stay text, except within free-form JSON."""
    values = _resolve_negated_flags(read_config_file(path, _SettingsLoader))
    free_form = [
        name
        for name, value in values.items()
        if isinstance(value, dict) and (name not in settings or settings[name].is_free_form)
    ]
    typed = read_config_file(path, _JsonLoader) if free_form else {}
    return values | {name: typed[name] for name in free_form}


def merge_config_file(given: dict[str, Any], settings: Mapping[str, Setting]) -> dict[str, Any]:
    """Merges the given options into those of the file that `config` names, and checks none.

    The given ones win. None means not given.
    """
    values = {name: value for name, value in given.items() if value is not None}
    path = values.pop("config", None)
    from_file = {} if path is None else read_settings_file(path, settings)
    for name in values.keys() & from_file.keys() & settings.keys():
        if settings[name].has_keys and from_file[name] is not None:
            values[name] = merge_setting(name, from_file[name], values[name])
    return from_file | values


def merge_setting(name: str, base: Any, overrides: Any) -> Any:
    """Merges two values of a JSON setting, key by key."""
    if name == "speculative_config":
        return merge_speculative_config(base, overrides)
    if not isinstance(overrides, str | Mapping):
        return overrides
    return deep_merge(read_mapping(base, name), read_mapping(overrides, name))


def _resolve_negated_flags(from_file: dict[str, Any]) -> dict[str, Any]:
    """Turns `no_x: true` into `x: false`, as the flag --no-x does, and the other way round."""
    values = {name: value for name, value in from_file.items() if not name.startswith("no_")}
    for negated_name, value in from_file.items():
        if not negated_name.startswith("no_") or value is None:
            continue
        name = negated_name.removeprefix("no_")
        is_on = not convert_value(value, bool, negated_name)
        if values.get(name) is not None and convert_value(values[name], bool, name) != is_on:
            raise SettingsError(f"{name} and {negated_name} contradict each other")
        values[name] = is_on
    return values
