"""Chat requests, for both `LLM` and the server: templates, tool calling and reasoning."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from manyrail.config.engine import EngineSettings
from manyrail.discovery import Plugins
from manyrail.frontend.cache_breakpoints import count_turns_after_query
from manyrail.frontend.input_processor import InputProcessor
from manyrail.frontend.multimodal import PreparedImage
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.params import PromptDict, SamplingParams, StructuredOutputsParams
from manyrail.frontend.validation.fields import raise_invalid
from manyrail.frontend.validation.parsers import check_parsers
from manyrail.frontend.validation.structured_output import error_under_field
from manyrail.frontend.validation.thinking_budget import ReplyReasoning
from manyrail.frontend.validation.tool_grammars import ToolGrammarChecker, enforce_where_possible
from manyrail.sdk.errors import RequestError
from manyrail.text.chat.control_token_filter import ChatInputs, ControlTokenFilter
from manyrail.text.chat.image_parts import has_images, image_markers, without_markers
from manyrail.text.chat.messages import ChatMessages, Message
from manyrail.text.chat.template import ChatTemplate, sanitize_template_kwargs, sanitize_tools
from manyrail.text.control_tokens import ChatPrompt
from manyrail.text.model_metadata import ModelMetadata
from manyrail.text.tools import prompt_fallback
from manyrail.text.tools.detection import detect_formats
from manyrail.text.tools.grammar_builder import UnsupportedSyntaxError
from manyrail.text.tools.input_grammar import InputLimits
from manyrail.text.tools.model_formats import ModelFormats
from manyrail.text.tools.parsers import ALL_TOOL_PARSERS
from manyrail.text.tools.reasoning import THINK
from manyrail.text.tools.reply_format import ReplyFormat
from manyrail.text.tools.response_grammar import build_response_grammar
from manyrail.text.tools.syntaxes.json_objects import BareJsonToolParser
from manyrail.text.tools.tool_choice import Tool, ToolChoice, as_function_tools, read_tool_choice


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The options for rendering a conversation, as the user gave them."""

    template: ChatTemplate
    tools: Sequence[Tool] | None
    tool_choice: object
    """With None, `tools` only go to the template, and tool calls stay unparsed in the text."""
    parallel_tool_calls: object = True
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None
    separates_reasoning: bool = False
    """Whether `<think>` is split off even if no `reasoning_parser` is set."""


@dataclass(frozen=True)
class RenderedPrompt:
    """A rendered conversation, and what decides how its replies are parsed."""

    prompt: ChatPrompt
    tool_choice: ToolChoice
    model_formats: ModelFormats
    continued_message: str | None
    """The final message's content, under `continue_final_message`."""
    num_turns_after_query: int
    images: Sequence[PreparedImage]


