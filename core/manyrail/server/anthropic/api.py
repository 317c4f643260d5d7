"""The routes of Anthropic's Messages API."""

import json
from collections.abc import Mapping, Sequence

from starlette.responses import Response

from manyrail.frontend.multimodal import PreparedImage
from manyrail.server.anthropic.errors import error_body
from manyrail.server.anthropic.request import MessagesRequest
from manyrail.server.anthropic.response import MessageBuilder
from manyrail.server.api import ApiProtocol, Json, ParsedRequest, RequestParser, ResponseBuilder
from manyrail.server.context import RequestContext
from manyrail.server.errors import ApiError
from manyrail.server.generation import GenerationProcessor
from manyrail.server.structured_output import may_need_grammar
from manyrail.utils.logs import current_request


class AnthropicApi(ApiProtocol):
    """Answers messages, and counts their tokens."""

    path_prefix = "/v1/messages"

    def __init__(self, processor: GenerationProcessor) -> None:
        self._processor = processor

    def generation_routes(self) -> Mapping[str, RequestParser[ResponseBuilder]]:
        return {"/v1/messages": self.parse_messages}

    def json_routes(self) -> Mapping[str, RequestParser[Json]]:
        return {"/v1/messages/count_tokens": self.parse_count_tokens}

    def error_response(self, error: ApiError) -> Response:
        request = current_request.get()
        body = json.dumps(error_body(error, request.request_id if request else None))
        return Response(body, error.status, error.headers, "application/json")

    def parse_messages(
        self, request_json: object, context: RequestContext
    ) -> ParsedRequest[MessageBuilder]:
        processor = self._processor
        request = self._read_request(request_json)
        model_name = processor.models.resolve_name(request.chat.model)

        def process(images: Sequence[PreparedImage]) -> MessageBuilder:
            with request.report_errors_under_own_fields():
                state = processor.process_chat(request.chat, context, images)
            return MessageBuilder(
                request.chat, model_name, state, processor.max_model_len, context.request_id
            )

        return ParsedRequest(process, request.conversation.images(), may_need_grammar(request.chat))

    def parse_count_tokens(
        self, request_json: object, _context: RequestContext
    ) -> ParsedRequest[Json]:
        request = self._read_request(request_json)
        self._processor.models.resolve_name(request.chat.model)

        def process(images: Sequence[PreparedImage]) -> Json:
            with request.report_errors_under_own_fields():
                return {"input_tokens": len(self._processor.tokenize_chat(request.chat, images))}

        return ParsedRequest(process, request.conversation.images())

    def _read_request(self, request_json: object) -> MessagesRequest:
        self._processor.check_can_generate()
        return MessagesRequest(request_json, self._processor.max_images)
