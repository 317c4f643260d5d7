"""What completion and chat responses have in common: choices, usage and logprobs.

A non-streaming response is built from the same deltas as a stream, taken once at the end, so the
two cannot disagree. Long arrays in a response are iterators, which `streaming_json` writes out.
"""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import msgspec

from manyrail.frontend.compact_logprobs import CompactLogprobs
from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.outputs import CompletionOutput, PositionLogprobs
from manyrail.frontend.reply import PartDelta, PartKind, ReplyEvent, ReplyReader
from manyrail.sdk.step import TokenLogprobs
from manyrail.server.api import Json, ResponseBuilder
from manyrail.server.errors import ApiError
from manyrail.server.generation import generation_error
from manyrail.server.protocol import GenerationRequest
from manyrail.server.transport import ServerSentEvent
from manyrail.text.tokenizer import Tokenizer

RequestT = TypeVar("RequestT", bound=GenerationRequest)

_MIN_LOGPROB = -9999.0  # JSON has no infinity; this is the value that OpenAI uses
_DONE = ServerSentEvent(msgspec.Raw(b"[DONE]"))


@dataclass
class ChoiceDelta:
    """The events, tokens and logprobs that one choice has gained since its previous delta."""

    index: int
    request_state: RequestState
    completion: CompletionOutput
    is_first: bool
    events: list[ReplyEvent]
    token_ids: list[int]
    logprobs: CompactLogprobs | None

    def text_of(self, kind: PartKind) -> str:
        deltas = (event for event in self.events if isinstance(event, PartDelta))
        return "".join(delta.text for delta in deltas if delta.part.kind == kind)


@dataclass
class _ChoiceState:
    """One choice of a response, and how much of it has been sent."""

    index: int
    request_state: RequestState
    reader: ReplyReader
    num_sent_tokens: int = 0
    first_delta_sent: bool = False

    @property
    def completion(self) -> CompletionOutput:
        return self.reader.reply.completion

    def has_unsent_output(self) -> bool:
        if self.reader.is_finished:
            return False
        return len(self.completion.token_ids) > self.num_sent_tokens or self.completion.finished()

    def take_delta(self) -> ChoiceDelta:
        """Returns the unsent output, and marks it as sent."""
        state = self.request_state
        completion = self.completion
        logprobs = None
        if state.params.logprobs is not None and state.compact_logprobs is not None:
            logprobs = state.compact_logprobs[completion.index].copy_from(self.num_sent_tokens)
        delta = ChoiceDelta(
            index=self.index,
            request_state=state,
            completion=completion,
            is_first=not self.first_delta_sent,
            events=self.reader.read(),
            token_ids=completion.token_ids[self.num_sent_tokens :],
            logprobs=logprobs,
        )
        self.num_sent_tokens = len(completion.token_ids)
        self.first_delta_sent = True
        return delta


