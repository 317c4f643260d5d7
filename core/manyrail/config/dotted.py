"""Dotted names, such as `hf_overrides.rope_scaling.factor`, for the keys of a JSON setting."""

from collections.abc import Mapping
from typing import Any

from manyrail.config.parsing import read_mapping


def get_key(values: Mapping[str, Any], path: str) -> Any:
    """The value at a dotted path, or None."""
    value: Any = values
    for key in path.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def set_key(values: dict[str, Any], path: str, value: Any) -> None:
    """Sets the value at a dotted path. It copies the mappings on the way, and parses their JSON."""
    *parents, last = path.split(".")
    for depth, key in enumerate(parents, 1):
        inner = values.get(key)
        values[key] = {} if inner is None else read_mapping(inner, ".".join(parents[:depth]))
        values = values[key]
    values[last] = value


def extend_key(values: dict[str, Any], path: str, items: list[Any]) -> None:
    """Appends to the list at a dotted path."""
    name = path.partition(".")[0]
    values[name] = read_mapping(values.get(name) or {}, name)
    earlier = get_key(values, path)
    set_key(values, path, [*earlier, *items] if isinstance(earlier, list) else items)


def deep_merge(base: Any, overrides: Any) -> Any:
    """Merges mappings at every depth. Any other override replaces the base."""
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    # The overrides come last, so that `cpu.threads` also wins over `cpu: {threads}`.
    merged = {key: value for key, value in base.items() if key not in overrides}
    for key, value in overrides.items():
        merged[key] = deep_merge(base.get(key), value)
    return merged
