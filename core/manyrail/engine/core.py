"""The step loop: token ids in, token ids out."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from msgspec import Struct

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.config.parsing import unknown_name_error
from manyrail.discovery import Plugins
from manyrail.engine.draft_worker import make_proposer
from manyrail.engine.lazy_metadata import LazyModelMetadata
from manyrail.engine.scheduling_plugins import SchedulingPlugins
from manyrail.engine.structured_output.manager import StructuredOutputManager
from manyrail.engine.thinking_budget import ThinkingBudgetManager
from manyrail.executor.factory import start_executor
from manyrail.planning.info import new_kv_cache_manager
from manyrail.planning.resolve import check_features, check_max_model_len, check_parallel_sizes
from manyrail.scheduling.encoder_scheduler import EncoderScheduler
from manyrail.scheduling.interface import EngineScheduler
from manyrail.scheduling.kv_cache.manager import KVCacheManager
from manyrail.scheduling.plugin_scheduler import make_scheduler
from manyrail.scheduling.policies import POLICIES
from manyrail.scheduling.spec_decode.controller import SpecDecodeController
from manyrail.scheduling.spec_decode.mtp import MtpProposer
from manyrail.sdk.scheduling import Request, RequestUpdate, SchedulerStats
from manyrail.sdk.step import ChunkResult, StepPlan, StepResult

logger = logging.getLogger(__name__)


class _StepInFlight(Struct):
    """A step that the executor has been given."""

    plan: StepPlan
    wait: Callable[[], StepResult]
    unmasked_chunks: list[int]
    """Those whose grammar's mask was not ready in time, by index."""

    def result(self) -> StepResult:
        """Waits for it. Tokens that were sampled unmasked are dropped, to be sampled again."""
        result = self.wait()
        for index in self.unmasked_chunks:
            dropped = result.chunks[index]
            # With drafts, any error is dropped too: it may come from one that the grammar forbids.
            error = None if self.plan.chunks[index].num_drafts else dropped.error
            result.chunks[index] = ChunkResult(prompt_logprobs=dropped.prompt_logprobs, error=error)
        return result


def check_settings(settings: EngineSettings, model_config: ModelConfig, plugins: Plugins) -> None:
    """Refuses what is wrong on any platform, before a worker starts."""
    check_max_model_len(settings, model_config)
    check_features(settings, model_config)
    check_parallel_sizes(settings, model_config)
    policies = plugins.policies | POLICIES
    if settings.scheduling_policy not in policies:
        raise unknown_name_error("scheduling_policy", settings.scheduling_policy, policies)
    SchedulingPlugins.for_engine(settings, model_config, plugins, info=None)


