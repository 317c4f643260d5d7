"""The responses of the pooling routes. Their long arrays are iterators, for `streaming_json`."""

import base64
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from manyrail.frontend.output_processor import RequestState
from manyrail.frontend.pooling.job import PoolingJob, Vector
from manyrail.sdk.errors import EngineError
from manyrail.server import streaming_json
from manyrail.server.api import Json
from manyrail.server.errors import ApiError


@dataclass(frozen=True)
class PoolingResponseBuilder:
    """Builds the response to one request, once its `request_states` have finished."""

    job: PoolingJob
    model_name: str
    response_id: str
    build_results: Callable[[PoolingJob], Json]
    """Returns the fields that differ between the routes."""

    @property
    def request_states(self) -> list[RequestState]:
        return self.job.request_states

    def full_response(self) -> Json:
        response: Json = streaming_json.evaluate(self.lazy_full_response())
        return response

    def lazy_full_response(self) -> Json:
        """A failed input raises here, before any of the response has been sent."""
        try:
            self.job.check_succeeded()
        except EngineError as error:  # the engine lives, so this is no 503
            raise ApiError(500, str(error)) from None
        num_tokens = self.job.num_tokens
        num_cached_tokens = sum(state.output.num_cached_tokens for state in self.request_states)
        return {
            "id": self.response_id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model_name,
            **self.build_results(self.job),
            "usage": {
                "prompt_tokens": num_tokens,
                "completion_tokens": 0,
                "total_tokens": num_tokens,
                "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
            },
        }


def embedding_results(job: PoolingJob, encoding_format: str) -> Json:
    def encode(vector: Vector) -> Any:
        if encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    return _data(job, lambda vector: {"object": "embedding", "embedding": encode(vector)})


def score_results(job: PoolingJob) -> Json:
    return _data(job, lambda score: {"object": "score", "score": score.item()})


def classification_results(job: PoolingJob) -> Json:
    def describe(probs: Vector) -> Json:
        return {"label": job.label_of(probs), "probs": probs.tolist(), "num_classes": len(probs)}

    return _data(job, describe)


def rerank_results(job: PoolingJob, top_n: int, documents: list[Json] | None) -> Json:
    """Lists the best documents first, and equal ones in their order. A `top_n` of 0 is all."""
    scores = [score.item() for score in job.values()]
    ranking = sorted(range(len(scores)), key=lambda index: -scores[index])

    def results() -> Iterator[Json]:
        for index in ranking[: top_n or None]:
            result = {"index": index, "relevance_score": scores[index]}
            yield result if documents is None else result | {"document": documents[index]}

    # Cohere's clients look for the usage in `meta`.
    return {"results": results(), "meta": {"tokens": {"input_tokens": job.num_tokens}}}


def _data(job: PoolingJob, describe: Callable[[Vector], Json]) -> Json:
    return {"data": ({"index": i, **describe(value)} for i, value in enumerate(job.values()))}
