"""Turns completion and chat requests into engine requests, for every API and for `run-batch`.

An API other than OpenAI's first translates its request into a `ChatCompletionRequest`.
"""

from collections.abc import Sequence
from typing import Any

from manyrail.frontend.chat import ChatOptions, ChatProcessor, RenderedPrompt
from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.multimodal import PreparedImage
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.params import PromptDict
from manyrail.frontend.pooling.tasks import require_task
from manyrail.frontend.validation.fields import check_integer, check_token_ids
from manyrail.sdk.errors import RequestError
from manyrail.sdk.step import GRAMMAR_FAILED, NO_TOKEN_LEFT
from manyrail.server.context import RequestContext
from manyrail.server.errors import ApiError
from manyrail.server.protocol import (
    ROUTES_BY_TASK,
    ChatCompletionRequest,
    ChatFields,
    CompletionRequest,
    GenerationRequest,
)
from manyrail.server.served_models import ServedModels
from manyrail.server.settings import ServerSettings
from manyrail.server.structured_output import parse_structured_output
from manyrail.text.chat.effort import with_nearest_effort
from manyrail.text.chat.image_parts import ImagePart, find_image_parts
from manyrail.text.control_tokens import ChatPrompt

_DEFAULT_COMPLETION_MAX_TOKENS = 16


