"""Validates and normalizes `SamplingParams`, for every entry point to the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from manyrail.frontend.params import RequestOutputKind, SamplingParams
from manyrail.frontend.validation.fields import (
    check_bool,
    check_integer,
    check_list,
    check_number,
    check_text,
    check_token_ids,
    check_truncation,
    raise_invalid,
)
from manyrail.sdk.errors import RequestError

_MIN_TEMPERATURE = 1e-5  # anything lower is greedy
_NUM_SEEDS = 2**64
_BAD_WORDS_LENGTH_FACTOR = 16  # all bad words together may take this many times max_stop_length


@dataclass(frozen=True)
class RequestLimits:
    """The model's vocabulary size, and the engine settings that bound a request."""

    vocab_size: int
    max_logprobs: int
    max_n: int
    max_stop_strings: int
    max_stop_length: int
    max_logit_bias_or_stop_tokens: int
    """The most entries in `logit_bias`, and in `stop_token_ids`."""


def check_sampling_params(params: SamplingParams, limits: RequestLimits) -> SamplingParams:
    """Returns a validated copy, with plain Python types and one form for each meaning.

    For example, greedy is always `temperature=0`, and a disabled top-k is always `top_k=0`.
    """
    checked = SamplingParams(
        n=check_integer("n", params.n, 1, limits.max_n),
        ignore_eos=check_bool("ignore_eos", params.ignore_eos),
        skip_special_tokens=check_bool("skip_special_tokens", params.skip_special_tokens),
        truncate_prompt_tokens=check_truncation(params.truncate_prompt_tokens),
        output_kind=params.output_kind,
        # These two need the tokenizer and the plugins, so they have validators of their own.
        structured_outputs=params.structured_outputs,
        logits_processors=params.logits_processors,
        **_check_sampler_fields(params, limits),
        **_check_token_restrictions(params, limits),
        **_check_stopping_fields(params, limits),
        logprobs=_check_num_logprobs("logprobs", params.logprobs, limits),
        prompt_logprobs=_check_num_logprobs("prompt_logprobs", params.prompt_logprobs, limits),
        detokenize=check_bool("detokenize", params.detokenize),
        include_stop_str_in_output=check_bool(
            "include_stop_str_in_output", params.include_stop_str_in_output
        ),
    )
    if checked.stop and not checked.detokenize:
        raise RequestError("stop strings need detokenize to be true", "stop")
    if not isinstance(checked.output_kind, RequestOutputKind):
        raise_invalid("output_kind", "a RequestOutputKind", checked.output_kind)
    name = "spaces_between_special_tokens"
    if check_bool(name, params.spaces_between_special_tokens) and not checked.skip_special_tokens:
        raise RequestError(f"{name} is not supported, unless those tokens are skipped", name)
    return checked


def _check_sampler_fields(params: SamplingParams, limits: RequestLimits) -> dict[str, Any]:
    temperature = check_number("temperature", params.temperature, 0, 1e6)
    top_k = check_integer("top_k", params.top_k, low=-1, high=None)
    top_p = check_number("top_p", params.top_p, 0, 1)
    is_greedy = temperature < _MIN_TEMPERATURE or top_p == 0
    return {
        "temperature": 0.0 if is_greedy else temperature,
        "top_k": top_k if 0 < top_k < limits.vocab_size else 0,
        "top_p": top_p or 1.0,  # samplers are never given an empty nucleus
        "seed": _check_seed(params.seed),
        "min_p": check_number("min_p", params.min_p, 0, 1),
        "presence_penalty": check_number("presence_penalty", params.presence_penalty, -2, 2),
        "frequency_penalty": check_number("frequency_penalty", params.frequency_penalty, -2, 2),
        "repetition_penalty": check_number(
            "repetition_penalty", params.repetition_penalty, 1e-6, 1e6
        ),
    }


def _check_seed(value: object) -> int | None:
    """Returns an unsigned 64-bit seed, or None for a random one."""
    if value is None:
        return None
    seed = check_integer("seed", value, high=_NUM_SEEDS - 1)
    return None if seed == -1 else seed % _NUM_SEEDS


