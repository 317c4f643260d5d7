"""Responses to `/v1/messages`."""

import uuid
from collections.abc import Iterator

from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.reply import (
    PartDelta,
    PartEnded,
    PartStarted,
    ReplyEvent,
    ReplyFinished,
    ReplyReader,
)
from manyrail.server.anthropic.blocks import ContentBlock, content_block
from manyrail.server.anthropic.errors import error_body
from manyrail.server.api import Json, ResponseBuilder
from manyrail.server.errors import ApiError
from manyrail.server.generation import raise_if_failed
from manyrail.server.protocol import ChatCompletionRequest
from manyrail.server.transport import ServerSentEvent


class MessageBuilder(ResponseBuilder):
    """Builds a `message`, or its stream of events."""

    keep_alive_seconds = 15

    def __init__(
        self,
        body: ChatCompletionRequest,
        model_name: str,
        state: RequestState,
        max_model_len: int,
        request_id: str,
    ) -> None:
        super().__init__([state], body.stream)
        self._body = body
        self._model_name = model_name
        self._state = state
        self._max_model_len = max_model_len
        self._request_id = request_id
        self._message_id = f"msg_{uuid.uuid4().hex}"
        self._reader = ReplyReader(state.replies[0])
        self._completion = state.replies[0].completion
        self._blocks: list[ContentBlock] = []
        self._has_started = False

    def lazy_full_response(self) -> Json:
        for event in self._read():
            if isinstance(event, PartStarted):
                self._blocks.append(content_block(event.part, self._body.include_reasoning))
        content = [block.whole() for block in self._blocks]
        return self._empty_message() | {"content": content} | self._stop_fields()

    def new_events(self) -> Iterator[ServerSentEvent]:
        events = self._read()
        if events or self._completion.token_ids:
            yield from self._start_message()
        for event in events:
            yield from self._encode(event)

    def keep_alive_events(self) -> Iterator[ServerSentEvent]:
        yield from self._start_message()
        yield _event("ping")
        if self._blocks and not self._blocks[-1].is_streamed:
            # Client libraries swallow pings, so a caller would see a long block as a stall.
            yield self._block_event("delta", delta=self._blocks[-1].delta(""))

    def error_events(self, error: ApiError) -> Iterator[ServerSentEvent]:
        yield ServerSentEvent(error_body(error, self._request_id), "error")

    def _read(self) -> list[ReplyEvent]:
        """Returns the reply's new events. Raises `ApiError` if it has failed."""
        raise_if_failed(self._state)
        return self._reader.read()

    def _start_message(self) -> Iterator[ServerSentEvent]:
        """It waits for the first token, which brings the cache hits, or else the first ping."""
        if not self._has_started:
            self._has_started = True
            usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
            yield _event("message_start", message=self._empty_message() | {"usage": usage})

    def _encode(self, event: ReplyEvent) -> Iterator[ServerSentEvent]:
        match event:
            case PartStarted(part):
                self._blocks.append(content_block(part, self._body.include_reasoning))
                yield self._block_event("start", content_block=self._blocks[-1].empty())
            case PartDelta(_, text) if self._blocks[-1].is_streamed:
                yield self._block_event("delta", delta=self._blocks[-1].delta(text))
            case PartEnded():
                for delta in self._blocks[-1].closing_deltas():
                    yield self._block_event("delta", delta=delta)
                yield self._block_event("stop")
            case ReplyFinished():
                yield _event("message_delta", delta=self._stop_fields(), usage=self._usage())
                yield _event("message_stop")

    def _block_event(self, stage: str, **fields: object) -> ServerSentEvent:
        return _event(f"content_block_{stage}", index=len(self._blocks) - 1, **fields)

    def _empty_message(self) -> Json:
        return {
            "id": self._message_id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop_fields(self) -> Json:
        reason = self._stop_reason()
        stop_sequence = self._completion.stop_reason if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _stop_reason(self) -> str:
        completion = self._completion
        if completion.finish_reason == "length":
            num_output_tokens = len(completion.token_ids)
            num_tokens = len(self._state.output.prompt_token_ids) + num_output_tokens
            if num_tokens >= self._max_model_len and num_output_tokens != self._body.max_tokens:
                return "model_context_window_exceeded"
            return "max_tokens"
        # A stop string of the model's generation config is just the end of its turn.
        if isinstance(completion.stop_reason, str) and self._body.stop:
            return "stop_sequence"
        return "tool_use" if completion.tool_calls else "end_turn"

    def _usage(self) -> Json:
        """The three counts of input tokens add up to the prompt's length."""
        output = self._state.output
        return {
            "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": output.num_cached_tokens,
            "output_tokens": len(self._completion.token_ids),
            "output_tokens_details": {"thinking_tokens": self._reader.reply.num_reasoning_tokens},
        }


def _event(name: str, **fields: object) -> ServerSentEvent:
    return ServerSentEvent({"type": name, **fields}, name)
