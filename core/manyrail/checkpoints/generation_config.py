"""Reads a checkpoint's EOS token ids and its default sampling parameters."""

import reprlib
from collections.abc import Mapping
from typing import Any

from manyrail.checkpoints.source import ModelSource
from manyrail.config.parsing import unknown_name_error
from manyrail.sdk.errors import CheckpointError, SettingsError

GENERATION_CONFIG = "generation_config.json"

_SAMPLING_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
# Keys that change transformers' output but are not supported, with the values that disable them.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "min_length": (0, 1),  # it counts the prompt, which is never empty
    "bad_words_ids": ([],),
    "suppress_tokens": ([],),
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([], {}),
    "force_words_ids": ([],),
    "constraints": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}


def eos_token_ids(
    source: ModelSource, names: tuple[str, ...] = ("config.json", GENERATION_CONFIG)
) -> set[int]:
    """Returns the EOS ids of all these files: chat models often list theirs in only one."""
    found: set[int] = set()
    for name in names:
        config = source.read_json(name) or {}
        for section in (config, config.get("text_config")):
            value = section.get("eos_token_id") if isinstance(section, dict) else None
            if value is None:
                continue
            ids = value if isinstance(value, list) else [value]
            if any(type(token_id) is not int for token_id in ids):
                raise CheckpointError(f"{source.folder / name}: eos_token_id is {value!r}")
            found.update(ids)
    return found


def sampling_defaults(source: ModelSource | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the generation config's values, under the names of `SamplingParams`.

    `overrides` are those of `override_generation_config`, where a null removes the file's key.
    """
    overridden = _overridden_defaults(overrides)
    if source is None:
        return overridden
    stored = source.read_json(GENERATION_CONFIG) or {}
    config = {
        key: value for key, value in stored.items() if value is not None and key not in overrides
    }
    path = source.path_of(GENERATION_CONFIG)
    unsupported = _describe_unsupported(config)
    if unsupported:
        raise sampling_defaults_error(f"{path} asks for {unsupported}, which is not supported")
    defaults = {param: config[key] for key, param in _SAMPLING_KEYS.items() if key in config}
    # An absent `do_sample` does not mean greedy: many checkpoints give only a temperature.
    do_sample = config.get("do_sample", True)
    if not isinstance(do_sample, bool):
        raise sampling_defaults_error(f"{path}: do_sample must be true or false, not {do_sample!r}")
    if not do_sample:
        defaults["temperature"] = 0.0
    return defaults | overridden


def _overridden_defaults(overrides: Mapping[str, Any]) -> dict[str, Any]:
    params = _SAMPLING_KEYS | {"skip_special_tokens": "skip_special_tokens"}
    known = [*params, "do_sample", *_UNSUPPORTED]
    for key in overrides:
        if key not in known:
            raise unknown_name_error("key in override_generation_config:", key, known)
    config = {key: value for key, value in overrides.items() if value is not None}
    if unsupported := _describe_unsupported(config):
        raise SettingsError(f"override_generation_config: {unsupported} is not supported")
    do_sample = config.get("do_sample", True)
    if not isinstance(do_sample, bool):
        raise SettingsError("override_generation_config: do_sample must be true or false")
    defaults = {param: config[key] for key, param in params.items() if key in config}
    return defaults if do_sample else defaults | {"temperature": 0.0}


def sampling_defaults_error(problem: str) -> CheckpointError:
    """Returns the error for a bad sampling default, with the ways to start the model anyway."""
    return CheckpointError(
        f'{problem}; pass --generation-config vllm (in Python, generation_config="vllm") '
        "to take none of the file's defaults, or name a folder with an edited copy"
    )


def _describe_unsupported(config: dict[str, Any]) -> str:
    keys = [
        key
        for key, disabled_values in _UNSUPPORTED.items()
        if key in config and config[key] not in disabled_values
    ]
    return ", ".join(f"{key}={reprlib.repr(config[key])}" for key in keys)