def _check_token_restrictions(params: SamplingParams, limits: RequestLimits) -> dict[str, Any]:
    logit_bias = {} if params.logit_bias is None else params.logit_bias
    if not isinstance(logit_bias, Mapping):
        raise_invalid("logit_bias", "a mapping from token ids to numbers", logit_bias)
    return {
        "allowed_token_ids": _check_allowed_token_ids(params.allowed_token_ids, limits),
        "logit_bias": _check_logit_bias(logit_bias, limits),
        "bad_words": _check_bad_words(params.bad_words, limits),
    }


def _check_logit_bias(logit_bias: Mapping[Any, Any], limits: RequestLimits) -> dict[int, float]:
    keys = [int(key) if _is_integer_string(key) else key for key in logit_bias]  # as from JSON
    token_ids = _check_limited_token_ids("logit_bias", keys, limits)
    biases = [check_number("logit_bias", bias, -100, 100) for bias in logit_bias.values()]
    return dict(zip(token_ids, biases, strict=True))


def _check_allowed_token_ids(values: object, limits: RequestLimits) -> list[int] | None:
    if values is None:
        return None
    token_ids = check_token_ids("allowed_token_ids", values, limits.vocab_size)
    if not token_ids:
        raise_invalid("allowed_token_ids", "at least one token", token_ids)
    return sorted(set(token_ids))


def _check_bad_words(value: object, limits: RequestLimits) -> list[str]:
    words = _check_strings("bad_words", value, limits)
    # Every step scans all their tokens, and the number of bytes bounds the number of tokens.
    num_bytes = sum(len(word.encode()) for word in words)
    max_bytes = _BAD_WORDS_LENGTH_FACTOR * limits.max_stop_length
    if num_bytes > max_bytes:
        raise RequestError(
            f"bad_words has {num_bytes} bytes in all; the limit is {max_bytes}", "bad_words"
        )
    return words


def _check_stopping_fields(params: SamplingParams, limits: RequestLimits) -> dict[str, Any]:
    max_tokens = params.max_tokens
    if max_tokens is not None:
        max_tokens = check_integer("max_tokens", max_tokens, low=0, high=None)
    min_tokens = check_integer("min_tokens", params.min_tokens, low=0)
    if max_tokens is not None and min_tokens > max_tokens:
        raise_invalid("min_tokens", f"at most max_tokens, {max_tokens}", min_tokens)
    stop_token_ids = [] if params.stop_token_ids is None else params.stop_token_ids
    return {
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "thinking_token_budget": _check_thinking_token_budget(params.thinking_token_budget),
        "stop": _check_strings("stop", params.stop, limits),
        "stop_token_ids": _check_limited_token_ids("stop_token_ids", stop_token_ids, limits),
    }


def _check_thinking_token_budget(value: object) -> int | None:
    if value is None:
        return None
    budget = check_integer("thinking_token_budget", value, low=-1)
    return None if budget == -1 else budget


def _check_num_logprobs(name: str, value: object, limits: RequestLimits) -> int | None:
    if value is None:
        return None
    return check_integer(name, value, 0, min(limits.max_logprobs, limits.vocab_size))


def _check_strings(name: str, value: object, limits: RequestLimits) -> list[str]:
    """Checks `stop` or `bad_words`: None, one string, or a list of strings."""
    if value is None:
        return []
    strings = [value] if isinstance(value, str) else check_list(name, value)
    _check_num_entries(name, strings, limits.max_stop_strings)
    for string in strings:
        check_text(name, string)
        if not 0 < len(string) <= limits.max_stop_length:
            raise_invalid(name, f"strings of 1 to {limits.max_stop_length} characters", string)
    return strings


def _check_limited_token_ids(name: str, values: object, limits: RequestLimits) -> list[int]:
    """Checks token ids whose number is limited, because each adds work to every step."""
    token_ids = check_token_ids(name, values, limits.vocab_size)
    _check_num_entries(name, token_ids, limits.max_logit_bias_or_stop_tokens)
    return token_ids


def _check_num_entries(name: str, entries: list[Any], limit: int) -> None:
    if len(entries) > limit:
        raise RequestError(f"{name} has {len(entries)} entries; the limit is {limit}", name)


def _is_integer_string(key: object) -> bool:
    return isinstance(key, str) and len(key) < 20 and key.removeprefix("-").isdecimal()
