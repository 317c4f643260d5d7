"""The handlers of the OpenAI-compatible API, shared by the HTTP server and `run-batch`."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any, Protocol

from manyrail.frontend.chat import ChatOptions, ChatProcessor, RenderedPrompt
from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.multimodal import PreparedImage
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.params import LoRARequest, PromptDict
from manyrail.frontend.pooling.tasks import require_task
from manyrail.frontend.validation.fields import check_cache_salt, check_integer, check_token_ids
from manyrail.sdk.errors import ManyrailError, RequestError, SettingsError
from manyrail.server.chat_response import ChatResponseBuilder
from manyrail.server.completion_response import CompletionResponseBuilder
from manyrail.server.errors import ApiError
from manyrail.server.protocol import (
    ROUTES_BY_TASK,
    ChatCompletionRequest,
    ChatFields,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from manyrail.server.response import ResponseBuilder
from manyrail.server.settings import ServerSettings
from manyrail.server.structured_output import parse_structured_output
from manyrail.text.chat.image_parts import ImagePart, find_image_parts
from manyrail.text.control_tokens import ChatPrompt

_DEFAULT_COMPLETION_MAX_TOKENS = 16
_ROUTES_WITH_IMAGES = ("/v1/chat/completions", "/tokenize")


class GenerationHandler(Protocol):
    """Turns a request's parsed JSON into engine requests, and returns their response builder.

    Requests with different `tenant` values share no prefix cache blocks.
    """

    def __call__(self, request_json: object, tenant: int | None = None) -> ResponseBuilder[Any]: ...


class OpenAIServing:
    """Validates and tokenizes API requests. The caller submits the results to the engine.

    The handlers block while they tokenize, so call them off the event loop.
    """

    def __init__(self, client: EngineClient, settings: ServerSettings) -> None:
        self._client = client
        self._settings = settings
        self._model_metadata = client.model_metadata
        self._input_processor = client.input_processor
        self._chat_processor = ChatProcessor(
            client.settings, self._model_metadata, client.plugins, self._input_processor
        )
        self._model_names = settings.model_names()
        self._lora_requests = self._validate_lora_modules()
        self._created_time = int(time.time())
        self.routes: dict[str, GenerationHandler] = {
            "/v1/completions": self.create_completion,
            "/v1/chat/completions": self.create_chat_completion,
        }

    def find_images(self, path: str, request_json: object) -> list[ImagePart]:
        """Returns a request's images. The caller loads them, and gives its handler `images`."""
        if path not in _ROUTES_WITH_IMAGES or not isinstance(request_json, dict):
            return []
        if self._model_metadata.model_config.pooling:  # the handler has the better error
            return []
        parts = find_image_parts(request_json.get("messages"))
        if parts:  # nothing is fetched for a request that is plainly wrong
            self.resolve_model_name(ChatFields.from_json(request_json).model)
        return parts

    def create_completion(
        self, request_json: object, tenant: int | None = None
    ) -> CompletionResponseBuilder:
        """Handles `/v1/completions`."""
        require_task(self._model_metadata.model_config, "generate", ROUTES_BY_TASK)
        body = CompletionRequest.from_json(request_json)
        model_name = self.resolve_model_name(body.model)

        sampling_kwargs = body.sampling_kwargs()
        if body.echo and body.logprobs is not None:
            self._check_num_logprobs("logprobs", body.logprobs)
            sampling_kwargs["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        default_max_tokens = self._default_max_tokens(body, _DEFAULT_COMPLETION_MAX_TOKENS)
        max_tokens = sampling_kwargs.setdefault("max_tokens", default_max_tokens)

        raw_prompts = _as_prompt_list(body.prompt)
        self._check_num_sequences(len(raw_prompts), body)
        truncate_to = self._resolve_truncation(body.truncate_prompt_tokens, max_tokens)
        prompts = [self._tokenize_prompt(prompt, body, truncate_to) for prompt in raw_prompts]
        if body.echo:
            self._model_metadata.require_tokenizer("echo")

        request_states = self._build_requests(body, prompts, sampling_kwargs, tenant)
        return CompletionResponseBuilder(
            body, model_name, request_states, self._model_metadata.tokenizer
        )

    def create_chat_completion(
        self, request_json: object, tenant: int | None = None, images: Sequence[PreparedImage] = ()
    ) -> ChatResponseBuilder:
        """Handles `/v1/chat/completions`."""
        require_task(self._model_metadata.model_config, "generate", ROUTES_BY_TASK)
        body = ChatCompletionRequest.from_json(request_json)
        model_name = self.resolve_model_name(body.model)

        sampling_kwargs = body.sampling_kwargs()
        if body.echo:
            raise RequestError("echo is not supported for chat", "echo")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        num_top_logprobs = body.top_logprobs or 0
        self._check_num_logprobs("top_logprobs", num_top_logprobs)
        sampling_kwargs["logprobs"] = num_top_logprobs if body.logprobs else None
        default_max_tokens = self._default_max_tokens(body, route_default=None)
        max_tokens = sampling_kwargs.setdefault("max_tokens", default_max_tokens)

        self._check_num_sequences(1, body)
        rendered = self._render_chat(body, images)
        truncate_to = self._resolve_truncation(body.truncate_prompt_tokens, max_tokens)
        prompt = self._tokenize_prompt(rendered.prompt, body, truncate_to, param="messages")

        request_states = self._build_requests(body, [prompt], sampling_kwargs, tenant, rendered)
        return ChatResponseBuilder(body, model_name, request_states, self._model_metadata.tokenizer)

    def tokenize(
        self, request_json: object, images: Sequence[PreparedImage] = ()
    ) -> dict[str, Any]:
        """Handles `/tokenize`."""
        body = TokenizeRequest.from_json(request_json)
        self.resolve_model_name(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages", "prompt")

        is_chat = body.prompt is None
        prompt = self._render_chat(body, images).prompt if is_chat else body.prompt
        if "add_special_tokens" in body.model_fields_set:
            add_special_tokens = body.add_special_tokens
        else:
            add_special_tokens = not is_chat  # a chat template writes its own
        token_ids = self._input_processor.prompt_tokenizer.encode(prompt, add_special_tokens)
        return {
            "count": len(token_ids),
            "max_model_len": self._client.info.max_model_len,
            "tokens": token_ids,
            "token_strs": self._ids_to_tokens(token_ids) if body.return_token_strs else None,
        }

    def detokenize(self, request_json: object) -> dict[str, Any]:
        """Handles `/detokenize`."""
        body = DetokenizeRequest.from_json(request_json)
        self.resolve_model_name(body.model)
        tokenizer = self._model_metadata.require_tokenizer("tokens")
        token_ids = self._check_token_ids("tokens", body.tokens)
        return {"prompt": tokenizer.decode(token_ids)}

    def model_cards(self) -> list[dict[str, Any]]:
        """Returns the entries of `/v1/models`: each served name, then each LoRA adapter."""
        common_fields = {
            "object": "model",
            "created": self._created_time,
            "owned_by": "manyrail",
            "max_model_len": self._client.info.max_model_len,
        }
        served_names = self._settings.served_model_name
        cards = [
            {"id": name, "root": self._client.settings.model, "parent": None, **common_fields}
            for name in served_names
        ]
        for lora in self._settings.lora_modules:
            parent = lora.base_model_name or served_names[0]
            cards.append({"id": lora.name, "root": lora.path, "parent": parent, **common_fields})
        return cards

    def resolve_model_name(self, name: str | None) -> str:
        """Returns `name`, or the default name if none is given. Raises a 404 if it is unknown."""
        if not name:
            return self._model_names[0]
        if name not in self._model_names:
            served = ", ".join(self._model_names)
            raise ApiError(404, f"the model {name!r:.200} does not exist; try {served}", "model")
        return name

    def _build_requests(
        self,
        body: GenerationRequest,
        prompts: list[PromptDict],
        sampling_kwargs: dict[str, Any],
        tenant: int | None,
        rendered_chat: RenderedPrompt | None = None,
    ) -> list[RequestState]:
        """Runs tokenized prompts through the input processor. A chat has exactly one prompt."""
        structured_output = parse_structured_output(body)
        params = self._input_processor.make_sampling_params(
            **sampling_kwargs, structured_outputs=structured_output.params
        )
        cache_salt = tenant_cache_salt(body.cache_salt, tenant)
        for prompt in prompts:
            prompt["cache_salt"] = cache_salt
        lora_request = self._lora_requests.get(body.model or "")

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
        options = ChatOptions(
            template=self._model_metadata.get_chat_template(),
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=body.merged_template_kwargs(),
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
            return self._input_processor.prompt_tokenizer.tokenize_prompt(
                prompt, body.add_special_tokens, param, truncate_to
            )
        token_ids = self._check_token_ids(param, prompt)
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

    def _resolve_truncation(
        self, truncate_prompt_tokens: int | None, max_tokens: int | None
    ) -> int | None:
        """Returns how many prompt tokens to keep. -1 asks for as many as fit beside the output."""
        if truncate_prompt_tokens is None:
            return None
        if truncate_prompt_tokens != -1:
            return check_integer("truncate_prompt_tokens", truncate_prompt_tokens, low=1)
        max_model_len = self._client.info.max_model_len
        if max_tokens is None or max_tokens >= max_model_len:
            return max_model_len - 1  # the output has no limit, so reserve only one token for it
        return max_model_len - max_tokens

    def _ids_to_tokens(self, token_ids: list[int]) -> list[str | None]:
        backend = self._model_metadata.require_tokenizer("prompt").backend
        token_by_id = {token_id: backend.id_to_token(token_id) for token_id in set(token_ids)}
        return [token_by_id[token_id] for token_id in token_ids]

    def _check_token_ids(self, name: str, values: object) -> list[int]:
        return check_token_ids(name, values, self._model_metadata.model_config.vocab_size)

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

    def _validate_lora_modules(self) -> dict[str, LoRARequest]:
        """Validates the adapters of `--lora-modules`, and returns their requests by name."""
        lora_requests = {}
        for lora_int_id, module in enumerate(self._settings.lora_modules, start=1):
            lora_request = LoRARequest(module.name, lora_int_id, module.path)
            try:
                self._input_processor.validate_lora_request(lora_request)
            except ManyrailError as error:
                raise SettingsError(f"lora_modules: {error}") from None
            lora_requests[module.name] = lora_request
        return lora_requests


def _as_prompt_list(prompt: object) -> list[Any]:
    """Returns the prompts in a `prompt` field: a string, token ids, or a list of either."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]


def tenant_cache_salt(cache_salt: str | None, tenant: int | None) -> str | None:
    """Hashes the tenant into the salt, so that no salt can reach another tenant's cache."""
    if tenant is None:
        return cache_salt
    scoped_salt = f"{tenant}:{check_cache_salt(cache_salt)}"
    return hashlib.sha256(scoped_salt.encode()).hexdigest()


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