class ChatProcessor:
    """Turns a conversation into a request whose output is parsed for reasoning and tool calls.

    Call `render`, tokenize the result, then call `process_inputs`.
    """

    def __init__(
        self,
        settings: EngineSettings,
        model_metadata: ModelMetadata,
        plugins: Plugins,
        input_processor: InputProcessor,
    ) -> None:
        self._settings = settings
        self._model_metadata = model_metadata
        self._input_processor = input_processor
        self._named_tool_parser = check_parsers(settings, plugins)
        self._get_model_formats = functools.lru_cache(maxsize=4)(self._find_model_formats)
        self._get_control_token_filter = functools.lru_cache(maxsize=4)(
            self._create_control_token_filter
        )

    def render(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        images: Sequence[PreparedImage] = (),
    ) -> RenderedPrompt:
        """Validates the messages and tools, and applies the chat template.

        `images` are those of the messages' image parts, from an `ImageLoader`.
        """
        conversation = options.template.normalize(messages)
        assert len(images) == len(image_markers(conversation)), "the images must be loaded first"
        inputs = ChatInputs(
            conversation,
            as_function_tools(sanitize_tools(options.tools)),
            sanitize_template_kwargs(options.chat_template_kwargs),
        )
        if options.tool_choice is None:
            tool_choice = ToolChoice("none", {})
        else:
            tool_choice = read_tool_choice(
                options.tools, options.tool_choice, options.parallel_tool_calls
            )

        formats = self._get_model_formats(options.template.source)
        formats = replace(formats, separates_reasoning=options.separates_reasoning)

        def apply_template(chat_inputs: ChatInputs) -> str:
            return _apply_template(chat_inputs, tool_choice, options, formats)

        # The filter keeps special tokens that a user typed from being tokenized as special.
        control_token_filter = self._get_control_token_filter(options.template.source)
        prompt = control_token_filter.render(inputs, apply_template)
        if images:
            prompt = self._write_out_images(prompt, conversation, images)
        is_continued = options.continue_final_message
        continued = without_markers(conversation[-1]["content"]) if is_continued else None
        ended = conversation[:-1] if is_continued else conversation
        num_turns = count_turns_after_query(ended)
        return RenderedPrompt(prompt, tool_choice, formats, continued, num_turns, images)

    def process_inputs(
        self,
        rendered: RenderedPrompt,
        prompt: PromptDict,
        params: SamplingParams | None,
        priority: object,
        lora_request: object,
    ) -> RequestState:
        """Builds the request for `prompt`, the tokenized form of `rendered`.

        Beyond what `InputProcessor` does, it adds the grammar and the output parser that tool
        calls and reasoning need.
        """
        if params is None:
            params = self._input_processor.make_sampling_params()
        if not isinstance(params, SamplingParams):
            raise_invalid("sampling_params", "a SamplingParams", params)
        reply_format = rendered.model_formats.reply_format(
            rendered.tool_choice, rendered.prompt.text, rendered.continued_message
        )
        build_request = functools.partial(
            self._input_processor.process_inputs,
            priority=priority,
            lora_request=lora_request,
            num_turns_after_query=rendered.num_turns_after_query,
            chat_images=rendered.images,
            chat_reasoning=_reply_reasoning(rendered, reply_format, params),
        )
        if reply_format.tool_parser is None and reply_format.reasoning is None:
            return build_request(prompt, params)
        if reply_format.tool_parser and params.detokenize is False:
            raise RequestError("tool calls need detokenize to be true", "detokenize")

        # Validate the user's own grammar first, so that its errors are not blamed on the tools.
        if params.structured_outputs is not None:
            self._input_processor.validate_params(params)
        if params.structured_outputs or rendered.tool_choice.strict_names:
            reply_format = self._with_other_schemas(reply_format, params.structured_outputs)
        reply_format, grammar = self._build_grammar(reply_format, params.structured_outputs)
        params = replace(self._with_stop_markers(params, reply_format), structured_outputs=grammar)
        try:
            state = build_request(prompt, params)
        except RequestError as error:
            if reply_format.tool_parser is None:
                raise
            if "JSON schema" in str(error):
                self._validate_each_tool(rendered.tool_choice)
            raise error_under_field(error, "tools") from None

        make_parser = functools.partial(reply_format.create_parser, has_grammar=grammar is not None)
        state.use_output_parser(make_parser, self._token_ids(reply_format.markers).values())
        return state

    def _write_out_images(
        self, prompt: ChatPrompt, conversation: ChatMessages, images: Sequence[PreparedImage]
    ) -> ChatPrompt:
        placeholder = self._input_processor.multimodal.placeholder
        num_placeholders = prompt.count(placeholder)
        if num_placeholders != len(images):
            places = ", ".join(
                f"messages[{index}] (role {message['role']!r:.40})"
                for index, message in enumerate(conversation)
                if has_images(message["content"])
            )
            raise RequestError(
                f"the chat template has a place for {num_placeholders} of the {len(images)} "
                f"images in {places}",
                "messages",
            )
        return prompt.with_images(placeholder, [image.text for image in images])

    def _find_model_formats(self, template_source: str) -> ModelFormats:
        template = self._model_metadata.new_chat_template(template_source)
        detected = detect_formats(template, self._model_metadata.response_template)
        return ModelFormats(self._named_tool_parser, self._settings.reasoning_parser, detected)

    def _create_control_token_filter(self, template_source: str) -> ControlTokenFilter:
        tokenizer = self._model_metadata.require_tokenizer("messages")
        markers = list(THINK.markers)
        for tool_parser in [*ALL_TOOL_PARSERS, self._named_tool_parser or BareJsonToolParser]:
            markers += tool_parser.markers
        template = self._model_metadata.new_chat_template(template_source)
        return ControlTokenFilter(template, tokenizer, markers)

    def _with_other_schemas(
        self, reply_format: ReplyFormat, structured_outputs: StructuredOutputsParams | None
    ) -> ReplyFormat:
        """Holds a reply that has to follow one schema to those of all its tools, where it can."""

        def compiles(tool_choice: ToolChoice) -> bool:
            candidate = replace(reply_format, tool_choice=tool_choice)
            try:
                _, grammar = self._build_grammar(candidate, structured_outputs)
                params = SamplingParams(structured_outputs=grammar)
                self._input_processor.check_structured_outputs(params)
            except RequestError:
                return False
            return True

        timeout = self._settings.grammar_timeout
        tool_choice = enforce_where_possible(reply_format.tool_choice, compiles, timeout)
        return replace(reply_format, tool_choice=tool_choice)

    def _build_grammar(
        self, reply_format: ReplyFormat, structured_outputs: StructuredOutputsParams | None
    ) -> tuple[ReplyFormat, StructuredOutputsParams | None]:
        """Returns the format that the replies will have, and the grammar for it, if any."""
        marker_ids = self._token_ids(reply_format.markers)
        limits = InputLimits(self._settings.max_grammar_length, self._tool_checker().check_input)
        try:
            grammar = build_response_grammar(reply_format, structured_outputs, marker_ids, limits)
        except UnsupportedSyntaxError as error:
            if not reply_format.tool_choice.is_forced:
                message = f"the model's syntax of tool calls cannot be enforced here: {error}"
                raise RequestError(message, "tools") from None
            # JSON can write any call, and the grammar leaves the model no other choice.
            as_json = replace(reply_format, tool_parser=BareJsonToolParser)
            return self._build_grammar(as_json, structured_outputs)
        return reply_format, grammar

    def _with_stop_markers(
        self, params: SamplingParams, reply_format: ReplyFormat
    ) -> SamplingParams:
        """Adds the tokens that end a reply in this format, if the checkpoint has left any out."""
        given = [] if params.stop_token_ids is None else params.stop_token_ids
        if (
            reply_format.reasoning is None
            or params.ignore_eos
            or not isinstance(given, list | tuple)
        ):
            return params
        stop_ids = set(self._token_ids(reply_format.reasoning.stop_markers).values())
        missing = sorted(stop_ids - self._model_metadata.eos_token_ids)
        return replace(params, stop_token_ids=[*given, *missing]) if missing else params

    def _token_ids(self, markers: Sequence[str]) -> dict[str, int]:
        """Returns the ids of those markers (`<think>`, `<tool_call>`) that are single tokens."""
        tokenizer = self._model_metadata.require_tokenizer("messages")
        marker_ids = {}
        for marker in markers:
            token_id = tokenizer.backend.token_to_id(marker)
            if token_id is not None:
                marker_ids[marker] = token_id
        return marker_ids

    def _validate_each_tool(self, tool_choice: ToolChoice) -> None:
        """Compiles each tool's schema separately, so that the error names the tool at fault."""
        checker = self._tool_checker()
        for name, constraint in tool_choice.constraints.items():
            if isinstance(constraint, Mapping):
                checker.check(name, StructuredOutputsParams(json=dict(constraint)))

    def _tool_checker(self) -> ToolGrammarChecker:
        validator = self._input_processor.check_structured_outputs
        return ToolGrammarChecker(validator, self._settings.grammar_timeout)


