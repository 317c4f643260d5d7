"""The request bodies of the OpenAI-compatible API.

Only types are checked here. Values, and the fields typed `Any`, are validated by the frontend.
"""

import dataclasses
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from manyrail.frontend.params import SamplingParams
from manyrail.frontend.pooling.tasks import Task
from manyrail.frontend.validation.fields import check_integer
from manyrail.sdk.errors import RequestError

ROUTES_BY_TASK: dict[Task, str] = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "score": "/v1/rerank or /v1/score",
    "classify": "/classify",
}

_UNSUPPORTED_FIELDS: dict[str, tuple[object, ...]] = {
    "structural_tag": (),
    "guided_whitespace_pattern": (),
    "functions": ([],),
    "function_call": ("none",),
    "suffix": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "lora_request": (),
    "lora_path": (),
    "prompt_embeds": (),
    "multi_modal_data": ({},),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "chat_template": (),
    "documents": ([],),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "truncation_side": ("left",),
    "repetition_detection": (),
    "logprob_token_ids": (),
    "kv_transfer_params": (),
    "ec_transfer_params": (),
    "vllm_xargs": ({},),
    "moderation": (),
    "verbosity": ("medium",),
    "watermarking": (False,),
    "return_prompt_text": (False,),
}
"""Unsupported fields that would change the result, each with the no-op values that it may have."""

# `structured_outputs` has several aliases, which `parse_structured_output` resolves.
_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
_SAMPLING_FIELDS.remove("structured_outputs")
_SAMPLING_FIELDS.remove("output_kind")  # a request says `stream`

_MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_tokens", "max_new_tokens")
"""The names of `max_tokens`, in order of precedence."""


class OpenAIRequest(BaseModel):
    """The base of every request body."""

    model_config = ConfigDict(extra="ignore", defer_build=True)
    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = _UNSUPPORTED_FIELDS

    model: str | None = None

    @classmethod
    def from_json(cls, fields: object) -> Self:
        """Validates parsed JSON. Unknown fields are ignored, and null is the same as absent."""
        if not isinstance(fields, dict):
            raise RequestError("the request must be a JSON object")
        present = {name: value for name, value in fields.items() if value is not None}
        for name, no_op_values in cls.unsupported_fields.items():
            if name in present and present[name] not in no_op_values:
                raise RequestError(f"{name} is not supported", name)
        known = {name: value for name, value in present.items() if name in cls.model_fields}
        try:
            return cls.model_validate(known)
        except ValidationError as error:
            first_error = error.errors(include_input=False)[0]
            path = [str(part) for part in first_error["loc"]]
            raise RequestError(f"{'.'.join(path)}: {first_error['msg']}", path[0]) from None


class StreamOptions(BaseModel):
    """Which chunks of a stream carry `usage`."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(OpenAIRequest):
    """The fields that completions and chat share. None means the model's default."""

    n: int | None = None
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: Any = None
    stop_token_ids: Any = None
    ignore_eos: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_new_tokens: int | None = None
    min_tokens: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = False
    include_stop_str_in_output: bool | None = None
    logit_bias: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    logits_processors: Any = None
    thinking_token_budget: int | None = None

    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def sampling_kwargs(self) -> dict[str, Any]:
        """Returns the `SamplingParams` arguments that the request sets."""
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is not supported, unless it equals n", "best_of")
        kwargs = {name: getattr(self, name) for name in self.model_fields_set & _SAMPLING_FIELDS}
        max_tokens_values = [
            check_integer(name, getattr(self, name), low=0, high=None)
            for name in _MAX_TOKENS_FIELDS
            if getattr(self, name) is not None
        ]
        if max_tokens_values:
            kwargs["max_tokens"] = max_tokens_values[0]
        return kwargs


class CompletionRequest(GenerationRequest):
    """The body of `/v1/completions`."""

    prompt: Any
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatFields(OpenAIRequest):
    """The fields that go into rendering a chat template."""

    separates_reasoning: ClassVar[bool] = False
    """Set by an API whose clients never expect `<think>` in a reply's text."""

    messages: Any
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    def merged_template_kwargs(self) -> dict[str, Any]:
        """Returns `chat_template_kwargs`, with defaults derived from `reasoning_effort`."""
        if not self.reasoning_effort:
            return self.chat_template_kwargs
        # Some templates read the effort, and others only an on/off switch.
        defaults = {
            "reasoning_effort": self.reasoning_effort,
            "enable_thinking": self.reasoning_effort != "none",
        }
        return defaults | self.chat_template_kwargs


class ChatCompletionRequest(GenerationRequest, ChatFields):
    """The body of `/v1/chat/completions`."""

    logprobs: bool = False
    top_logprobs: int | None = None
    include_reasoning: bool = True


class TokenizeRequest(ChatFields):
    """The body of `/tokenize`, with either `prompt` or `messages`."""

    messages: Any = None
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(OpenAIRequest):
    """The body of `/detokenize`."""

    tokens: Any
