"""Builds a request's output from engine updates: detokenizing, stop strings and logprobs."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from msgspec import Struct

from manyrail.frontend.compact_logprobs import CompactLogprobs
from manyrail.frontend.outputs import (
    CompletionOutput,
    Logprob,
    PositionLogprobs,
    RequestMetrics,
    RequestOutput,
)
from manyrail.frontend.params import SamplingParams
from manyrail.frontend.reply import Reply
from manyrail.sdk.errors import RequestError
from manyrail.sdk.scheduling import Request, RequestUpdate
from manyrail.sdk.step import TokenLogprobs
from manyrail.text.detokenizer import Detokenizer
from manyrail.text.tokenizer import Tokenizer
from manyrail.text.tools.output_parser import ChatOutputParser

logger = logging.getLogger(__name__)


class ProcessedUpdate(Struct):
    """An engine update, and the outputs that it was applied to."""

    update: RequestUpdate
    request_output: RequestOutput
    completion: CompletionOutput
    num_new_tokens: int
    """Fewer than the update has, if a stop string ended the completion."""


@dataclass
class _CompletionState:
    """An unfinished completion, and what turns its tokens into text."""

    output: CompletionOutput
    detokenizer: Detokenizer | None
    reply: Reply
    parser: ChatOutputParser | None = None

    def append_text(self, text: str, is_last: bool = False) -> bool:
        """Adds text to the output, through the parser if there is one. Returns False on failure.

        A plugin's parser that raises fails only this completion.
        """
        if self.parser is None:
            self.output.text += text
            self.reply.update()
            return True
        was_in_reasoning = self.parser.is_in_reasoning
        try:
            self.parser.feed(text)
            if is_last:
                self.parser.finish()
        except Exception as error:
            logger.warning("The tool parser failed", exc_info=error)
            self.parser = None
            self.detokenizer = None
            self.output.finish_reason = "error"
            self.output.stop_reason = f"the tool parser failed: {error!r:.500}"
            return False
        if was_in_reasoning and self.parser.is_in_reasoning and not is_last:
            self.reply.num_reasoning_tokens += 1
        self.reply.update()
        return True


class RequestState:
    """The frontend's state for one prompt and its `n` completions.

    `requests` holds one engine request for each completion. `output` grows in place as their
    updates are applied.
    """

    def __init__(
        self,
        prompt: str | None,
        params: SamplingParams,
        requests: list[Request],
        tokenizer: Tokenizer | None,
    ) -> None:
        if params.stop and tokenizer is None:
            raise RequestError("stop needs a tokenizer, but skip_tokenizer_init is set", "stop")
        self.params = params
        self.requests = requests
        self._tokenizer = tokenizer if params.detokenize else None
        self._unfinished = {
            request.request_id: self._new_completion(index)
            for index, request in enumerate(requests)
        }
        self.output = RequestOutput(
            request_id=str(requests[0].request_id),
            prompt=prompt,
            prompt_token_ids=requests[0].prompt_token_ids,
            prompt_logprobs=None,
            outputs=[completion.output for completion in self._unfinished.values()],
            finished=False,
            metrics=RequestMetrics(arrival_time=time.monotonic()),
            num_cached_tokens=0,
        )
        self.replies = [completion.reply for completion in self._unfinished.values()]
        """Each completion as a sequence of parts."""
        self.compact_logprobs: list[CompactLogprobs] | None = None
        """With `use_compact_logprobs`: the logprobs of each completion."""
        self.compact_prompt_logprobs: CompactLogprobs | None = None
        """With `use_compact_logprobs`: those of each prompt token but the first, once known."""
        self.lora_request: object = None
        """Held until the request ends: an adapter's files may last only as long as it does."""
        self.pooled = b""
        """A pooling model's float32 vector, once the request has finished."""

    @property
    def request_ids(self) -> list[int]:
        """The ids of the engine requests, one for each completion."""
        return [request.request_id for request in self.requests]

    def use_compact_logprobs(self) -> None:
        """Stores logprobs compactly, and not in `output`. Call before the first update."""
        self.compact_logprobs = [CompactLogprobs() for _ in self.requests]

    def use_output_parser(
        self,
        make_parser: Callable[[CompletionOutput], ChatOutputParser],
        marker_ids: Collection[int],
    ) -> None:
        """Splits reasoning and tool calls from the text. Call before the first update.

        `marker_ids` are the special tokens that the parser must see, such as `<tool_call>`.
        """
        for completion in self._unfinished.values():
            completion.detokenizer = self._new_detokenizer(marker_ids)
            completion.parser = make_parser(completion.output)

    def apply(self, update: RequestUpdate) -> ProcessedUpdate:
        """Adds an engine update to the unfinished completion that it belongs to.

        The engine does not check stop strings. If one ends the completion here, the caller must
        abort the engine request.
        """
        completion = self._unfinished[update.request_id]
        output = completion.output
        num_old_tokens = len(output.token_ids)

        if update.finish_reason not in ("abort", "error"):
            self._record_timestamps(update)
            if output.index == 0 and num_old_tokens == 0:
                self._record_prefill_results(update)

        output.finish_reason = update.finish_reason
        output.stop_reason = update.stop_reason
        for index, token_id in enumerate(update.token_ids):
            output.token_ids.append(token_id)
            if self.params.logprobs is not None:
                self._record_logprobs(output, update.logprobs[index])
            is_stop_token = update.finish_reason == "stop" and index == len(update.token_ids) - 1
            if self._detokenize_and_check_stop(completion, token_id, is_stop_token):
                break

        if output.finish_reason is not None:
            self._finish_completion(update)
        num_new_tokens = len(output.token_ids) - num_old_tokens
        return ProcessedUpdate(update, self.output, output, num_new_tokens)

    def decode_logprobs(self, logprobs: TokenLogprobs) -> PositionLogprobs:
        """Converts the engine's logprobs for one position to the public form, with token texts."""
        token_text = self._tokenizer.token_text if self._tokenizer else lambda _: None
        actual_id = logprobs.token_id
        position = {actual_id: Logprob(logprobs.logprob, logprobs.rank, token_text(actual_id))}
        top_tokens = zip(logprobs.top_token_ids, logprobs.top_logprobs, strict=True)
        for rank, (token_id, logprob) in enumerate(top_tokens, start=1):
            position[token_id] = Logprob(logprob, rank, token_text(token_id))
        return position

    def _new_completion(self, index: int) -> _CompletionState:
        output = CompletionOutput(index)
        if self.params.logprobs is not None:
            output.logprobs = []
            output.cumulative_logprob = 0.0
        return _CompletionState(output, self._new_detokenizer(), Reply(output))

    def _new_detokenizer(self, marker_ids: Collection[int] = ()) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        return Detokenizer(
            self._tokenizer,
            self.params.stop or (),
            self.params.skip_special_tokens,
            self.params.include_stop_str_in_output,
            marker_ids,
        )

    def _record_timestamps(self, update: RequestUpdate) -> None:
        metrics = self.output.metrics
        if metrics.first_token_time is None:
            metrics.first_scheduled_time = update.scheduled_time
            metrics.first_token_time = update.time
        metrics.last_token_time = update.time

    def _record_prefill_results(self, update: RequestUpdate) -> None:
        """Stores what comes with the prompt's end: cache hits, prompt logprobs or a vector."""
        self.output.num_cached_tokens = update.num_cached_tokens
        self.pooled = update.pooled
        if self.params.prompt_logprobs is None:
            return
        if self.compact_logprobs is None:
            decoded = map(self.decode_logprobs, update.prompt_logprobs)
            self.output.prompt_logprobs = [None, *decoded]
        else:
            self.compact_prompt_logprobs = CompactLogprobs()
            for logprobs in update.prompt_logprobs:
                self.compact_prompt_logprobs.append(logprobs)

    def _record_logprobs(self, output: CompletionOutput, logprobs: TokenLogprobs) -> None:
        if self.compact_logprobs is not None:
            self.compact_logprobs[output.index].append(logprobs)
        elif output.logprobs is not None and output.cumulative_logprob is not None:
            output.logprobs.append(self.decode_logprobs(logprobs))
            output.cumulative_logprob += logprobs.logprob

    def _detokenize_and_check_stop(
        self, completion: _CompletionState, token_id: int, is_stop_token: bool
    ) -> bool:
        """Appends a token's text, and returns whether that text ends the completion."""
        detokenizer = completion.detokenizer
        if detokenizer is None:
            return False
        if is_stop_token and not self.params.include_stop_str_in_output:
            return False

        output = completion.output
        may_stop = len(output.token_ids) > self.params.min_tokens
        text = detokenizer.add_token(token_id, may_stop)
        if not completion.append_text(text):
            return True

        if detokenizer.matched_stop or (
            completion.parser and completion.parser.began_disallowed_parallel_call
        ):
            output.finish_reason = "stop"
            output.stop_reason = detokenizer.matched_stop
            return True
        return False

    def _finish_completion(self, update: RequestUpdate) -> None:
        completion = self._unfinished.pop(update.request_id)
        if completion.detokenizer is not None:
            completion.append_text(completion.detokenizer.flush(), is_last=True)
        if not self._unfinished:
            self.output.finished = True
            self.output.metrics.finished_time = update.time
