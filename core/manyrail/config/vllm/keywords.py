"""The keywords that vLLM's request classes and methods have, and ours lack.

Each is another name for one of ours, is ignored because it cannot change an answer, or is refused
unless its value asks for nothing. None never asks for anything.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from manyrail.sdk.errors import RequestError

CallableT = TypeVar("CallableT", bound=Callable[..., Any])


@dataclass(frozen=True)
class _Renamed:
    our_name: str


@dataclass(frozen=True)
class _Ignored:
    pass


@dataclass(frozen=True)
class _Refused:
    advice: str = "leave it out"
    no_op_values: tuple[object, ...] = ()
    may_equal: str | None = None
    """Another keyword, whose value this one may repeat."""

    def check(self, name: str, value: object, others: Mapping[str, object]) -> None:
        if value is None or value in self.no_op_values:
            return
        if self.may_equal is not None and value == others.get(self.may_equal):
            return
        raise RequestError(f"{name} is not supported; {self.advice}", name)


_Rule = _Renamed | _Ignored | _Refused

_OFF_ONLY = _Refused(no_op_values=(False,))
_USE_BEAM_SEARCH = "use LLM.beam_search"
_USE_PROMPT_LOGPROBS = "use prompt_logprobs"
_USE_GENERATE = "use it with LLM.generate"
_MM_PROCESSOR_KWARGS = _Refused("give it to LLM, for all requests", ({},))

SAMPLING_KEYWORDS: dict[str, _Rule] = {
    "guided_decoding": _Renamed("structured_outputs"),
    "flat_logprobs": _Ignored(),
    "skip_clone": _Ignored(),
    "stream_interval": _Ignored(),
    "best_of": _Refused("ask for n samples, and rank them by cumulative_logprob", (1,), "n"),
    "early_stopping": _Refused(_USE_BEAM_SEARCH, (False,)),
    "extra_args": _Refused("give a processor's kwargs in logits_processors", ({},)),
    "length_penalty": _Refused(_USE_BEAM_SEARCH, (1,)),
    "logprob_token_ids": _Refused("use logprobs"),
    "prompt_logprob_start": _Refused(_USE_PROMPT_LOGPROBS),
    "prompt_logprob_token_ids": _Refused(_USE_PROMPT_LOGPROBS),
    "repetition_detection": _Refused(),
    "routed_experts_prompt_start": _Refused(no_op_values=(0,)),
    "skip_reading_prefix_cache": _Refused("give the prompt a new cache_salt", (False,)),
    "trace_decode_token_ids": _Refused(),
    "use_beam_search": _Refused(_USE_BEAM_SEARCH, (False,)),
    "watermarking": _OFF_ONLY,
}
BEAM_SEARCH_KEYWORDS: dict[str, _Rule] = {
    "allowed_token_ids": _Refused(_USE_GENERATE),
    "structured_outputs": _Refused(_USE_GENERATE),
    "watermarking": _OFF_ONLY,
}
STRUCTURED_OUTPUTS_KEYWORDS: dict[str, _Rule] = {
    "backend": _Ignored(),
    "disable_fallback": _Ignored(),
    "disable_additional_properties": _Refused("set additionalProperties in the schema", (False,)),
    "disable_any_whitespace": _OFF_ONLY,
    "structural_tag": _Refused("use grammar"),
    "whitespace_pattern": _Refused(),
}
LORA_KEYWORDS: dict[str, _Rule] = {
    "lora_local_path": _Renamed("lora_path"),
    "base_model_name": _Ignored(),
    "load_inplace": _Ignored(),  # files that have changed are always read again
    "is_3d_lora_weight": _OFF_ONLY,
}
GENERATE_KEYWORDS: dict[str, _Rule] = {
    "guided_options_request": _Refused("use structured_outputs in SamplingParams"),
    "mm_processor_kwargs": _MM_PROCESSOR_KWARGS,
    "prompt_token_ids": _Refused("give the token ids as the prompts"),
}
CHAT_KEYWORDS: dict[str, _Rule] = {"mm_processor_kwargs": _MM_PROCESSOR_KWARGS}
ASYNC_GENERATE_KEYWORDS: dict[str, _Rule] = {
    "kv_hints": _Ignored(),
    "session_id": _Ignored(),
    "trace_headers": _Ignored(),
    "data_parallel_rank": _Refused("data_parallel_routing chooses the replica"),
    "prompt_text": _Refused('give {"prompt": ..., "prompt_token_ids": ...} as the prompt'),
    "reasoning_ended": _Refused(),
    "reasoning_parser_kwargs": _Refused(no_op_values=({},)),
}
FROM_ENGINE_ARGS_KEYWORDS: dict[str, _Rule] = {
    "start_engine_loop": _Ignored(),
    "usage_context": _Ignored(),
    "stat_loggers": _Refused(no_op_values=([],)),
}


def with_vllm_keywords(rules: Mapping[str, _Rule]) -> Callable[[CallableT], CallableT]:
    """Makes a function or a class take these keywords. A class also has them as attributes."""

    def decorate(target: Any) -> Any:
        if not isinstance(target, type):
            return _wrap(target, rules)
        cls = cast(Any, target)
        cls.__init__ = _wrap(cls.__init__, rules)
        for name, rule in rules.items():
            setattr(cls, name, _as_attribute(name, rule))
        return cls

    return decorate


def _wrap(function: Callable[..., Any], rules: Mapping[str, _Rule]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        for name in sorted(keywords.keys() & rules.keys()):
            rule = rules[name]
            value = keywords.pop(name)
            if isinstance(rule, _Refused):
                rule.check(name, value, keywords)
            elif isinstance(rule, _Renamed) and value is not None:
                if keywords.get(rule.our_name) is not None:
                    raise RequestError(f"give {rule.our_name} or {name}, not both", name)
                keywords[rule.our_name] = value
        return function(*args, **keywords)

    return call


def _as_attribute(name: str, rule: _Rule) -> property:
    """Without this, a value that a script assigns after construction would go unnoticed."""

    def read(instance: object) -> object:
        return getattr(instance, rule.our_name) if isinstance(rule, _Renamed) else None

    def write(instance: object, value: object) -> None:
        if isinstance(rule, _Refused):
            rule.check(name, value, vars(instance))
        elif isinstance(rule, _Renamed):
            setattr(instance, rule.our_name, value)

    return property(read, write)
