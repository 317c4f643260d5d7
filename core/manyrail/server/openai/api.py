"""The routes of completions, chat completions and models, and vLLM's two for the tokenizer."""

from collections.abc import Mapping, Sequence

from fastapi import APIRouter, Response

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.multimodal import PreparedImage
from manyrail.frontend.validation.fields import check_token_ids
from manyrail.sdk.errors import RequestError
from manyrail.server.api import ApiProtocol, Json, ParsedRequest, RequestParser, ResponseBuilder
from manyrail.server.context import RequestContext
from manyrail.server.generation import GenerationProcessor
from manyrail.server.openai.chat_response import ChatResponseBuilder
from manyrail.server.openai.completion_response import CompletionResponseBuilder
from manyrail.server.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from manyrail.server.structured_output import may_need_grammar
from manyrail.server.transport import json_response


class OpenAIApi(ApiProtocol):
    """The default API: any path that no other API claims has its errors."""

    path_prefix = "/"

    def __init__(self, client: EngineClient, processor: GenerationProcessor) -> None:
        self._processor = processor
        self._models = processor.models
        self._model_metadata = client.model_metadata
        self._prompt_tokenizer = client.input_processor.prompt_tokenizer

    def generation_routes(self) -> Mapping[str, RequestParser[ResponseBuilder]]:
        return {"/v1/completions": self.parse_completion, "/v1/chat/completions": self.parse_chat}

    def json_routes(self) -> Mapping[str, RequestParser[Json]]:
        return {"/tokenize": self.parse_tokenize, "/detokenize": self.parse_detokenize}

    def router(self) -> APIRouter:
        router = APIRouter()

        @router.get("/v1/models")
        async def list_models() -> Response:
            # Codex fails to read a list without `models`. An entry there would have to replace its
            # system prompt, whereas for a model that is not listed it keeps its own.
            return json_response({"object": "list", "data": self._models.cards(), "models": []})

        @router.get("/v1/models/{name:path}")
        async def retrieve_model(name: str) -> Response:
            name = self._models.resolve_name(name)
            return json_response(next(card for card in self._models.cards() if card["id"] == name))

        return router

    def parse_completion(
        self, request_json: object, context: RequestContext
    ) -> ParsedRequest[CompletionResponseBuilder]:
        self._processor.check_can_generate()
        body = CompletionRequest.from_json(request_json)
        model_name = self._models.resolve_name(body.model)

        def process(_images: Sequence[PreparedImage]) -> CompletionResponseBuilder:
            states = self._processor.process_completion(body, context)
            tokenizer = self._model_metadata.tokenizer
            return CompletionResponseBuilder(
                body, model_name, states, tokenizer, context.request_id
            )

        return ParsedRequest(process, needs_grammar=may_need_grammar(body))

    def parse_chat(
        self, request_json: object, context: RequestContext
    ) -> ParsedRequest[ChatResponseBuilder]:
        self._processor.check_can_generate()
        body = ChatCompletionRequest.from_json(request_json)
        model_name = self._models.resolve_name(body.model)

        def process(images: Sequence[PreparedImage]) -> ChatResponseBuilder:
            state = self._processor.process_chat(body, context, images)
            tokenizer = self._model_metadata.tokenizer
            return ChatResponseBuilder(body, model_name, [state], tokenizer, context.request_id)

        return ParsedRequest(process, self._processor.find_images(body), may_need_grammar(body))

    def parse_tokenize(self, request_json: object, _context: RequestContext) -> ParsedRequest[Json]:
        body = TokenizeRequest.from_json(request_json)
        self._models.resolve_name(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages", "prompt")

        def process(images: Sequence[PreparedImage]) -> Json:
            token_ids = self._tokenize(body, images)
            return {
                "count": len(token_ids),
                "max_model_len": self._processor.max_model_len,
                "tokens": token_ids,
                "token_strs": self._ids_to_tokens(token_ids) if body.return_token_strs else None,
            }

        return ParsedRequest(process, self._processor.find_images(body))

    def parse_detokenize(
        self, request_json: object, _context: RequestContext
    ) -> ParsedRequest[Json]:
        body = DetokenizeRequest.from_json(request_json)
        self._models.resolve_name(body.model)
        tokenizer = self._model_metadata.require_tokenizer("tokens")
        vocab_size = self._model_metadata.model_config.vocab_size
        token_ids = check_token_ids("tokens", body.tokens, vocab_size)
        return ParsedRequest(lambda _images: {"prompt": tokenizer.decode(token_ids)})

    def _tokenize(self, body: TokenizeRequest, images: Sequence[PreparedImage]) -> list[int]:
        if body.prompt is None:
            return self._processor.tokenize_chat(body, images)
        # Unlike in a chat, whose template writes its own, they are added by default.
        is_given = "add_special_tokens" in body.model_fields_set
        return self._prompt_tokenizer.encode(body.prompt, body.add_special_tokens or not is_given)

    def _ids_to_tokens(self, token_ids: list[int]) -> list[str | None]:
        backend = self._model_metadata.require_tokenizer("prompt").backend
        token_by_id = {token_id: backend.id_to_token(token_id) for token_id in set(token_ids)}
        return [token_by_id[token_id] for token_id in token_ids]
