"""The `tokenization_kwargs` of `generate` and `chat`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from manyrail.frontend.input_processor import InputProcessor
from manyrail.frontend.params import SamplingParams
from manyrail.frontend.validation.fields import (
    check_bool,
    check_integer,
    check_truncation,
    raise_invalid,
)
from manyrail.sdk.errors import RequestError

_PARAM = "tokenization_kwargs"
_KEYS = (
    "truncate_prompt_tokens",
    "add_special_tokens",
    "truncation",
    "max_length",
    "truncation_side",
)


@dataclass(frozen=True)
class Tokenization:
    """How a call's prompts become tokens."""

    add_special_tokens: bool
    truncate_prompt_tokens: int | None

    @classmethod
    def from_kwargs(cls, kwargs: object, *, add_special_tokens: bool) -> Self:
        """Validates `tokenization_kwargs`. `add_special_tokens` is the default for that key."""
        given = {} if kwargs is None else kwargs
        if not isinstance(given, Mapping):
            raise_invalid(_PARAM, "a mapping", given)
        for key in given:
            if key not in _KEYS:
                raise RequestError(f"{key!r} is not supported in {_PARAM}", _PARAM)
        if given.get("truncation_side") not in (None, "left"):
            raise_invalid("truncation_side", "'left'", given["truncation_side"])
        return cls(
            check_bool("add_special_tokens", given.get("add_special_tokens", add_special_tokens)),
            _read_truncation(given),
        )

    def apply_to(self, params: object, input_processor: InputProcessor) -> SamplingParams:
        """Returns a request's parameters, or else the model's defaults, with this truncation."""
        if params is None:
            params = input_processor.make_sampling_params()
        if not isinstance(params, SamplingParams):
            raise_invalid("sampling_params", "a SamplingParams", params)
        if self.truncate_prompt_tokens is None:
            return params
        return replace(params, truncate_prompt_tokens=self.truncate_prompt_tokens)


def _read_truncation(given: Mapping[str, Any]) -> int | None:
    """Reads `truncate_prompt_tokens`, or transformers' `truncation` and `max_length`."""
    max_length = given.get("max_length")
    if check_bool("truncation", given.get("truncation", False)):
        return -1 if max_length is None else check_integer("max_length", max_length, low=1)
    if max_length is not None:
        raise RequestError("max_length needs truncation to be true", "max_length")
    return check_truncation(given.get("truncate_prompt_tokens"))
