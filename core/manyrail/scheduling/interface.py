"""What the step loop needs of a scheduler. A plugin's is adapted to it by `PluginScheduler`."""

from abc import ABC, abstractmethod

from manyrail.sdk.scheduling import Request, RequestUpdate, SchedulerStats
from manyrail.sdk.step import StepPlan, StepResult


class EngineScheduler(ABC):
    """Decides which tokens each step computes."""

    @abstractmethod
    def add(self, request: Request) -> None: ...

    @abstractmethod
    def abort(self, request_id: int) -> None:
        """Ends a request, which gets no further update. Unknown ids are ignored."""

    @abstractmethod
    def schedule(self) -> StepPlan | None:
        """The next step, or None if nothing can run now. Earlier steps may still be in flight."""

    @abstractmethod
    def update(self, result: StepResult) -> list[RequestUpdate]:
        """Takes the result of the oldest step in flight."""

    @abstractmethod
    def has_work(self) -> bool:
        """Whether any request is unfinished, or any step in flight."""

    @abstractmethod
    def reset_prefix_cache(self) -> None: ...

    @abstractmethod
    def stats(self) -> SchedulerStats: ...
