"""The routes of the Responses API, and its errors."""

from collections.abc import Mapping, Sequence
from functools import partial

from fastapi import APIRouter, Response
from starlette.responses import JSONResponse

from manyrail.frontend.engine_client import EngineClient
from manyrail.frontend.multimodal import PreparedImage
from manyrail.server.api import ApiProtocol, Json, ParsedRequest, RequestParser, ResponseBuilder
from manyrail.server.context import RequestContext
from manyrail.server.errors import ApiError
from manyrail.server.generation import GenerationProcessor
from manyrail.server.request_record import RequestRecord
from manyrail.server.responses.envelope import CONTEXT_LENGTH_EXCEEDED, Envelope
from manyrail.server.responses.history import HistoryReader
from manyrail.server.responses.protocol import ResponsesRequest
from manyrail.server.responses.response import Recorder, ResponsesBuilder
from manyrail.server.responses.retrieval import retrieval_router
from manyrail.server.responses.store import ResponseStore
from manyrail.server.responses.translation import Translation
from manyrail.server.settings import ServerSettings


class ResponsesApi(ApiProtocol):
    """`/v1/responses`, which Codex and the OpenAI Agents SDK speak."""

    path_prefix = "/v1/responses"

    def __init__(
        self, client: EngineClient, processor: GenerationProcessor, settings: ServerSettings
    ) -> None:
        self._processor = processor
        self._model_metadata = client.model_metadata
        self._store = ResponseStore(settings.response_store_bytes)
        takes_images = client.input_processor.multimodal.takes_images
        self._max_history_bytes = settings.body_limit(takes_images)

    def generation_routes(self) -> Mapping[str, RequestParser[ResponseBuilder]]:
        return {"/v1/responses": self.parse_response}

    def json_routes(self) -> Mapping[str, RequestParser[Json]]:
        return {"/v1/responses/input_tokens": self.parse_input_tokens}

    def router(self) -> APIRouter:
        return retrieval_router(self._store)

    def error_response(self, error: ApiError) -> Response:
        fields = error.body()["error"]
        if error.overflow is not None:
            fields |= {"code": CONTEXT_LENGTH_EXCEEDED, "param": "input"}
        elif error.param == "messages":  # from loading an image
            fields["param"] = "input"
        return JSONResponse({"error": fields}, error.status, error.headers)

    def parse_response(
        self, request_json: object, context: RequestContext
    ) -> ParsedRequest[ResponsesBuilder]:
        body = self._read_body(request_json)
        model_name = self._processor.models.resolve_name(body.model)
        translation = self._translate(body, context)
        is_stored = body.store and self._store.max_bytes > 0
        envelope = Envelope(body, model_name, is_stored)
        if body.stream:
            context.error_response = partial(self._stream_error_response, envelope, context.record)

        def process(images: Sequence[PreparedImage]) -> ResponsesBuilder:
            state = translation.process(context, images)
            envelope.fields |= {
                "temperature": state.params.temperature,
                "top_p": state.params.top_p,
            }
            recorder = None
            if is_stored:
                owner = context.api_key_index
                previous_id = body.previous_response_id
                recorder = Recorder(
                    self._store, owner, envelope, previous_id, translation.input_items
                )
            tokenizer = self._model_metadata.require_tokenizer("input")
            max_model_len = self._processor.max_model_len
            return ResponsesBuilder(
                body, envelope, state, translation.tools, tokenizer, max_model_len, recorder
            )

        return ParsedRequest(process, translation.find_images(), translation.needs_grammar())

    def parse_input_tokens(
        self, request_json: object, context: RequestContext
    ) -> ParsedRequest[Json]:
        translation = self._translate(self._read_body(request_json), context)

        def process(images: Sequence[PreparedImage]) -> Json:
            num_tokens = translation.count_tokens(images)
            return {"object": "response.input_tokens", "input_tokens": num_tokens}

        return ParsedRequest(process, translation.find_images())

    def _read_body(self, request_json: object) -> ResponsesRequest:
        self._processor.check_can_generate()
        return ResponsesRequest.from_json(request_json)

    def _translate(self, body: ResponsesRequest, context: RequestContext) -> Translation:
        history = HistoryReader(self._store, context.api_key_index, self._max_history_bytes)
        return Translation(body, history, self._processor)

    def _stream_error_response(
        self, envelope: Envelope, record: RequestRecord, error: ApiError
    ) -> Response:
        """Answers an overflow with a stream that fails, which is where Codex looks for it."""
        if error.overflow is None:
            return self.error_response(error)
        record.error_status = error.status
        events = envelope.opening_events()
        envelope.fail(error)
        events.append(envelope.status_event([]))
        content = b"".join(piece for event in events for piece in event.encode())
        return Response(content, media_type="text/event-stream")