def _reply_reasoning(
    rendered: RenderedPrompt, reply_format: ReplyFormat, params: SamplingParams
) -> ReplyReasoning:
    """Returns how the replies reason, even if that is left in their content."""
    if reply_format.reasoning:
        return ReplyReasoning(reply_format.reasoning, reply_format.starts_in_reasoning)
    reasoning = rendered.model_formats.reasoning or rendered.model_formats.detected.reasoning
    # These grammars leave room for reasoning only if it is split off.
    if reasoning is None or rendered.tool_choice.is_forced or params.structured_outputs:
        return ReplyReasoning(None)
    state = reasoning.state_after(rendered.prompt.text, rendered.continued_message)
    return ReplyReasoning(None if state == "closed" else reasoning, is_open=state == "open")


def _apply_template(
    inputs: ChatInputs, tool_choice: ToolChoice, options: ChatOptions, formats: ModelFormats
) -> str:
    """Returns the prompt's text.

    Tools and earlier tool calls that the template cannot render are written into the
    messages' content instead.
    """
    template = options.template
    supports_tools = bool(inputs.tools) and template.supports_tools(inputs.template_kwargs)
    # Some templates can write calls, and leave the list of tools to the system message.
    learned_parser = formats.detected.tool_parser
    if tool_choice.mode == "auto" and not (supports_tools or learned_parser):
        raise RequestError(
            'tool_choice cannot be "auto": the chat template has no place for tools, so the '
            'model was not taught when to call one; "required" and a named tool still work',
            "tool_choice",
        )
    has_tool_choice = options.tool_choice is not None

    def render(messages: ChatMessages) -> str:
        tools = inputs.tools
        if tools and has_tool_choice and not supports_tools:
            example = learned_parser.example if learned_parser else None
            messages = prompt_fallback.describe_tools(messages, tools, tool_choice, example)
            tools = None
        return template.render(
            messages,
            tools=tools,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            template_kwargs=inputs.template_kwargs,
        )

    messages = inputs.messages
    if not any("tool_calls" in message or message["role"] == "tool" for message in messages):
        return render(messages)
    if not has_tool_choice or template.supports_tool_calls(supports_tools, inputs.template_kwargs):
        # An error that has nothing to do with the tool calls is raised again below.
        with contextlib.suppress(RequestError):
            return render(messages)

    delimiters = formats.tool_parser.layout if formats.tool_parser else None
    rewritten = prompt_fallback.inline_tool_calls(messages, delimiters or BareJsonToolParser.layout)
    must_answer_in_text = tool_choice.mode == "none" and messages[-1]["role"] == "tool"
    if must_answer_in_text and options.add_generation_prompt:
        rewritten = prompt_fallback.request_text_answer(rewritten)
    return render(rewritten)
