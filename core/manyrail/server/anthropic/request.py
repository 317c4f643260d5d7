"""Translates the body of `/v1/messages` into a chat completion request."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from manyrail.frontend.errors import ContextLengthError
from manyrail.frontend.validation.fields import check_integer
from manyrail.sdk.errors import RequestError
from manyrail.server.agents.places import rename_places
from manyrail.server.agents.tool_media import ToolImageFilter
from manyrail.server.anthropic.conversation import Conversation
from manyrail.server.anthropic.fields import JsonObject
from manyrail.server.api import Json
from manyrail.server.protocol import ChatCompletionRequest

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_CHAT_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_OWN_WORDS_BY_PARAM: dict[str | None, tuple[str, str]] = {
    "stop": ("stop", "stop_sequences"),
    "tools": ("as parameters", "as input_schema"),
    "tool_choice": ('"required"', '"any"'),
    "response_format": ("response_format", "output_config.format"),
    "thinking_token_budget": ("thinking_token_budget", "thinking"),
}
"""For errors from the chat frontend: its words, and those of this API."""


class _ChatRequest(ChatCompletionRequest):
    """Any field of a chat request passes through, unless a message has no place for its result."""

    separates_reasoning: ClassVar[bool] = True
    unsupported_fields: ClassVar[dict[str, tuple[object, ...]]] = {
        **ChatCompletionRequest.unsupported_fields,
        "n": (1,),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
        "container": (),
        "mcp_servers": ([],),
        "compaction": (),
        "thread": (),
        "resumption": ({"type": "disabled"},),
    }


class MessagesRequest:
    """The body of `/v1/messages` or of its `count_tokens`. `chat` is what it translates to."""

    def __init__(self, request_json: object, max_images: int) -> None:
        request = JsonObject(request_json)
        self.conversation = _read_conversation(request, max_images)
        self._tools = [tool for tool in request.children("tools") if _is_callable(tool)]

        fields = dict(request.fields)
        fields["messages"] = self.conversation.chat_messages()
        fields["tools"] = [_chat_tool(tool) for tool in self._tools] or None
        fields |= _tool_choice_fields(request.child("tool_choice"))
        fields |= _thinking_fields(request, self._read_effort(request))
        fields |= _format_fields(request)
        if stop_sequences := request.get("stop_sequences", list):
            fields["stop"] = stop_sequences
        if self.conversation.ends_with_prefill and fields.get("add_generation_prompt") is None:
            fields["add_generation_prompt"] = False
            fields.setdefault("continue_final_message", True)
        self.chat: ChatCompletionRequest = _ChatRequest.from_json(fields)

    @contextmanager
    def report_errors_under_own_fields(self) -> Iterator[None]:
        """Makes errors about the chat request name what the client sent."""
        try:
            yield
        except ContextLengthError:
            raise
        except RequestError as error:
            tools = [tool.path for tool in self._tools]
            message = rename_places(str(error), messages=self.conversation.paths(), tools=tools)
            if error.param in _OWN_WORDS_BY_PARAM:
                chat_words, own_words = _OWN_WORDS_BY_PARAM[error.param]
                message = message.replace(chat_words, own_words, 1)
            raise RequestError(message, error.param) from None

    def _read_effort(self, request: JsonObject) -> str | None:
        for config in (self.conversation.latest_output_config, request.child("output_config")):
            if config is not None and config.get("effort", str) is not None:
                return config.choice("effort", *_EFFORTS)
        return None


def _read_conversation(request: JsonObject, max_images: int) -> Conversation:
    tool_images = ToolImageFilter()
    conversation = Conversation(request, tool_images)
    num_images = len(conversation.images())
    if num_images <= max_images:
        return conversation
    return Conversation(request, tool_images.fitted(num_images, max_images))


def _is_callable(tool: JsonObject) -> bool:
    """Anthropic's own tools, such as web search, have no schema, and are not shown to the model."""
    is_custom = tool.get("type", str) in (None, "custom")
    return is_custom and "direct" in (tool.get("allowed_callers", list) or ["direct"])


def _chat_tool(tool: JsonObject) -> Json:
    description = tool.get("description", str) or ""
    for example in tool.get("input_examples", list) or ():
        description += f"\nExample input: {json.dumps(example, ensure_ascii=False)}"
    function: Json = {
        "name": tool.require("name", str),
        "description": description,
        "parameters": tool.require("input_schema", dict),
    }
    if tool.get("strict", bool):
        function["strict"] = True
    return {"type": "function", "function": function}


def _tool_choice_fields(tool_choice: JsonObject) -> Json:
    kind = tool_choice.choice("type", *_CHAT_TOOL_CHOICES, "tool", default="auto")
    fields: Json = {"tool_choice": _CHAT_TOOL_CHOICES.get(kind)}
    if kind == "tool":
        function = {"name": tool_choice.require("name", str)}
        fields["tool_choice"] = {"type": "function", "function": function}
    if tool_choice.get("disable_parallel_tool_use", bool):
        fields["parallel_tool_calls"] = False
    return fields


def _thinking_fields(request: JsonObject, effort: str | None) -> Json:
    """Without `thinking`, the template decides. `chat_template_kwargs` overrides it."""
    thinking = request.child("thinking")
    fields: Json = {"reasoning_effort": effort} if effort else {}
    if not thinking.fields:
        return fields

    kind = thinking.choice("type", "enabled", "adaptive", "disabled")
    if kind == "enabled":
        budget = thinking.fields.get("budget_tokens")
        fields["thinking_token_budget"] = check_integer("thinking.budget_tokens", budget, low=0)
    elif kind == "disabled":
        # Some templates have no switch, and to others an effort is the switch.
        fields = {"thinking_token_budget": 0}
    if thinking.get("display", str) == "omitted":
        fields["include_reasoning"] = False
    template_kwargs = request.child("chat_template_kwargs").fields
    fields["chat_template_kwargs"] = {"enable_thinking": kind != "disabled"} | template_kwargs
    return fields


def _format_fields(request: JsonObject) -> Json:
    output_format = request.child("output_config").child("format")
    if not output_format.fields:
        output_format = request.child("output_format")  # its name while in beta
    if not output_format.fields:
        return {}
    output_format.choice("type", "json_schema")
    json_schema = {"schema": output_format.require("schema", dict)}
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}