class GenerationProcessor:
    """Validates and tokenizes requests. It blocks meanwhile, so call it off the event loop."""

    def __init__(
        self, client: EngineClient, settings: ServerSettings, models: ServedModels
    ) -> None:
        self.models = models
        self._client = client
        self._settings = settings
        self._model_metadata = client.model_metadata
        self._input_processor = client.input_processor
        self._prompt_tokenizer = client.input_processor.prompt_tokenizer
        self._chat_processor = ChatProcessor(
            client.settings, self._model_metadata, client.plugins, self._input_processor
        )

    @property
    def max_model_len(self) -> int:
        return self._client.info.max_model_len

    @property
    def max_images(self) -> int:
        takes_images = self._input_processor.multimodal.takes_images
        return self._client.settings.max_images if takes_images else 0

    def check_can_generate(self) -> None:
        """Raises if the model pools, and names the right route."""
        require_task(self._model_metadata.model_config, "generate", ROUTES_BY_TASK)

    def find_images(self, body: ChatFields) -> list[ImagePart]:
        """Returns a chat's images, which must be loaded before it is processed."""
        self.models.resolve_name(body.model)  # nothing is fetched for a plainly wrong request
        return find_image_parts(body.messages)

    def process_completion(
        self, body: CompletionRequest, context: RequestContext
    ) -> list[RequestState]:
        """Returns a state for each of the request's prompts."""
        sampling_kwargs = body.sampling_kwargs()
        if body.echo and body.logprobs is not None:
            self._check_num_logprobs("logprobs", body.logprobs)
            sampling_kwargs["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        default_max_tokens = self._default_max_tokens(body, _DEFAULT_COMPLETION_MAX_TOKENS)
        max_tokens = self._cap_max_tokens(sampling_kwargs.get("max_tokens", default_max_tokens))
        sampling_kwargs["max_tokens"] = max_tokens

        raw_prompts = _as_prompt_list(body.prompt)
        self._check_num_sequences(len(raw_prompts), body)
        truncate_to = self._prompt_tokenizer.resolve_truncation(
            body.truncate_prompt_tokens, max_tokens
        )
        prompts = [self._tokenize_prompt(prompt, body, truncate_to) for prompt in raw_prompts]
        if body.echo:
            self._model_metadata.require_tokenizer("echo")

        return self._build_requests(body, prompts, sampling_kwargs, context)

    def process_chat(
        self, body: ChatCompletionRequest, context: RequestContext, images: Sequence[PreparedImage]
    ) -> RequestState:
        """Raises `ContextLengthError` if the conversation is too long."""
        sampling_kwargs = body.sampling_kwargs()
        if body.echo:
            raise RequestError("echo is not supported for chat", "echo")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        num_top_logprobs = body.top_logprobs or 0
        self._check_num_logprobs("top_logprobs", num_top_logprobs)
        sampling_kwargs["logprobs"] = num_top_logprobs if body.logprobs else None
        default_max_tokens = self._default_max_tokens(body, route_default=None)
        max_tokens = self._cap_max_tokens(sampling_kwargs.get("max_tokens", default_max_tokens))
        sampling_kwargs["max_tokens"] = max_tokens

        self._check_num_sequences(1, body)
        rendered = self._render_chat(body, images)
        truncate_to = self._prompt_tokenizer.resolve_truncation(
            body.truncate_prompt_tokens, max_tokens
        )
        prompt = self._tokenize_prompt(rendered.prompt, body, truncate_to, param="messages")

        return self._build_requests(body, [prompt], sampling_kwargs, context, rendered)[0]

    def tokenize_chat(self, body: ChatFields, images: Sequence[PreparedImage]) -> list[int]:
        """Returns the token ids of a conversation, even one that is longer than the context."""
        prompt = self._render_chat(body, images).prompt
        return self._prompt_tokenizer.encode(prompt, body.add_special_tokens)

    def _build_requests(
        self,
        body: GenerationRequest,
        prompts: list[PromptDict],
        sampling_kwargs: dict[str, Any],
        context: RequestContext,
        rendered_chat: RenderedPrompt | None = None,
    ) -> list[RequestState]:
        """Runs tokenized prompts through the input processor. A chat has exactly one prompt."""
        structured_output = parse_structured_output(body)
        params = self._input_processor.make_sampling_params(
            **sampling_kwargs, structured_outputs=structured_output.params
        )
        cache_salt = context.cache_salt(body.cache_salt)
        for prompt in prompts:
            prompt["cache_salt"] = cache_salt
        lora_request = self.models.lora_request(body.model)

        with structured_output.report_errors_under_request_field():
            if rendered_chat is None:
                request_states = self._input_processor.process_batch(
                    prompts, params, body.priority, lora_request
                )
            else:
                state = self._chat_processor.process_inputs(
                    rendered_chat, prompts[0], params, body.priority, lora_request
                )
                request_states = [state]

        num_logprobs = sum(map(_max_num_logprobs, request_states))
        if num_logprobs > self._settings.max_reply_logprobs:
            raise RequestError(
                f"the reply could hold {num_logprobs} logprobs; the limit is "
                f"{self._settings.max_reply_logprobs}, so lower max_tokens, n or the logprobs",
                "logprobs",
            )
        return request_states

    def _render_chat(self, body: ChatFields, images: Sequence[PreparedImage]) -> RenderedPrompt:
        template = self._model_metadata.get_chat_template()
        template_kwargs = body.merged_template_kwargs()
        if body.reasoning_effort and "reasoning_effort" not in body.chat_template_kwargs:
            template_kwargs = with_nearest_effort(template, template_kwargs)
        options = ChatOptions(
            template=template,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            separates_reasoning=body.separates_reasoning,
            chat_template_kwargs=template_kwargs,
        )
        return self._chat_processor.render(body.messages, options, images)

    def _tokenize_prompt(
        self,
        prompt: object,
        body: CompletionRequest | ChatCompletionRequest,
        truncate_to: int | None,
        param: str = "prompt",
    ) -> PromptDict:
        """Tokenizes text or validates token ids, keeping the last `truncate_to` tokens."""
        if isinstance(prompt, str | ChatPrompt):
            return self._prompt_tokenizer.tokenize_prompt(
                prompt, body.add_special_tokens, param, truncate_to
            )
        token_ids = check_token_ids(param, prompt, self._model_metadata.model_config.vocab_size)
        if truncate_to is not None:
            token_ids = token_ids[-truncate_to:]
        return {"prompt_token_ids": token_ids}

    def _default_max_tokens(self, body: GenerationRequest, route_default: int | None) -> int | None:
        """Returns the generation config's value or else the route's, raised to `min_tokens`."""
        max_tokens: int | None = self._model_metadata.sampling_defaults.get(
            "max_tokens", route_default
        )
        if max_tokens is None:
            return None
        return max(max_tokens, body.min_tokens or 0)

    def _cap_max_tokens(self, max_tokens: int | None) -> int | None:
        """The operator's `max_new_tokens` is a limit, where the checkpoint's is only a default."""
        overrides = self._client.settings.override_generation_config or {}
        limits = [max_tokens, overrides.get("max_new_tokens")]
        return min((limit for limit in limits if limit is not None), default=None)

    def _check_num_logprobs(self, name: str, num_logprobs: int) -> None:
        """Checks a logprobs count here, so that the error names the field that the user sent."""
        check_integer(name, num_logprobs, 0, self._client.settings.max_logprobs)

    def _check_num_sequences(self, num_prompts: int, body: GenerationRequest) -> None:
        """Rejects, with a 400 and not a 429, a request that even an idle server cannot hold."""
        n = min(body.n or 1, self._client.settings.max_n)  # a larger n gets its own error later
        num_sequences = num_prompts * n
        capacity = self._settings.capacity(self._client.info.max_num_seqs)
        if num_sequences > capacity:
            raise RequestError(
                f"prompts times n is {num_sequences}, but the server holds {capacity} sequences",
                "n" if num_prompts == 1 else "prompt",
            )


def _as_prompt_list(prompt: object) -> list[Any]:
    """Returns the prompts in a `prompt` field: a string, token ids, or a list of either."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]


def _max_num_logprobs(state: RequestState) -> int:
    """Returns the most logprobs that the response to one prompt could hold."""
    params = state.params
    request = state.requests[0]
    num_per_choice = 0
    if params.prompt_logprobs is not None:
        num_per_choice += (params.prompt_logprobs + 1) * len(request.prompt_token_ids)
    if params.logprobs is not None:
        num_per_choice += (params.logprobs + 1) * request.max_tokens
    return params.n * num_per_choice


def raise_if_failed(state: RequestState) -> None:
    """For an API with one reply, and no finish reason for one that has failed or been aborted."""
    completion = state.replies[0].completion
    if completion.finish_reason == "error":
        raise generation_error(state, str(completion.stop_reason))
    if completion.finish_reason == "abort":
        raise ApiError(503, "the request was aborted")


def generation_error(state: RequestState, reason: str) -> ApiError:
    """Returns the error for a completion that has failed.

    It is a 400 if the request's own constraints are the cause: clients retry a 500, in vain.
    """
    spec = state.requests[0].sampling
    masks_may_conflict = spec.grammar and (spec.allowed_token_ids or spec.bad_token_sequences)
    if reason == NO_TOKEN_LEFT and masks_may_conflict:
        return ApiError(400, "allowed_token_ids or bad_words left the grammar no token")
    return ApiError(400 if reason.startswith(GRAMMAR_FAILED) else 500, reason)
