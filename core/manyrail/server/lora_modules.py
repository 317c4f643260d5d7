"""The adapters that a server offers. A request chooses one by name, and can never give a path."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from manyrail.sdk.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class LoRAModule:
    name: str = ""
    path: str = ""
    base_model_name: str | None = None
    """What `/v1/models` gives as its parent; by default the first served name."""


def spell_out(given: Any) -> list[Any]:
    """Each module as a mapping or its JSON: from `NAME=PATH`, or from YAML's `NAME: PATH` lines."""
    if isinstance(given, Mapping) and not {"name", "path"} <= given.keys():
        return [{"name": name, "path": path} for name, path in given.items()]
    entries = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [module for entry in entries for module in _spell_entry(entry)]


def _spell_entry(entry: Any) -> list[Any]:
    if not isinstance(entry, str) or entry.lstrip().startswith("{"):
        return [entry]
    if entry.lstrip().startswith("["):
        try:
            return spell_out(json.loads(entry))
        except (ValueError, RecursionError) as error:
            raise SettingsError(f"lora_modules is not a JSON list: {error}") from None
    name, found, path = entry.partition("=")
    if not found:
        raise SettingsError(f"lora_modules takes NAME=PATH, not {entry!r}")
    return [{"name": name.strip(), "path": path.strip()}]


def check_modules(modules: Sequence[LoRAModule], served: Sequence[str], enabled: bool) -> None:
    if modules and not enabled:
        raise SettingsError("lora_modules needs enable_lora")
    taken = set(served)
    for module in modules:
        if not (module.name and module.path):
            raise SettingsError("each of lora_modules needs a name and a path")
        if module.name in taken:
            raise SettingsError(f"lora_modules: the name {module.name!r} is already served")
        taken.add(module.name)
