"""The step loop: token ids in, token ids out."""

import gc
from collections import deque
from collections.abc import Callable

from manyrail.checkpoints.description import ModelDescription
from manyrail.checkpoints.source import ModelSource
from manyrail.engine.negotiation import check_length
from manyrail.engine.platforms import open_platform
from manyrail.engine.settings import EngineSettings
from manyrail.engine.startup import start_runner
from manyrail.engine.typed import unknown_name
from manyrail.execution.loading import return_freed_memory
from manyrail.scheduling.block_pool import LruBlockPool
from manyrail.scheduling.cache import CacheManager
from manyrail.scheduling.groups import CacheGroup
from manyrail.scheduling.policies import POLICIES
from manyrail.scheduling.scheduler import TokenBudgetScheduler
from manyrail.sdk.discovery import Plugins, discover
from manyrail.sdk.scheduling import RequestUpdate, Scheduler
from manyrail.sdk.step import StepResult


class EngineCore:
    """A scheduler and a runner. Requests are added to and aborted on `scheduler` directly."""

    scheduler: Scheduler

    def __init__(
        self,
        settings: EngineSettings,
        source: ModelSource,
        model: ModelDescription,
        plugins: Plugins | None = None,
    ) -> None:
        check_length(settings, model)
        plugins = plugins or discover()
        policies = plugins.policies | POLICIES
        if settings.scheduling_policy not in policies:
            raise unknown_name("scheduling_policy", settings.scheduling_policy, policies)
        self._policy = policies[settings.scheduling_policy]
        entry = plugins.choose_platform(settings.platform)
        self.platform, suppliers = open_platform(plugins, entry, settings.platform_options)
        self._runner, self.info = start_runner(
            settings, source, model, entry.name, self.platform, suppliers
        )
        self.reset()

    def step(self) -> list[RequestUpdate]:
        """Starts a step if it can, and waits for the oldest only when it must."""
        if plan := self.scheduler.schedule():
            self._in_flight.append(self._runner.start(plan))
            if len(self._in_flight) < self.platform.capabilities.steps_in_flight:
                return []
        return self.scheduler.update(self._in_flight.popleft()()) if self._in_flight else []

    def reset(self) -> None:
        """Forgets every request and cached block: the way on from a step that was cut short."""
        info = self.info
        groups = [
            CacheGroup(LruBlockPool(pool.num_blocks), info.block_size, pool.window)
            for pool in info.pools
        ]
        self.scheduler = TokenBudgetScheduler(
            CacheManager(groups), self._policy, info.max_num_seqs, info.max_num_batched_tokens
        )
        self._in_flight: deque[Callable[[], StepResult]] = deque()

    def close(self) -> None:
        self._in_flight.clear()
        del self._runner
        gc.collect()  # kernels may hold one another in cycles
        self.platform.close()
        return_freed_memory()
