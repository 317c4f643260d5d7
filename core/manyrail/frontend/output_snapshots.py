"""Copies of a growing `RequestOutput`, which later updates leave unchanged."""

from dataclasses import replace
from typing import NamedTuple

from manyrail.frontend.outputs import CompletionOutput, RequestOutput


class _Progress(NamedTuple):
    """How far a completion has come."""

    num_chars: int = 0
    num_tokens: int = 0
    finished: bool = False


def snapshot(output: RequestOutput) -> RequestOutput:
    """Returns all of the output so far."""
    completions = [_copy_after(completion, _Progress()) for completion in output.outputs]
    return replace(output, outputs=completions, metrics=replace(output.metrics))


class OutputDeltas:
    """Hands out each part of one request's output once."""

    def __init__(self) -> None:
        self._taken: dict[int, _Progress] = {}  # by completion index
        self._took_prompt_logprobs = False

    def take(self, output: RequestOutput) -> RequestOutput:
        """Returns the completions that have changed, each with only its new text and tokens."""
        completions = []
        for completion in output.outputs:
            taken = self._taken.get(completion.index, _Progress())
            now = _Progress(len(completion.text), len(completion.token_ids), completion.finished())
            if now != taken:
                completions.append(_copy_after(completion, taken))
                self._taken[completion.index] = now

        delta = replace(output, outputs=completions, metrics=replace(output.metrics))
        if self._took_prompt_logprobs:
            delta.prompt_logprobs = None
        self._took_prompt_logprobs = output.prompt_logprobs is not None
        return delta


def _copy_after(completion: CompletionOutput, start: _Progress) -> CompletionOutput:
    logprobs = completion.logprobs
    return replace(
        completion,
        text=completion.text[start.num_chars :],
        token_ids=completion.token_ids[start.num_tokens :],
        logprobs=None if logprobs is None else logprobs[start.num_tokens :],
    )
