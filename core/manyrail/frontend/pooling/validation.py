"""Checks the inputs and options of a pooling call."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from manyrail.checkpoints.pooling_config import PoolingConfig
from manyrail.frontend.pooling.job import Activation
from manyrail.frontend.pooling.layouts import LengthLimit
from manyrail.frontend.pooling.params import PoolingOptions, PoolingParams, TokenizationOptions
from manyrail.frontend.pooling.prompts import PromptRules
from manyrail.frontend.pooling.segments import Content
from manyrail.frontend.validation.fields import (
    as_input_list,
    check_bool,
    check_cache_salt,
    check_integer,
    check_text,
    check_token_ids,
    raise_invalid,
)
from manyrail.sdk.errors import RequestError

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_MAX_INSTRUCTION_CHARS = 1 << 13  # it is copied before every input


class Inputs(NamedTuple):
    contents: list[Content]
    cache_salts: list[str]
    """Empty for an input without one of its own."""


def check_inputs(param: str, values: object, vocab_size: int) -> Inputs:
    inputs = Inputs([], [])
    for index, value in enumerate(as_input_list(values)):
        name = f"{param}[{index}]"
        try:
            if isinstance(value, str):
                inputs.contents.append(check_text(name, value))
                inputs.cache_salts.append("")
            else:
                fields = _as_prompt_fields(name, value)
                inputs.contents.append(_check_content(name, fields, vocab_size))
                inputs.cache_salts.append(check_cache_salt(fields.get("cache_salt")))
        except RequestError as error:
            raise RequestError(str(error), param) from None
    return inputs


def check_prompt_rules(
    options: PoolingOptions, config: PoolingConfig, max_model_len: int, for_pairs: bool
) -> PromptRules:
    _check_keys("a keyword argument", options, PoolingOptions.__annotations__)
    given: object = options.get("tokenization_kwargs") or {}
    if not isinstance(given, Mapping):
        raise_invalid("tokenization_kwargs", "a mapping", given)
    _check_keys("a key of tokenization_kwargs", given, TokenizationOptions.__annotations__)

    add_special_tokens = check_bool("add_special_tokens", given.get("add_special_tokens", True))
    if for_pairs and not add_special_tokens:
        raise RequestError("a pair always has its special tokens", "add_special_tokens")
    max_query_tokens = _check_pair_limit("max_tokens_per_query", given, for_pairs)
    max_document_tokens = _check_pair_limit("max_tokens_per_doc", given, for_pairs)
    truncate_to = options.get("truncate_prompt_tokens")
    if truncate_to is None:
        truncate_to = given.get("truncate_prompt_tokens")
    if truncate_to is None and max_document_tokens is not None:
        truncate_to = -1  # as in Cohere's API, it promises that no document is too long
    return PromptRules(
        limit=_check_length_limit(truncate_to, max_model_len),
        instruction=_check_instruction(options, config),
        add_special_tokens=add_special_tokens,
        max_query_tokens=max_query_tokens,
        max_document_tokens=max_document_tokens,
    )


def check_activations(params: object, config: PoolingConfig, num_results: int) -> list[Activation]:
    """Returns an activation for each result, from one `PoolingParams` or a list of them."""
    if not isinstance(params, list | tuple):
        return [_check_activation(params, config)] * num_results
    if len(params) != num_results:
        raise RequestError(
            f"there are {num_results} inputs, but pooling_params has {len(params)} entries",
            "pooling_params",
        )
    return [_check_activation(each, config) for each in params]


def default_instruction(config: PoolingConfig) -> str:
    return config.prompts.get(config.default_prompt_name or "", "")


def _as_prompt_fields(name: str, value: object) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        _check_keys(f"a key of {name}", value, _PROMPT_KEYS)
        return value
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise_invalid(name, "text or token ids", value)
    return {"prompt_token_ids": value}


def _check_content(name: str, fields: Mapping[str, Any], vocab_size: int) -> Content:
    if fields.get("prompt_token_ids") is None:
        return check_text(name, fields.get("prompt"))
    return check_token_ids(name, fields["prompt_token_ids"], vocab_size)


def _check_keys(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    for key in given:
        if key not in known:
            raise RequestError(f"{key!r:.80} is not {what}; those are {', '.join(known)}", key)


def _check_pair_limit(name: str, given: Mapping[str, object], for_pairs: bool) -> int | None:
    if given.get(name) is None:
        return None
    if not for_pairs:
        raise RequestError(f"{name} is only for scoring", name)
    return check_integer(name, given[name], low=0) or None


def _check_length_limit(truncate_to: object, max_model_len: int) -> LengthLimit:
    if truncate_to is None:
        return LengthLimit(max_model_len, truncates=False)
    max_tokens = check_integer("truncate_prompt_tokens", truncate_to, low=-1)
    if max_tokens == 0:
        raise_invalid("truncate_prompt_tokens", "-1 or at least 1", max_tokens)
    if max_tokens > max_model_len:  # cutting to that cannot make a prompt fit
        return LengthLimit(max_model_len, truncates=False)
    return LengthLimit(max_model_len if max_tokens == -1 else max_tokens, truncates=True)


def _check_instruction(options: PoolingOptions, config: PoolingConfig) -> str:
    name = options.get("prompt_name")
    instruction = options.get("instruction")
    if instruction is not None:
        if name is not None:
            raise RequestError("give either instruction or prompt_name", "instruction")
        if len(check_text("instruction", instruction)) > _MAX_INSTRUCTION_CHARS:
            raise_invalid(
                "instruction", f"at most {_MAX_INSTRUCTION_CHARS} characters", instruction
            )
        return instruction
    if name is None:
        return default_instruction(config)
    if check_text("prompt_name", name) not in config.prompts:
        known = ", ".join(config.prompts) or "it has none"
        raise_invalid("prompt_name", f"one of the model's prompts ({known})", name)
    return config.prompts[name]


def _check_activation(params: object, config: PoolingConfig) -> Activation:
    if params is None:
        params = PoolingParams()
    if not isinstance(params, PoolingParams):
        raise_invalid("pooling_params", "a PoolingParams", params)
    is_used = params.use_activation
    if is_used is not None:
        check_bool("use_activation", is_used)

    if config.task == "classify":
        if params.dimensions is not None:
            raise RequestError("dimensions is only for embedding models", "dimensions")
        return Activation("identity" if is_used is False else config.activation)
    dimensions = params.dimensions
    if dimensions is not None:
        dimensions = check_integer("dimensions", dimensions, 1, config.output_size)
    normalizes = config.normalize if is_used is None else is_used
    return Activation("normalize" if normalizes else "identity", dimensions)
