"""Runs a plugin's scheduler, and turns its failures into errors that name it."""

from collections.abc import Callable
from typing import Any, TypeVar

from manyrail import sdk
from manyrail.scheduling.scheduler import TokenBudgetScheduler
from manyrail.scheduling.sequence_manager import SequenceManager
from manyrail.sdk.scheduling import Request, RequestUpdate
from manyrail.sdk.step import StepPlan, StepResult

T = TypeVar("T")

_MAX_EMPTY_STEPS = 100
_MAX_PREEMPTIONS_WITHOUT_OUTPUT = 10_000


class PluginScheduler(SequenceManager):
    """Leaves each step to an instance of `plugin_cls`. The other arguments are the default's."""

    def __init__(self, plugin_cls: type[sdk.Scheduler], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._name = plugin_cls.__name__
        self._num_empty_steps = 0
        self._num_preemptions_at_output = 0
        self._plugin = self._call("its constructor", plugin_cls, self)

    def add(self, request: Request) -> None:
        super().add(request)
        try:
            self._plugin.add(self.sequence_of(request.request_id))
        except Exception:
            super().abort(request.request_id)
            raise

    def abort(self, request_id: int) -> None:
        sequence = self._unfinished.get(request_id)
        if sequence is not None:
            super().abort(request_id)
            self._call("`remove`", self._plugin.remove, sequence)

    def schedule(self) -> StepPlan | None:
        num_preemptions_before = self._num_preemptions
        plan = self._build_step(lambda: self._call("`schedule`", self._plugin.schedule))
        self._check_progress(has_preempted=self._num_preemptions > num_preemptions_before)
        return plan

    def update(self, result: StepResult) -> list[RequestUpdate]:
        unfinished = [each for each in self._in_flight[0].sequences if not each.finished]
        updates = super().update(result)
        if updates:
            self._num_preemptions_at_output = self._num_preemptions
        for sequence in unfinished:
            if sequence.finished:
                self._call("`remove`", self._plugin.remove, sequence)
        return updates

    def _call(self, label: str, function: Callable[..., T], *args: object) -> T:
        try:
            return function(*args)
        except sdk.PlatformError:  # it names its cause, which may be the block pool
            raise
        except Exception as error:
            raise self._error(f"failed in {label}: {type(error).__name__}: {error}") from error

    def _check_progress(self, has_preempted: bool) -> None:
        """Raises where the engine would otherwise spin for ever."""
        num_preemptions = self._num_preemptions - self._num_preemptions_at_output
        if num_preemptions >= _MAX_PREEMPTIONS_WITHOUT_OUTPUT:
            raise self._error(f"made {num_preemptions:,} preemptions, and no request got a token")

        if self._in_flight or has_preempted or not self._unfinished or self._awaits_grammar():
            self._num_empty_steps = 0
            return
        self._num_empty_steps += 1
        if self._num_empty_steps >= _MAX_EMPTY_STEPS:
            stats = self.stats()
            raise self._error(
                f"schedules nothing, with no step in flight: {stats.num_running} sequences are "
                f"running, {stats.num_waiting} are waiting, and the cache is "
                f"{stats.cache_usage:.0%} full"
            )

    def _awaits_grammar(self) -> bool:
        return any(sequence.paused_time is not None for sequence in self._unfinished.values())

    def _error(self, problem: str) -> sdk.PlatformError:
        return sdk.PlatformError(f"the scheduler {self._name} {problem}")


def make_scheduler(
    plugin_cls: type[sdk.Scheduler] | None, *args: Any, **kwargs: Any
) -> TokenBudgetScheduler:
    """The default scheduler with these arguments, or a plugin's over it."""
    if plugin_cls is None:
        return TokenBudgetScheduler(*args, **kwargs)
    return PluginScheduler(plugin_cls, *args, **kwargs)