class ChoicesResponseBuilder(ResponseBuilder, Generic[RequestT]):
    """Builds a response that has `choices`, in full or as stream chunks."""

    id_prefix: ClassVar[str]
    response_object_type: ClassVar[str]
    """The `object` field of a non-streaming response."""
    chunk_object_type: ClassVar[str]
    """The `object` field of a stream chunk."""

    def __init__(
        self,
        body: RequestT,
        model_name: str,
        request_states: list[RequestState],
        tokenizer: Tokenizer | None,
        request_id: str,
    ) -> None:
        super().__init__(request_states, body.stream)
        self.body = body
        self._tokenizer = tokenizer
        self._common_fields = {
            "id": f"{self.id_prefix}-{request_id}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._choices: list[_ChoiceState] = []
        for state in request_states:
            state.use_compact_logprobs()
            for reply in state.replies:
                self._choices.append(_ChoiceState(len(self._choices), state, ReplyReader(reply)))

    def lazy_full_response(self) -> Json:
        """Returns the non-streaming response as lazy JSON: a choice is built when it is written.

        A failed choice raises here, before any of the response has been sent.
        """
        deltas = list(self._take_deltas())
        choices = (self._choice(delta, streaming=False) for delta in deltas)
        response = self._response(self.response_object_type, choices)
        if deltas:
            response |= self._top_level_fields(deltas[0])
        response["usage"] = self._usage()
        return response

    def chunks(self) -> Iterator[Json]:
        """Yields one stream chunk for each choice that has grown since the last call."""
        for delta in self._take_deltas():
            chunk = self._response(self.chunk_object_type, [self._choice(delta, streaming=True)])
            chunk |= self._top_level_fields(delta)
            yield self._with_chunk_usage(chunk)

    def new_events(self) -> Iterator[ServerSentEvent]:
        return map(ServerSentEvent, self.chunks())

    def keep_alive_events(self) -> Iterator[ServerSentEvent]:
        yield ServerSentEvent()

    def closing_events(self) -> Iterator[ServerSentEvent]:
        if self.body.stream_options.include_usage:
            chunk = self._response(self.chunk_object_type, []) | {"usage": self._usage()}
            yield ServerSentEvent(chunk)
        yield _DONE

    def error_events(self, error: ApiError) -> Iterator[ServerSentEvent]:
        yield ServerSentEvent(error.body())
        yield _DONE

    @abstractmethod
    def _choice_content(self, delta: ChoiceDelta, streaming: bool) -> Json:
        """Returns the fields of a choice that differ between completions and chat."""

    def _top_level_fields(self, delta: ChoiceDelta) -> Json:
        """Returns extra fields for the response or chunk that begins with this delta."""
        return {}

    def _finish_reason(self, completion: CompletionOutput) -> str | None:
        return completion.finish_reason

    def _take_deltas(self) -> Iterator[ChoiceDelta]:
        """Yields the unsent output of each choice. Raises `ApiError` at one that has failed."""
        for choice in self._choices:
            if not choice.has_unsent_output():
                continue
            if choice.completion.finish_reason == "error":
                raise generation_error(choice.request_state, str(choice.completion.stop_reason))
            if not _is_waiting_for_prompt_logprobs(choice.request_state):
                yield choice.take_delta()

    def _response(self, object_type: str, choices: Iterable[Json]) -> Json:
        return self._common_fields | {"object": object_type, "choices": choices}

    def _choice(self, delta: ChoiceDelta, streaming: bool) -> Json:
        choice = {
            "index": delta.index,
            **self._choice_content(delta, streaming),
            "finish_reason": self._finish_reason(delta.completion),
            "stop_reason": delta.completion.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _with_chunk_usage(self, chunk: Json) -> Json:
        options = self.body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def _usage(self) -> Json:
        outputs = [state.output for state in self.request_states]
        num_prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        num_cached_tokens = sum(output.num_cached_tokens for output in outputs)
        num_completion_tokens = sum(len(choice.completion.token_ids) for choice in self._choices)
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": num_prompt_tokens + num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }

    def _prompt_fields(self, state: RequestState) -> Json:
        """Returns vLLM's extensions `prompt_token_ids` and `prompt_logprobs`, where requested."""
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = state.output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = _prompt_logprobs_json(state, self.body.prompt_logprobs)
        return fields

    def _token_string(self, token_id: int) -> str:
        """Returns how a token is shown in logprobs."""
        if self.body.return_tokens_as_token_ids or self._tokenizer is None:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)


def iter_prompt_logprobs(state: RequestState) -> Iterator[TokenLogprobs | None]:
    """Yields the logprobs of each prompt token: None for the first, which nothing predicts."""
    yield None
    yield from state.compact_prompt_logprobs or ()


def keep_top_logprobs(position: PositionLogprobs, num_top: int) -> PositionLogprobs:
    """Returns the actual token at a position and the `num_top` most likely ones."""
    actual_id = next(iter(position))
    return {
        token_id: entry
        for token_id, entry in position.items()
        if token_id == actual_id or entry.rank <= num_top
    }


def clamp_logprob(logprob: float) -> float:
    return max(logprob, _MIN_LOGPROB)


def _is_waiting_for_prompt_logprobs(state: RequestState) -> bool:
    """Whether prompt logprobs are still due. Completion 0 brings them, and may lag the rest."""
    return state.params.prompt_logprobs is not None and state.compact_prompt_logprobs is None


def _prompt_logprobs_json(state: RequestState, num_top: int) -> Iterator[Json | None]:
    for logprobs in iter_prompt_logprobs(state):
        if logprobs is None:
            yield None
            continue
        position = keep_top_logprobs(state.decode_logprobs(logprobs), num_top)
        yield {
            str(token_id): {
                "logprob": clamp_logprob(entry.logprob),
                "rank": entry.rank,
                "decoded_token": entry.decoded_token,
            }
            for token_id, entry in position.items()
        }
