"""Assembles a user's request from the updates of its samples."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from manyrail.engine.outputs import (
    CompletionOutput,
    Logprob,
    PositionLogprobs,
    RequestMetrics,
    RequestOutput,
)
from manyrail.engine.params import SamplingParams
from manyrail.sdk.errors import RequestError
from manyrail.sdk.scheduling import Request, RequestUpdate
from manyrail.sdk.step import TokenScore
from manyrail.text.detokenizer import Detokenizer
from manyrail.text.tokenizer import Tokenizer


class Progress(NamedTuple):
    """What an update did to a sample."""

    update: RequestUpdate
    request: RequestOutput
    sample: CompletionOutput
    num_new_tokens: int


@dataclass
class _Sample:
    output: CompletionOutput
    detokenizer: Detokenizer | None


class Generation:
    """One prompt and its `n` samples. `output` grows as updates are applied."""

    def __init__(
        self,
        prompt: str | None,
        params: SamplingParams,
        requests: list[Request],
        tokenizer: Tokenizer | None,
    ) -> None:
        if params.stop and tokenizer is None:
            raise RequestError("stop needs a tokenizer, but skip_tokenizer_init is set", "stop")
        self.params, self.requests = params, requests
        self._tokenizer = tokenizer if params.detokenize else None
        self._unfinished = {
            request.request_id: self._new_sample(index) for index, request in enumerate(requests)
        }
        self.output = RequestOutput(
            request_id=str(requests[0].request_id),
            prompt=prompt,
            prompt_token_ids=requests[0].prompt_token_ids,
            prompt_logprobs=None,
            outputs=[sample.output for sample in self._unfinished.values()],
            finished=False,
            metrics=RequestMetrics(time.monotonic()),
            num_cached_tokens=0,
        )

    def apply(self, update: RequestUpdate) -> Progress:
        """Adds to an unfinished sample. A stop string may end it before the scheduler knows."""
        sample, now = self._unfinished[update.request_id], update.time
        output, num_before = sample.output, len(sample.output.token_ids)
        if update.finish_reason not in ("abort", "error"):
            self._record_times(update, now)
            if output.index == 0 and not num_before:
                self._record_prompt(update)
        output.finish_reason, output.stop_reason = update.finish_reason, update.stop_reason
        for position, token_id in enumerate(update.token_ids):
            output.token_ids.append(token_id)
            if output.logprobs is not None and output.cumulative_logprob is not None:
                output.logprobs.append(self._position_logprobs(update.scores[position]))
                output.cumulative_logprob += update.scores[position].logprob
            stops = update.finish_reason == "stop" and position == len(update.token_ids) - 1
            if stop := self._write(sample, token_id, stops):
                output.finish_reason, output.stop_reason = "stop", stop
                break
        if output.finish_reason is not None:
            self._finish(update.request_id, now)
        return Progress(update, self.output, output, len(output.token_ids) - num_before)

    def _new_sample(self, index: int) -> _Sample:
        params, output, detokenizer = self.params, CompletionOutput(index), None
        if params.logprobs is not None:
            output.logprobs, output.cumulative_logprob = [], 0.0
        if self._tokenizer is not None:
            detokenizer = Detokenizer(
                self._tokenizer,
                params.stop or (),
                params.skip_special_tokens,
                params.include_stop_str_in_output,
            )
        return _Sample(output, detokenizer)

    def _write(self, sample: _Sample, token_id: int, is_stop_token: bool) -> str | None:
        """Adds a token's text, and returns the stop string that it completes, if any."""
        if not sample.detokenizer or (is_stop_token and not self.params.include_stop_str_in_output):
            return None
        may_stop = len(sample.output.token_ids) > self.params.min_tokens
        sample.output.text += sample.detokenizer.push(token_id, may_stop)
        return sample.detokenizer.stop

    def _finish(self, request_id: int, now: float) -> None:
        sample = self._unfinished.pop(request_id)
        if sample.detokenizer is not None:
            sample.output.text += sample.detokenizer.flush()
        if not self._unfinished:
            self.output.finished, self.output.metrics.finished_time = True, now

    def _record_prompt(self, update: RequestUpdate) -> None:
        self.output.num_cached_tokens = update.num_cached_tokens
        if self.params.prompt_logprobs is not None:
            self.output.prompt_logprobs = [
                None,
                *map(self._position_logprobs, update.prompt_scores),
            ]

    def _record_times(self, update: RequestUpdate, now: float) -> None:
        metrics = self.output.metrics
        if metrics.first_token_time is None:
            metrics.first_scheduled_time, metrics.first_token_time = update.scheduled_time, now
        metrics.last_token_time = now

    def _position_logprobs(self, score: TokenScore) -> PositionLogprobs:
        top = zip(score.top_token_ids, score.top_logprobs, strict=True)
        entries = [(score.rank, (score.token_id, score.logprob)), *enumerate(top, 1)]
        spell = self._tokenizer.token_text if self._tokenizer else lambda _: None
        return {token: Logprob(logprob, rank, spell(token)) for rank, (token, logprob) in entries}
