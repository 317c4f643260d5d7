"""Works out what an engine would be, without downloading or loading its weights."""

from contextlib import closing
from dataclasses import dataclass

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource, names_hub_gguf
from manyrail.config.engine import EngineSettings
from manyrail.config.placement import Placement
from manyrail.discovery import Plugins
from manyrail.engine.core import check_settings
from manyrail.engine.draft_worker import open_draft_model, plan_draft_model
from manyrail.engine.scheduling_plugins import SchedulingPlugins
from manyrail.executor.factory import choose_backend
from manyrail.models.transformers.model import BackendModelConfig
from manyrail.planning.engine_plan import WorkerReport, plan_engine
from manyrail.planning.info import EngineInfo
from manyrail.sdk.errors import SettingsError
from manyrail.utils.numbers import format_bytes


@dataclass(frozen=True)
class Sizing:
    """One replica's plan. Its text is the report of `serve --check`."""

    info: EngineInfo
    caveats: list[str]
    """Where a real start may differ."""

    def __str__(self) -> str:
        info = self.info
        rows = {
            "Platform": f"{info.platform} ({info.device})",
            "Types": f"{info.weight_dtype} weights, {info.dtype} activations",
            "Weights on each rank": ", ".join(map(format_bytes, info.rank_weight_bytes)),
        }
        if info.pools:
            rows["KV cache on each rank"] = (
                f"{format_bytes(info.num_blocks * info.bytes_per_block)} of {info.cache_dtype} = "
                f"{info.num_blocks:,} blocks = {info.num_blocks * info.block_size:,} tokens"
            )
        if pool := info.state_pool:
            size = format_bytes(pool.num_blocks * info.bytes_per_state)
            rows["Recurrent states"] = f"{size} = {pool.num_blocks:,} blocks"
        rows["Context"] = f"{info.max_model_len:,} tokens"
        rows["Sequences at once"] = (
            f"{info.max_running_seqs:,}, or {info.num_whole_contexts:,} that fill the context"
        )
        lines = [f"{name + ':':23}{value}" for name, value in rows.items()]
        return "\n".join([*lines, *self.caveats])


def estimate(
    settings: EngineSettings, source: ModelSource, model: ModelConfig, plugins: Plugins
) -> Sizing:
    """Plans as `EngineCore` does, and raises the same errors about settings."""
    check_settings(settings, model, plugins)
    tp_size = settings.tensor_parallel_size
    num_local_ranks = settings.data_parallel_size * settings.num_ranks
    if choose_backend(settings) == "ray":
        num_local_ranks = tp_size
    draft_bytes = _draft_model_bytes(settings, model, plugins, num_local_ranks)
    reports = []
    for rank in range(0, settings.num_ranks, tp_size):  # no rank of a stage has more than the first
        placement = Placement(
            rank=rank, local_rank=rank % num_local_ranks, local_world_size=num_local_ranks
        )
        report = _dry_run(settings, source, model, plugins, placement, 0 if rank else draft_bytes)
        reports += [report] * tp_size
    info = plan_engine(settings, model, reports)
    SchedulingPlugins.for_engine(settings, model, plugins, info)
    return Sizing(info, _caveats(settings, source, model))


def _dry_run(
    settings: EngineSettings,
    source: ModelSource,
    model: ModelConfig,
    plugins: Plugins,
    placement: Placement,
    taken_bytes: int = 0,
) -> WorkerReport:
    from manyrail.worker.dry_run import DryRunWorker  # and with it torch

    with closing(DryRunWorker(settings, source, model, plugins, placement, taken_bytes)) as worker:
        return worker.report


def _draft_model_bytes(
    settings: EngineSettings, target: ModelConfig, plugins: Plugins, num_local_ranks: int
) -> int:
    config = settings.speculative_config
    if config is None or config.is_mtp or config.is_ngram:
        return 0
    check_needs_no_weights(str(config.model))
    draft = open_draft_model(settings, config, target, plugins)
    placement = Placement(local_world_size=num_local_ranks)
    report = _dry_run(draft.settings, draft.source, draft.model, plugins, placement)
    info = plan_draft_model(draft, report)
    state_bytes = info.state_pool.num_blocks * info.bytes_per_state if info.state_pool else 0
    return report.weight_bytes + info.num_blocks * info.bytes_per_block + state_bytes


def check_needs_no_weights(name: str) -> None:
    """Refuses a model that cannot be opened without downloading all of it."""
    if names_hub_gguf(name):
        raise SettingsError(
            f"{name} cannot be checked without its weights, as a GGUF file holds the config too; "
            "download it, and give its path"
        )


def _caveats(settings: EngineSettings, source: ModelSource, model: ModelConfig) -> list[str]:
    caveats = []
    if source.gguf is None:
        caveats.append("No weight file was opened: types and sizes follow from config.json.")
    is_sized = settings.kv_cache_memory_bytes or settings.num_kv_blocks
    if not is_sized and not model.is_encoder:
        caveats.append(
            "The cache's size is an estimate, from the memory that is free now. A real start "
            "measures what the kernels take, and on a GPU the activations too."
        )
    if isinstance(model, BackendModelConfig):
        caveats.append(
            "The transformers backend's weights are counted before any quantization, and no "
            "memory is counted for images. Its check of the model needs a real start."
        )
    if choose_backend(settings) == "ray":
        caveats.append("Ray was not asked: each pipeline stage is sized for a node like this one.")
    return caveats
