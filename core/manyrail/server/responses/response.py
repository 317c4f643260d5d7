"""Builds a response from a reply's events. A plain response is where its stream would end."""

import json
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from manyrail.frontend.errors import ContextLengthError
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.reply import (
    PartDelta,
    PartEnded,
    PartStarted,
    ReplyEvent,
    ReplyFinished,
    ReplyPart,
    ReplyReader,
)
from manyrail.server.api import Json, ResponseBuilder
from manyrail.server.errors import ApiError, as_api_error
from manyrail.server.generation import raise_if_failed
from manyrail.server.responses.envelope import Envelope
from manyrail.server.responses.items import Item, Message
from manyrail.server.responses.logprobs import ReplyLogprobs
from manyrail.server.responses.output import MessageItem, OutputItem, ReasoningItem, call_item
from manyrail.server.responses.protocol import INCLUDE_ENCRYPTED_REASONING, ResponsesRequest
from manyrail.server.responses.store import Owner, ResponseStore, StoredResponse, item_id
from manyrail.server.responses.tools import ToolSet
from manyrail.server.transport import ServerSentEvent
from manyrail.text.tokenizer import Tokenizer


class Recorder:
    """Holds a request's items until its response can be stored."""

    def __init__(
        self,
        store: ResponseStore,
        owner: Owner,
        envelope: Envelope,
        previous_id: str | None,
        input_items: Sequence[Item],
    ) -> None:
        self._store = store
        self._owner = owner
        self._envelope = envelope
        self._previous_id = previous_id
        self._input_items = [self._encode_input(*indexed) for indexed in enumerate(input_items)]

    @property
    def num_input_items(self) -> int:
        return len(self._input_items)

    def save(self, output_items: Sequence[Item]) -> None:
        response = StoredResponse(
            self._envelope.id,
            self._owner,
            self._previous_id,
            msgspec.json.encode(self._envelope.fields),
            self._input_items,
            [msgspec.json.encode(item) for item in output_items],
        )
        self._store.add(response)

    def _encode_input(self, index: int, item: Item) -> bytes:
        changes: Json = {"id": item_id(item.id_prefix, self._envelope.id, index)}
        if isinstance(item, Message):
            changes["content"] = item.parts
        return msgspec.json.encode(msgspec.structs.replace(item, **changes))


class ResponsesBuilder(ResponseBuilder):
    """Builds a `response`, or its stream of events."""

    keep_alive_seconds = 15

    def __init__(
        self,
        body: ResponsesRequest,
        envelope: Envelope,
        state: RequestState,
        tools: ToolSet,
        tokenizer: Tokenizer,
        max_model_len: int,
        recorder: Recorder | None,
    ) -> None:
        super().__init__([state], body.stream)
        self._envelope = envelope
        self._state = state
        self._tools = tools
        self._max_model_len = max_model_len
        self._recorder = recorder
        self._shows_reasoning = body.include_reasoning
        self._packs_reasoning = INCLUDE_ENCRYPTED_REASONING in body.include
        self._expects_cut_off = body.max_output_tokens is not None or body.truncation == "auto"

        self._reply = state.replies[0]
        self._reader = ReplyReader(self._reply)
        self._logprobs = ReplyLogprobs(self._reply, tokenizer)
        state.compact_logprobs = [self._logprobs]
        self._items: list[OutputItem] = []

    def lazy_full_response(self) -> Json:
        self.new_events()
        return self._envelope.response(self._output())

    def opening_events(self) -> list[ServerSentEvent]:
        return self._envelope.opening_events()

    def new_events(self) -> list[ServerSentEvent]:
        """Builds them all at once, since the reply goes on growing while they are written."""
        raise_if_failed(self._state)
        encoded = [fields for event in self._reader.read() for fields in self._encode(event)]
        return list(map(self._envelope.event, encoded))

    def keep_alive_events(self) -> Iterator[ServerSentEvent]:
        """A real event, since Codex does not count comments against its idle timeout."""
        ended = [item.to_json() for item in self._items if item.status == "completed"]
        yield self._envelope.status_event(ended)

    def closing_events(self) -> Iterator[ServerSentEvent]:
        yield self._envelope.status_event(self._output())

    def error_events(self, error: ApiError) -> Iterator[ServerSentEvent]:
        if self._items and self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"
        self._envelope.fail(error)
        yield self._envelope.status_event(self._output())

    def _output(self) -> list[Json]:
        return [item.to_json() for item in self._items]

    def _encode(self, event: ReplyEvent) -> Iterator[Json]:
        match event:
            case PartStarted(part) if self._is_shown(part):
                self._items.append(self._new_item(part))
                yield from self._items[-1].started()
            case PartDelta(part, text) if self._is_shown(part):
                yield from self._items[-1].grown(text)
            case PartEnded(part):
                if self._is_shown(part):
                    self._items[-1].status = "incomplete" if self._is_cut_off(part) else "completed"
                    yield from self._items[-1].ended()
            case ReplyFinished():
                self._finish()

    def _is_shown(self, part: ReplyPart) -> bool:
        return self._shows_reasoning or part.kind != "reasoning"

    def _new_item(self, part: ReplyPart) -> OutputItem:
        index = len(self._items)
        stored_index = index + (self._recorder.num_input_items if self._recorder else 0)
        make_id = partial(item_id, response_id=self._envelope.id, index=stored_index)
        if part.tool_call is not None:
            key = self._tools.key_for_client(part.tool_call.function.name)
            return call_item(part, index, make_id, part.tool_call, key)
        if part.kind == "reasoning":
            return ReasoningItem(part, index, make_id, self._packs_reasoning)
        return MessageItem(part, index, make_id, self._logprobs)

    def _is_cut_off(self, part: ReplyPart) -> bool:
        completion = self._reply.completion
        if part is not self._reply.parts[-1]:
            return False
        if completion.finish_reason != "stop":
            return True
        ends_at_stop_string = isinstance(completion.stop_reason, str)
        call = part.tool_call
        return ends_at_stop_string and call is not None and not _is_json(call.function.arguments)

    def _finish(self) -> None:
        usage = self._usage()
        self._envelope.fields["usage"] = usage
        fills_context = usage["total_tokens"] >= self._max_model_len
        if self._reply.completion.finish_reason == "stop":
            self._envelope.complete()
        elif fills_context and self.streaming and not self._expects_cut_off:
            # After `response.incomplete` an agent would retry, with no more room than it had.
            size = f"the input has {usage['input_tokens']} tokens and the reply needs more room"
            overflow = ContextLengthError(size, self._max_model_len + 1, self._max_model_len, None)
            self._envelope.fail(as_api_error(overflow))
        else:
            self._envelope.cut_off()
        if self._recorder is not None:
            self._recorder.save([item.stored_item() for item in self._items])

    def _usage(self) -> Json:
        output = self._state.output
        num_input_tokens = len(output.prompt_token_ids)
        num_output_tokens = len(self._reply.completion.token_ids)
        return {
            "input_tokens": num_input_tokens,
            "input_tokens_details": {
                "cached_tokens": output.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.num_reasoning_tokens},
            "total_tokens": num_input_tokens + num_output_tokens,
        }


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
