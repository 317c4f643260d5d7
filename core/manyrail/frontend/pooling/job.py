"""One call's engine requests, and what turns their vectors into results.

Each result is computed on its own, in float64, so that its bits do not depend on its batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.pooling.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from manyrail.sdk.errors import EngineError

Vector = NDArray[np.floating]

_MIN_NORM = 1e-12  # as in torch's `normalize`


class Activation(NamedTuple):
    """A function of a vector's first `dimensions` features."""

    function: Literal["identity", "normalize", "sigmoid", "softmax"]
    dimensions: int | None = None

    def __call__(self, pooled: bytes) -> Vector:
        vector = np.frombuffer(pooled, np.float32)[: self.dimensions].astype(np.float64)
        match self.function:
            case "identity":
                return vector
            case "normalize":
                return vector / max(float(np.square(vector).sum()) ** 0.5, _MIN_NORM)
            case "sigmoid":
                return np.exp(-np.logaddexp(0, -vector))
            case "softmax":
                weights: Vector = np.exp(vector - vector.max())
                return weights / float(weights.sum())


class PendingResult(NamedTuple):
    """Where one result comes from."""

    state: RequestState
    activation: Activation
    query: RequestState | None = None
    """If set, the result is the dot product of the two embeddings."""

    def value(self) -> Vector:
        vector = self.activation(self.state.pooled)
        if self.query is not None:
            vector = (vector * self.activation(self.query.pooled)).sum(keepdims=True)
        return vector.astype(np.float32)

    def usage(self) -> tuple[list[int], int]:
        """Returns the token ids that it was computed from, and how many were cached."""
        output = self.state.output
        if self.query is None:
            return output.prompt_token_ids, output.num_cached_tokens
        query = self.query.output
        token_ids = query.prompt_token_ids + output.prompt_token_ids
        return token_ids, query.num_cached_tokens + output.num_cached_tokens


@dataclass(frozen=True)
class PoolingJob:
    """Run `request_states` to their end, and then read the results."""

    request_states: list[RequestState]
    results: list[PendingResult]
    labels: tuple[str, ...]

    @property
    def num_tokens(self) -> int:
        """All that the model reads. An embedded query counts once."""
        return sum(len(state.output.prompt_token_ids) for state in self.request_states)

    def check_succeeded(self) -> None:
        """Raises `EngineError` if an input has no vector."""
        for index, result in enumerate(self.results):
            for state in (result.query, result.state):
                if state is not None and not state.pooled:
                    completion = state.output.outputs[0]
                    reason = completion.stop_reason or "it was aborted"
                    raise EngineError(f"input {index} failed: {reason}")

    def values(self) -> Iterator[Vector]:
        """Yields each result in float32. A score has one element."""
        return map(PendingResult.value, self.results)

    def label_of(self, probs: Vector) -> str | None:
        return self.labels[int(probs.argmax())] if self.labels else None

    def embeddings(self) -> list[EmbeddingRequestOutput]:
        return [
            EmbeddingRequestOutput(request_id, EmbeddingOutput(value.tolist()), *usage)
            for request_id, value, usage in self._rows()
        ]

    def scores(self) -> list[ScoringRequestOutput]:
        return [
            ScoringRequestOutput(request_id, ScoringOutput(value.item()), *usage)
            for request_id, value, usage in self._rows()
        ]

    def classifications(self) -> list[ClassificationRequestOutput]:
        return [
            ClassificationRequestOutput(
                request_id, ClassificationOutput(value.tolist(), self.label_of(value)), *usage
            )
            for request_id, value, usage in self._rows()
        ]

    def _rows(self) -> Iterator[tuple[str, Vector, tuple[list[int], int]]]:
        self.check_succeeded()
        for result in self.results:
            yield result.state.output.request_id, result.value(), result.usage()