class EngineCore:
    """A scheduler and an executor, and the loop between them.

    `replica` is its index among data-parallel engines.
    """

    scheduler: EngineScheduler

    def __init__(
        self,
        settings: EngineSettings,
        source: ModelSource,
        model_config: ModelConfig,
        plugins: Plugins,
        replica: int = 0,
    ) -> None:
        check_settings(settings, model_config, plugins)
        self._settings = settings
        self._policy = (plugins.policies | POLICIES)[settings.scheduling_policy]
        self.on_plan: Callable[[StepPlan], None] = lambda _: None
        """Called before each step runs."""

        metadata = LazyModelMetadata(settings, source, plugins)
        self._thinking_budgets = ThinkingBudgetManager(metadata, model_config.vocab_size)
        with ExitStack() as cleanup:
            self._structured_output = StructuredOutputManager(settings, metadata)
            cleanup.callback(self._structured_output.close)
            # A draft model loads first, since the target's cache takes all the memory that is left.
            self._proposer = make_proposer(settings, model_config, plugins, replica)
            if self._proposer is not None:
                cleanup.callback(self._proposer.close)
            self.executor = start_executor(settings, source, model_config, plugins, replica)
            cleanup.callback(self.executor.close)
            self.info = self.executor.info
            self._scheduling = SchedulingPlugins.for_engine(
                settings, model_config, plugins, self.info
            )
            self._adapt_to_plugins()
            self.reset()
            self._cleanup = cleanup.pop_all()

    def add_request(self, request: Request) -> None:
        try:
            self.scheduler.add(request)
        except Exception as error:  # a plugin must not take other requests down
            logger.exception("Request %d could not be scheduled", request.request_id)
            self._failures[request.request_id] = f"it could not be scheduled: {error!r}"
            return
        if request.sampling.grammar is not None:
            self._structured_output.add_request(request)
        if request.thinking_budget is not None:
            self._thinking_budgets.add_request(request)

    def abort_request(self, request_id: int) -> None:
        """Ends a request, which gets no further update. Unknown ids are ignored."""
        self.scheduler.abort(request_id)
        self._structured_output.remove_request(request_id)
        self._thinking_budgets.remove_request(request_id)
        self._failures.pop(request_id, None)

    def has_work(self) -> bool:
        return self.scheduler.has_work() or bool(self._failures)

    def step(self) -> list[RequestUpdate]:
        """Schedules and launches a step, and returns the output of the oldest one in flight.

        If it has launched a step, and `max_steps_in_flight` allows another, it does not wait.
        """
        errors = self._structured_output.poll() | self._thinking_budgets.poll()
        for request_id, reason in errors.items():
            self.abort_request(request_id)
            self._failures[request_id] = reason

        plan = self.scheduler.schedule()
        if plan:
            self._in_flight.append(self._launch(plan))

        updates = []
        if not self._in_flight:  # it is idle, or every request waits for its grammar
            self.executor.check_health()
            self._structured_output.wait_for_results()
        elif not plan or len(self._in_flight) >= self.info.max_steps_in_flight:
            updates = self.scheduler.update(self._in_flight.popleft().result())

        while self._failures:
            request_id, reason = self._failures.popitem()
            updates.append(RequestUpdate(request_id, finish_reason="error", stop_reason=reason))
        self._structured_output.update_from_output(updates)
        self._thinking_budgets.update_from_output(updates)
        return updates

    def stats(self) -> SchedulerStats:
        return self.scheduler.stats()

    def reset(self) -> None:
        """Drops every request and cached block, to recover from a step that was interrupted."""
        self.executor.reset()
        self.scheduler = self._new_scheduler()
        self._in_flight: deque[_StepInFlight] = deque()
        self._failures: dict[int, str] = {}  # the errors that the next step has to report

    def close(self) -> None:
        self._in_flight.clear()
        self._cleanup.close()

    def _adapt_to_plugins(self) -> None:
        if self._scheduling.scheduler:
            logger.info("The scheduler is %s", self._scheduling.scheduler.__name__)
        if self._scheduling.block_pool:
            logger.info("The block pool is %s", self._scheduling.block_pool.__name__)
        if self.info.max_steps_in_flight > 1 and not self._scheduling.supports("steps_in_flight"):
            logger.warning("The scheduler does not list steps_in_flight, so no steps overlap")
            self.info = replace(self.info, max_steps_in_flight=1)

    def _launch(self, plan: StepPlan) -> _StepInFlight:
        self.on_plan(plan)
        self.executor.forward(plan)
        # On an accelerator, the masks are computed while the forward pass runs.
        masks, unmasked_chunks = self._structured_output.grammar_bitmasks(plan)
        self._thinking_budgets.add_masks(plan, masks)
        wait = self.executor.sample(masks)
        return _StepInFlight(plan, wait, unmasked_chunks)

    def _new_scheduler(self) -> EngineScheduler:
        if not self.info.all_pools:
            return EncoderScheduler(
                self._policy, self.info.max_num_seqs, self.info.max_num_batched_tokens
            )
        kv_cache = new_kv_cache_manager(self.info, self._scheduling.new_pool)
        scheduler = make_scheduler(
            self._scheduling.scheduler,
            kv_cache,
            self._policy,
            self.info.max_num_seqs,
            self.info.max_num_batched_tokens,
            max_loras=self._settings.max_loras,
            num_micro_batches=self._settings.pipeline_parallel_size,
            spec_decode=self._new_spec_decode(kv_cache),
            image_limits=self.info.image_limits,
        )
        self._structured_output.reset(scheduler)
        self._thinking_budgets.reset(scheduler)
        return scheduler

    def _new_spec_decode(self, kv_cache: KVCacheManager) -> SpecDecodeController | None:
        config = self._settings.speculative_config
        if config is None:
            return None
        proposer = self._proposer or MtpProposer(kv_cache, self.executor.draft)
        proposer.reset()
        return SpecDecodeController(
            proposer,
            max_drafts=config.num_speculative_tokens,
            max_step_tokens=config.max_step_tokens or self.info.memory_bound_tokens,
            count_valid_drafts=self._structured_output.count_valid_draft_tokens,
        )
