"""The outputs of `embed`, `score` and `classify`."""

from dataclasses import dataclass
from typing import Generic, TypeVar

OutputT = TypeVar("OutputT")


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ClassificationOutput:
    probs: list[float]
    label: str | None
    """The most likely class, if the checkpoint names its classes."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class PoolingRequestOutput(Generic[OutputT]):
    """The result for one input, or for one pair."""

    request_id: str
    outputs: OutputT
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """What `embed` returns for each input."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """What `score` returns for each pair."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """What `classify` returns for each input."""
