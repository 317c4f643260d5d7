"""Follows each request's grammar, beside the scheduler."""

from manyrail.checkpoints.description import ModelDescription
from manyrail.checkpoints.source import ModelSource
from manyrail.engine.settings import EngineSettings
from manyrail.sdk.scheduling import Request, RequestUpdate
from manyrail.sdk.step import ChunkMasks, StepPlan


class Guides:
    """A request with a grammar is held here while that compiles, off the step loop."""

    def __init__(
        self, settings: EngineSettings, source: ModelSource, model: ModelDescription
    ) -> None: ...

    @property
    def num_compiling(self) -> int:
        return 0

    def compile(self, request: Request) -> None:
        raise NotImplementedError

    def take_compiled(self, wait: bool) -> list[tuple[Request, str | None]]:
        """The requests that are ready, each with its error if any. `wait` is for a moment only."""
        return []

    def masks(self, plan: StepPlan) -> ChunkMasks:
        return {}

    def count_allowed(self, request_id: int, drafts: list[int]) -> int:
        """How many of these next tokens the request's grammar, if any, lets through."""
        return len(drafts)

    def advance(self, updates: list[RequestUpdate]) -> None:
        """Follows the new tokens, and forgets the requests that have finished."""

    def forget(self, request_id: int) -> None: ...

    def reset(self) -> None:
        """Forgets every request."""

    def close(self) -> None: ...
