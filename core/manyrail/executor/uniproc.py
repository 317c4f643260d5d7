"""The executor for a single device."""

from collections.abc import Callable

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.config.placement import Placement
from manyrail.discovery import Plugins
from manyrail.executor.base import Executor
from manyrail.planning.engine_plan import plan_engine
from manyrail.sdk.step import ChunkMasks, DraftPlan, StepPlan, StepResult
from manyrail.utils.cleanup import closing_on_error
from manyrail.worker.worker import Worker


class UniprocExecutor(Executor):
    """Runs one worker, in the engine's own process."""

    def __init__(
        self,
        settings: EngineSettings,
        source: ModelSource,
        model: ModelConfig,
        plugins: Plugins,
        replica_index: int,
    ) -> None:
        placement = Placement(
            local_rank=replica_index, local_world_size=settings.data_parallel_size
        )
        self.worker = Worker(settings, source, model, plugins, placement)
        with closing_on_error(self.worker.close):
            self.info = plan_engine(settings, model, [self.worker.report])
            self.worker.initialize_cache(self.info)

    def forward(self, plan: StepPlan) -> None:
        self.worker.forward(plan)

    def sample(self, masks: ChunkMasks) -> Callable[[], StepResult]:
        return self.worker.sample(masks)

    def draft(self, plan: DraftPlan) -> list[list[int]]:
        return self.worker.draft(plan)

    def close(self) -> None:
        self.worker.close()
