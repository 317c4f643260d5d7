"""The request body of `/v1/responses`, and its translation into a chat request."""

from typing import Any, ClassVar, Literal, Self

import msgspec
from pydantic import BaseModel

from manyrail.sdk.errors import RequestError
from manyrail.server.api import Json
from manyrail.server.protocol import ChatCompletionRequest

INCLUDE_LOGPROBS = "message.output_text.logprobs"
INCLUDE_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_INCLUDABLE = {
    INCLUDE_LOGPROBS,
    INCLUDE_ENCRYPTED_REASONING,
    "message.input_image.image_url",
    # Of hosted tools, which are never called, so there is nothing to add.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "web_search_call.action.sources",
    "web_search_call.results",
}

_UNSUPPORTED_FIELDS: dict[str, tuple[object, ...]] = {
    "access_programs": ({},),
    "background": (False,),
    "background_options": ({},),
    "context_management": ([],),
    "conversation": (),
    "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
    "personality": (),
    "prompt": (),
    # vLLM's own.
    "enable_response_messages": (False,),
    "mm_payload": (),
    "previous_input_messages": ([],),
    "return_mm_kwargs": (False,),
    # Chat's, for which a response has no place.
    "detokenize": (True,),
    "n": (1,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
}

_ECHOED_FIELDS = (
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "tool_choice",
    "top_logprobs",
    "truncation",
    "user",
)


class ReasoningOptions(BaseModel):
    effort: str | None = None
    summary: str | None = None
    """No summary is written, as the reasoning itself is sent."""
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: None = None


class TextOptions(BaseModel):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class PromptCacheOptions(BaseModel):
    prewarm: Literal[False] | None = None


class ResponsesRequest(ChatCompletionRequest):
    """The body of `/v1/responses`. It takes chat's sampling and template fields as they are."""

    unsupported_fields = ChatCompletionRequest.unsupported_fields | _UNSUPPORTED_FIELDS
    separates_reasoning: ClassVar[bool] = True

    messages: Any = None
    """Unused: `as_chat` makes them from the input."""
    input: Any = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    include: tuple[str, ...] = ()
    max_output_tokens: int | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"

    # These change nothing. `max_tool_calls` limits only hosted tools.
    max_tool_calls: int | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    safety_identifier: str | None = None
    user: str | None = None

    @classmethod
    def from_json(cls, fields: object) -> Self:
        if isinstance(fields, dict):
            for name in fields.keys() & cls.model_fields.keys():
                _check_is_encodable(name, fields[name])
        body = super().from_json(fields)
        for name in body.include:
            if name not in _INCLUDABLE:
                raise RequestError(f"include {name!r:.80} is not supported", "include")
        if body.text.format and body.response_format:
            raise RequestError("give text.format or response_format, not both", "text")
        return body

    def as_chat(
        self, messages: list[Json], tools: list[Json], tool_choice: object
    ) -> ChatCompletionRequest:
        """Returns the chat request for the same reply, given the translated input and tools."""
        chat_fields: Json = {
            "messages": messages,
            "tools": tools or None,
            "tool_choice": tool_choice,
            "reasoning_effort": self.reasoning.effort or self.reasoning_effort,
            "response_format": self._response_format() or self.response_format,
            "logprobs": bool(
                self.logprobs or self.top_logprobs or INCLUDE_LOGPROBS in self.include
            ),
        }
        if self.max_output_tokens is not None:
            chat_fields["max_completion_tokens"] = self.max_output_tokens
        return self.model_copy(update=chat_fields)

    def echoed_fields(self) -> dict[str, msgspec.Raw]:
        """Returns what a response repeats of its request, encoded once for all its events."""
        fields = {name: getattr(self, name) for name in _ECHOED_FIELDS}
        fields |= {
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "text": {"format": self.text.format or {"type": "text"}},
            "tools": self.tools or [],
        }
        return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in fields.items()}

    def _response_format(self) -> Json | None:
        match self.text.format:
            case {"type": "json_schema", "schema": schema} if schema is not None:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
            case {"type": "json_schema"}:
                raise RequestError("text.format needs a schema", "text")
        return self.text.format


def _check_is_encodable(name: str, value: object) -> None:
    """A request is echoed and stored as UTF-8, which has no lone surrogates."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise RequestError(f"{name} has a lone surrogate, which is not Unicode", name) from None
