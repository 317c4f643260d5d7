"""Makes the proposer of draft tokens that `speculative_config` asks for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from manyrail.checkpoints.hub_access import HubAccess
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings, MediaCounts
from manyrail.config.placement import Placement
from manyrail.config.speculative import SpeculativeConfig
from manyrail.discovery import Plugins
from manyrail.models.registry import read_model_config
from manyrail.planning.engine_plan import WorkerReport, plan_engine
from manyrail.planning.info import EngineInfo, new_kv_cache_manager
from manyrail.scheduling.kv_cache.manager import KVCacheManager
from manyrail.scheduling.spec_decode.controller import Proposer
from manyrail.scheduling.spec_decode.draft_model import DraftModelProposer, DraftRunner
from manyrail.scheduling.spec_decode.ngram import NgramProposer
from manyrail.sdk.errors import SettingsError
from manyrail.sdk.step import StepPlan, StepResult
from manyrail.utils.cleanup import closing_on_error

_CACHE_DIVISOR = 8  # an eighth of the free memory will do: few sequences speculate at once
_MAX_SEQUENCES = 64


class DraftModel(NamedTuple):
    """What a worker needs to load it."""

    settings: EngineSettings
    source: ModelSource
    model: ModelConfig


def make_proposer(
    settings: EngineSettings, target: ModelConfig, plugins: Plugins, replica: int
) -> Proposer | None:
    """None for MTP too, whose proposer holds nothing and is made with each scheduler."""
    config = settings.speculative_config
    if config is None or config.is_mtp:
        return None
    if config.is_ngram:
        return NgramProposer(*config.prompt_lookup_range)
    draft = open_draft_model(settings, config, target, plugins)
    # It shares the device of its replica's first worker.
    ranks = settings.num_ranks
    placement = Placement(
        local_rank=replica * ranks, local_world_size=settings.data_parallel_size * ranks
    )
    with _keeping_affinity():
        return DraftModelProposer(_DraftWorker(draft, plugins, placement))


def open_draft_model(
    settings: EngineSettings, config: SpeculativeConfig, target: ModelConfig, plugins: Plugins
) -> DraftModel:
    """Finds the draft model, and checks that it suits the target."""
    access = HubAccess.of(settings)
    source = ModelSource.open(
        str(config.model), config.revision, settings.trust_remote_code, access
    )
    model = read_model_config(source, plugins, trust_remote_code=settings.trust_remote_code)
    if model.pooling:
        raise SettingsError(f"the draft model {config.model} is a pooling model")
    if model.vocab_size != target.vocab_size:
        raise SettingsError(
            f"the draft model {config.model} has {model.vocab_size:,} tokens, "
            f"but {settings.model} has {target.vocab_size:,}; they must share a vocabulary"
        )
    return DraftModel(_draft_settings(settings, config), source, model)


def plan_draft_model(draft: DraftModel, report: WorkerReport) -> EngineInfo:
    report = replace(report, cache_budget=report.cache_budget // _CACHE_DIVISOR)
    return plan_engine(draft.settings, draft.model, [report])


@contextmanager
def _keeping_affinity() -> Iterator[None]:
    """A platform may bind this thread, whose CPUs the target's workers have yet to divide."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    try:
        yield
    finally:
        if cpus is not None and os.sched_getaffinity(0) != cpus:
            os.sched_setaffinity(0, cpus)


class _DraftWorker(DraftRunner):
    """The draft model, on a worker in the engine's own process."""

    def __init__(self, draft: DraftModel, plugins: Plugins, placement: Placement) -> None:
        from manyrail.worker.worker import Worker  # and with it torch

        self._worker = Worker(draft.settings, draft.source, draft.model, plugins, placement)
        with closing_on_error(self._worker.close):
            self._info = plan_draft_model(draft, self._worker.report)
            self._worker.initialize_cache(self._info)
        self.max_model_len = self._info.max_model_len
        self.max_num_seqs = self._info.max_num_seqs
        self.max_num_batched_tokens = self._info.max_num_batched_tokens

    def new_kv_cache_manager(self) -> KVCacheManager:
        return new_kv_cache_manager(self._info)

    def run(self, plan: StepPlan) -> StepResult:
        self._worker.forward(plan)
        wait = self._worker.sample({})
        return wait()

    def close(self) -> None:
        self._worker.close()


def _draft_settings(settings: EngineSettings, config: SpeculativeConfig) -> EngineSettings:
    return EngineSettings(
        model=str(config.model),
        trust_remote_code=settings.trust_remote_code,
        quantization=config.quantization,
        load_format="dummy" if settings.load_format == "dummy" else "auto",
        dtype=settings.dtype,
        platform=settings.platform,
        platform_options=settings.platform_options,
        attention_backend=settings.attention_backend,
        enforce_eager=settings.enforce_eager,
        warm_up=settings.warm_up,
        block_size=settings.block_size,
        max_num_seqs=min(settings.max_num_seqs, _MAX_SEQUENCES),
        max_num_batched_tokens=settings.max_num_batched_tokens,
        host_cache_bytes=0,
        limit_mm_per_prompt=MediaCounts(image=0),
    )
