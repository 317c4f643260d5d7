"""An engine's step loop, around a real scheduler and block pool and a fake worker."""

from dataclasses import replace
from typing import Any
from weakref import WeakSet

from manyrail import sdk
from manyrail.scheduling.kv_cache.group import PoolFactory, empty_group, empty_state_group
from manyrail.scheduling.kv_cache.manager import KVCacheManager
from manyrail.scheduling.kv_cache.states import StateManager
from manyrail.scheduling.plugin_scheduler import make_scheduler
from manyrail.scheduling.policies import POLICIES
from manyrail.scheduling.spec_decode.controller import SpecDecodeController
from manyrail.sdk.scheduling import FinishReason, Request, RequestUpdate
from manyrail.sdk.step import StepPlan
from manyrail_conformance.cases.scheduling.config import EngineConfig
from manyrail_conformance.cases.scheduling.fake_model import RandomProposer, expected_output
from manyrail_conformance.cases.scheduling.fake_worker import FakeWorker
from manyrail_conformance.harness.assertions import Mismatch, expect


class Simulation:
    """Runs requests, and fails the case unless each gets the fake model's output."""

    def __init__(
        self,
        config: EngineConfig,
        scheduler_cls: type[sdk.Scheduler] | None = None,
        new_pool: PoolFactory = sdk.LruBlockPool,
    ) -> None:
        self.config = config
        size = config.block_size
        self.groups = [
            empty_group(index, num_blocks, size, window, config.host_blocks, new_pool)
            for index, (window, num_blocks) in enumerate(config.groups.items())
        ]
        self.states = None
        if config.state_blocks:
            index = len(self.groups)
            group = empty_state_group(
                index, config.state_blocks, size, config.host_blocks, new_pool
            )
            self.states = StateManager(group)
        spec_decode = None
        if config.draft_odds is not None:
            proposer = RandomProposer(config.draft_odds)
            spec_decode = SpecDecodeController(proposer, max_drafts=4, max_step_tokens=16)
        self.scheduler = make_scheduler(
            scheduler_cls,
            KVCacheManager(self.groups, self.states),
            POLICIES[config.policy],
            config.max_num_seqs,
            config.token_budget,
            max_loras=config.max_loras,
            num_micro_batches=config.num_micro_batches,
            spec_decode=spec_decode,
            image_limits=config.image_limits,
        )
        self.requests: dict[int, Request] = {}  # by id, as are the next three
        self.outputs: dict[int, list[int]] = {}
        self.first_updates: dict[int, RequestUpdate] = {}
        self.reasons: dict[int, FinishReason] = {}
        self.in_flight: list[StepPlan] = []
        self.sequences: WeakSet[sdk.Sequence] = WeakSet()
        """Those that anything still refers to."""
        self.worker = FakeWorker(config, self.requests)
        self._may_idle = scheduler_cls is not None  # and `PluginScheduler` bounds that

    @property
    def all_pools(self) -> list[sdk.BlockPool]:
        groups = [*self.groups, self.states.group] if self.states else self.groups
        return [group.pool for group in groups]

    @property
    def num_unfinished(self) -> int:
        return len(self.requests) - len(self.reasons)

    def submit(self, **fields: Any) -> int:
        """Adds a `Request` with these fields, and returns its id."""
        request = Request(request_id=len(self.requests), **fields)
        # The scheduler gets a copy, so that it cannot change what is expected of it.
        self.scheduler.add(replace(request, prompt_token_ids=list(request.prompt_token_ids)))
        self.sequences.add(self.scheduler.sequence_of(request.request_id))
        self.requests[request.request_id] = request
        self.outputs[request.request_id] = []
        return request.request_id

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        self.reasons.setdefault(request_id, "abort")

    def start(self) -> StepPlan | None:
        """Schedules a step, and puts it in flight."""
        plan = self.scheduler.schedule()
        if plan:
            self.worker.launch(plan, self.in_flight)
            self.in_flight.append(plan)
        return plan

    def finish(self) -> None:
        """Runs the oldest step in flight."""
        for update in self.scheduler.update(self.worker.run(self.in_flight.pop(0))):
            self._record(update)

    def step(self, steps_in_flight: int | None = None) -> StepPlan | None:
        plan = self.start()
        if not self.in_flight:
            expect(self._may_idle, "requests are waiting, but nothing can run")
        elif not plan or len(self.in_flight) >= (steps_in_flight or self.config.steps_in_flight):
            self.finish()
        return plan

    def drain(self, steps_in_flight: int | None = None, limit: int = 20_000) -> None:
        for _ in range(limit):
            if not self.scheduler.has_work():
                expect(not self.num_unfinished, f"{self.num_unfinished} requests were lost")
                return
            self.step(steps_in_flight)
        raise Mismatch(f"{self.num_unfinished} requests are unfinished after {limit:,} steps")

    def _record(self, update: RequestUpdate) -> None:
        request_id = update.request_id
        request = self.requests[request_id]
        expect(request_id not in self.reasons, f"request {request_id} is updated after its end")
        if request_id not in self.first_updates and update.finish_reason != "error":
            is_scored = request.sampling.num_prompt_logprobs is not None
            expected = request.prompt_token_ids[1:] if is_scored else []
            scored = [score.token_id for score in update.prompt_logprobs]
            expect(scored == expected, f"request {request_id} has the wrong prompt logprobs")
        self.first_updates.setdefault(request_id, update)
        self.outputs[request_id] += update.token_ids
        if update.finish_reason:
            self.reasons[request_id] = update.finish_reason
            actual = self.outputs[request_id], update.finish_reason
            right = expected_output(request)
            expect(actual == right, f"request {request_id} got {actual}, not {right}")
