"""Turns a step's downloaded arrays into its result."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from manyrail.sdk import NO_TOKEN, LogprobRows
from manyrail.sdk.step import NO_TOKEN_LEFT, Chunk, ChunkResult, StepResult, TokenLogprobs
from manyrail.worker.sampling_batch import SamplingBatchBuilder

_LogprobRow = tuple[float, int, list[int], list[float]]
"""One row of each field of `LogprobRows`."""


def parse_step_result(
    chunks: list[Chunk],
    sampling_builder: SamplingBatchBuilder,
    arrays: list[np.ndarray],
    errors: dict[int, str],
) -> StepResult:
    """`arrays` holds the token of each sample position, and then the fields of any `LogprobRows`.

    The sampled tokens' logprobs come first, if any chunk wants them. The prompt logprobs follow in
    order, with padding only at the end. `errors` is by sample position.
    """
    sampled = arrays[0].tolist()
    has_only_tokens = len(arrays) == 1 and len(sampling_builder.specs) == len(chunks)
    if has_only_tokens and NO_TOKEN not in sampled[: len(chunks)]:
        no_logprobs: list[TokenLogprobs] = []  # shared, or the garbage collector would count each
        return StepResult(
            [
                ChunkResult([token_id] if chunk.should_sample else [], no_logprobs, no_logprobs)
                for chunk, token_id in zip(chunks, sampled, strict=False)  # the rest are padding
            ]
        )

    logprob_rows = _logprob_rows(arrays[1:])
    sampled_logprobs = []
    if sampling_builder.num_logprobs is not None:
        sampled_logprobs = list(islice(logprob_rows, len(sampled)))

    results = []
    first = 0  # the chunk's first sample position
    for chunk in chunks:
        spec = sampling_builder.specs[first]
        num_positions = chunk.num_drafts + 1
        result = ChunkResult()
        has_failed = sampled[first] == NO_TOKEN
        for token_id in chunk.prompt_logprob_token_ids:
            logprobs = _token_logprobs(token_id, next(logprob_rows), spec.num_prompt_logprobs)
            result.prompt_logprobs.append(logprobs)
            has_failed |= math.isnan(logprobs.logprob)

        if has_failed:
            result.error = errors.get(first, NO_TOKEN_LEFT)
        elif chunk.should_sample:
            result.token_ids = sampled[first : first + num_positions]
            if chunk.num_drafts:
                result.token_ids = _verify(chunk.draft_token_ids, result.token_ids)
            if spec.num_logprobs is not None:
                result.logprobs = [
                    _token_logprobs(token_id, sampled_logprobs[index], spec.num_logprobs)
                    for index, token_id in enumerate(result.token_ids, first)
                ]
        results.append(result)
        first += num_positions
    return StepResult(results)


def _verify(drafts: list[int], sampled: list[int]) -> list[int]:
    """The accepted drafts and the token after them. A draft is accepted if it was sampled too.

    If sampling failed after a draft, the output stops short of that position. The next step samples
    it again, and fails the request then.
    """
    num_accepted = 0
    for index, draft in enumerate(drafts):
        if sampled[index] != draft or sampled[index + 1] == NO_TOKEN:
            break
        num_accepted += 1
    return sampled[: num_accepted + 1]


def _logprob_rows(arrays: list[np.ndarray]) -> Iterator[_LogprobRow]:
    num_fields = len(LogprobRows._fields)
    for start in range(0, len(arrays), num_fields):
        fields = [array.tolist() for array in arrays[start : start + num_fields]]
        yield from zip(*fields, strict=True)


def _token_logprobs(token_id: int, row: _LogprobRow, num_top: int | None) -> TokenLogprobs:
    logprob, rank, top_token_ids, top_logprobs = row
    return TokenLogprobs(token_id, logprob, rank, top_token_ids[:num_top], top_logprobs[:num_top])
