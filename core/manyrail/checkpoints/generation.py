"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from typing import Any

from manyrail.checkpoints.source import ModelSource
from manyrail.sdk.errors import CheckpointError

_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def eos_token_ids(source: ModelSource) -> set[int]:
    """From the config and the generation config both: chat models often list theirs in one."""
    found: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        config = source.read_json(name) or {}
        for section in (config, config.get("text_config")):
            value = section.get("eos_token_id") if isinstance(section, dict) else None
            ids = value if isinstance(value, list) else [] if value is None else [value]
            if any(type(token_id) is not int for token_id in ids):
                raise CheckpointError(f"{source.folder / name}: eos_token_id is {value!r}")
            found.update(ids)
    return found


def sampling_defaults(source: ModelSource) -> dict[str, Any]:
    """The generation config's values, under the names of `SamplingParams`."""
    config = source.read_json("generation_config.json") or {}
    return {
        ours: config[key] for key, ours in _SAMPLING_KEYS.items() if config.get(key) is not None
    }
