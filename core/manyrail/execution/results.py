"""Turns a step's downloaded arrays into its result."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from manyrail.execution.sampling import Lineup
from manyrail.sdk import NO_TOKEN, LogprobRows
from manyrail.sdk.step import Chunk, ChunkResult, StepResult, TokenScore

_Row = tuple[float, int, list[int], list[float]]


def read_result(chunks: list[Chunk], lineup: Lineup, arrays: list[np.ndarray]) -> StepResult:
    """`arrays` holds the sampled tokens, and then any `LogprobRows`.

    The first of those is for the sampled tokens, if any chunk wants that. The others are for the
    scored prompt tokens, in order, with padding only after the last.
    """
    sampled, scores = arrays[0].tolist(), _rows(arrays[1:])
    # There is one for each sampled token, those of padding included.
    sampled_rows = list(islice(scores, len(sampled))) if lineup.num_logprobs is not None else []

    results = []
    for index, (chunk, spec) in enumerate(zip(chunks, lineup.specs, strict=True)):
        token_id = sampled[index]
        result = ChunkResult(failed=token_id == NO_TOKEN)
        if scored := chunk.scored_token_ids:
            rows = zip(scored, islice(scores, len(scored)), strict=True)
            result.prompt_scores = [_score(*pair, spec.num_prompt_logprobs) for pair in rows]
            result.failed |= any(math.isnan(score.logprob) for score in result.prompt_scores)
        if chunk.samples and not result.failed:
            result.token_ids = [token_id]
            if spec.num_logprobs is not None:
                result.scores = [_score(token_id, sampled_rows[index], spec.num_logprobs)]
        results.append(result)
    return StepResult(results)


def _rows(arrays: list[np.ndarray]) -> Iterator[_Row]:
    size = len(LogprobRows._fields)
    for first in range(0, len(arrays), size):
        yield from zip(*(array.tolist() for array in arrays[first : first + size]), strict=True)


def _score(token_id: int, row: _Row, num_top: int | None) -> TokenScore:
    logprob, rank, top_ids, top_logprobs = row
    return TokenScore(token_id, logprob, rank, top_ids[:num_top], top_logprobs[:num_top])
