"""Applies the `hf_overrides` setting to the content of `config.json`."""

from collections.abc import Mapping
from typing import Any

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # two names of one value
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_NOT_SUB_CONFIGS = ("quantization_config", "compression_config")


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A sub-config such as `text_config` is merged at every depth. Any other value is replaced."""
    return _merge(config, overrides, is_nested=False)


def _merge(
    config: Mapping[str, Any], overrides: Mapping[str, Any], is_nested: bool
) -> dict[str, Any]:
    merged = dict(config)
    for key, value in overrides.items():
        stored = merged.get(key)
        is_sub_config = key.endswith("_config") and key not in _NOT_SUB_CONFIGS
        if key in _ROPE_KEYS:
            merged = _with_rope(merged, key, value, is_nested)
        elif isinstance(stored, dict) and isinstance(value, dict) and (is_nested or is_sub_config):
            merged[key] = _merge(stored, value, is_nested=True)
        else:
            merged[key] = value

    # Older configs have the base beside the scaling, and newer ones inside it, where it would win.
    for key in _ROPE_KEYS:
        rope = merged.get(key)
        if "rope_theta" in overrides and isinstance(rope, dict) and "rope_theta" in rope:
            merged[key] = rope | {"rope_theta": overrides["rope_theta"]}
    return merged


def _with_rope(config: dict[str, Any], key: str, value: Any, is_nested: bool) -> dict[str, Any]:
    """Overrides RoPE's parameters, under whichever name the checkpoint has them."""
    stored = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(stored, dict) or not isinstance(value, dict | None):
        return config | {key: value}
    value = value or {}
    is_by_layer_type = any(isinstance(part, dict) for part in stored.values())
    if is_by_layer_type and key == "rope_scaling":  # which is then that of full attention
        return config | {key: value}
    if not (is_nested and value):  # a new scaling must not reset the base to its default
        stored = {name: stored[name] for name in _NOT_SCALING if name in stored}
    if "type" in value:  # the older name, which the newer would hide
        stored = {name: part for name, part in stored.items() if name != "rope_type"}
    others = {name: part for name, part in config.items() if name not in _ROPE_KEYS}
    return others | {key: _merge(stored, value, is_nested=True)}
