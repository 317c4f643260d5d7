"""Turns the workers' reports into one plan that suits them all."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.config.engine import EngineSettings
from manyrail.models.transformers.model import BACKEND_NAME, BackendModelConfig
from manyrail.planning.info import EngineInfo
from manyrail.planning.kv_cache import CacheGroup, CachePlan, add_host_cache, plan_cache
from manyrail.planning.limits import KernelUse, warn_beyond_limits
from manyrail.planning.resolve import ResolvedConfig
from manyrail.scheduling.encoder_cache import ImageLimits
from manyrail.sdk import Capabilities, Memory
from manyrail.sdk.errors import PlatformError, SettingsError
from manyrail.sdk.op import BuiltKernel
from manyrail.utils.numbers import format_bytes

logger = logging.getLogger(__name__)

_CACHE_SETTINGS = (
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
    "num_kv_blocks",
    "host_cache_bytes",
    "gpu_memory_utilization",
)


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    """What a worker found when it had loaded its shard of the model."""

    platform: str
    device: str
    capabilities: Capabilities
    config: ResolvedConfig
    kernels: list[BuiltKernel]
    kernel_uses: list[KernelUse] = field(default_factory=list)
    weight_bytes: int
    """Of the parameters that it holds, before its kernels packed them."""
    cache_groups: list[CacheGroup]
    """With the size of their blocks on this worker."""
    state_bytes: int = 0
    """Of one sequence's state, in all of its recurrent layers."""
    cache_budget: int
    """The bytes that it can spare for the KV cache."""
    memory: Memory | None
    host_free: int
    """Its share of its machine's free memory."""
    image_limits: ImageLimits | None = None
    no_images_reason: str = ""


def plan_engine(
    settings: EngineSettings, model: ModelConfig, reports: Sequence[WorkerReport]
) -> EngineInfo:
    """Plans a KV cache that every worker can hold. Its sizes are those on one worker."""
    _check_alike(reports)
    report = reports[0]
    capabilities = report.capabilities
    no_images_reason = _no_images_reason(settings, reports)
    if model.is_encoder:
        cache_plan = _plan_without_cache(settings, model, capabilities)
    else:
        cache_plan = _plan_for_all(settings, model, reports)
    kernels = sorted({kernel for each in reports for kernel in each.kernels})
    not_invariant = [str(kernel) for kernel in kernels if not kernel.invariant]
    if isinstance(model, BackendModelConfig):
        not_invariant.append(BACKEND_NAME)
    info = EngineInfo(
        platform=report.platform,
        device=_describe_devices(settings, reports),
        enable_prefix_caching=settings.enable_prefix_caching,
        max_steps_in_flight=max(capabilities.steps_in_flight, settings.pipeline_parallel_size),
        memory_bound_tokens=capabilities.memory_bound_tokens,
        computes_on_host=capabilities.computes_on_host,
        suppliers=_suppliers_by_op(kernels),
        not_invariant=not_invariant,
        rank_weight_bytes=[each.weight_bytes for each in reports],
        image_limits=None if no_images_reason else _tightest_image_limits(reports),
        no_images_reason=no_images_reason,
        **vars(report.config),
        **vars(cache_plan),
    )
    _log_plan(settings, model, info)
    uses = [use for each in reports for use in each.kernel_uses]
    warn_beyond_limits(settings, model, info, capabilities.limits, uses)
    return info


def _no_images_reason(settings: EngineSettings, reports: Sequence[WorkerReport]) -> str:
    """Any one worker's. It is an error if the settings show that images are wanted."""
    reason = max(report.no_images_reason for report in reports)
    if reason and settings.mm_processor_kwargs and settings.max_images:
        raise SettingsError(
            f"mm_processor_kwargs is given, but the model takes no images, as {reason}"
        )
    return reason


def _tightest_image_limits(reports: Sequence[WorkerReport]) -> ImageLimits | None:
    all_limits = [report.image_limits for report in reports if report.image_limits]
    return min(all_limits, key=lambda limits: limits.max_tile_tokens, default=None)


def _suppliers_by_op(kernels: list[BuiltKernel]) -> dict[str, list[str]]:
    suppliers: dict[str, list[str]] = {}
    for kernel in kernels:
        names = suppliers.setdefault(kernel.op, [])
        if kernel.supplier not in names:
            names.append(kernel.supplier)
    return suppliers


def _check_alike(reports: Sequence[WorkerReport]) -> None:
    """Workers exchange bare tensors, whose shapes and types each works out for itself."""
    first = reports[0]
    for rank, other in enumerate(reports):
        for name in ("platform", "capabilities", "config"):
            ours = getattr(first, name)
            theirs = getattr(other, name)
            if ours != theirs:
                raise PlatformError(
                    f"ranks must be alike, but rank 0 has {ours} and rank {rank} has {theirs}"
                )


def _plan_without_cache(
    settings: EngineSettings, model: ModelConfig, capabilities: Capabilities
) -> CachePlan:
    """An encoder's prompt is bounded only by the largest step, where the platform has one."""
    given = [name for name in _CACHE_SETTINGS if getattr(settings, name) not in (None, "auto")]
    if given:
        logger.warning("An encoder has no cache, so it ignores %s", ", ".join(given))
    max_model_len = settings.max_model_len or model.default_max_model_len
    if capabilities.static_shapes and max_model_len > capabilities.token_buckets[-1]:
        max_model_len = capabilities.token_buckets[-1]
        if settings.max_model_len:
            raise SettingsError(
                f"max_model_len is {settings.max_model_len}, but an encoder takes a prompt whole, "
                f"and this platform's largest step is {max_model_len} tokens"
            )
    return CachePlan(num_blocks=0, bytes_per_block=0, pools=[], max_model_len=max_model_len)


def _plan_for_all(
    settings: EngineSettings, model: ModelConfig, reports: Sequence[WorkerReport]
) -> CachePlan:
    groups = _with_largest_blocks(reports)
    state_bytes = max(report.state_bytes for report in reports)
    largest = [*(group.block_bytes for group in groups), state_bytes]
    budget = min(budget for report in reports for budget in _scaled_budgets(report, largest))
    memory = min((report.memory for report in reports if report.memory), default=None)
    return add_host_cache(
        plan_cache(settings, model, reports[0].config, groups, budget, memory, state_bytes),
        asked_bytes=settings.host_cache_bytes,
        default_bytes=reports[0].capabilities.host_cache_bytes,
        host_free=min(report.host_free for report in reports),
        block_bytes=max(sum(size for _, size in report.cache_groups) for report in reports),
    )


def _with_largest_blocks(reports: Sequence[WorkerReport]) -> list[CacheGroup]:
    by_group = zip(*(report.cache_groups for report in reports), strict=True)
    return [max(on_workers, key=lambda group: group.block_bytes) for on_workers in by_group]


def _scaled_budgets(report: WorkerReport, largest: Sequence[int]) -> list[int]:
    """A worker's budget, as if each kind of block had the `largest` size, and so all layers."""
    own_sizes = [*(group.block_bytes for group in report.cache_groups), report.state_bytes]
    return [
        report.cache_budget * size // own_size
        for own_size, size in zip(own_sizes, largest, strict=True)
        if own_size
    ]


def _describe_devices(settings: EngineSettings, reports: Sequence[WorkerReport]) -> str:
    devices = " and ".join(dict.fromkeys(report.device for report in reports))
    if len(reports) == 1:
        return devices
    ranks = settings.tensor_parallel_size
    stages = settings.pipeline_parallel_size
    return f"{devices}; tensor parallel {ranks} x pipeline parallel {stages}"


def _log_plan(settings: EngineSettings, model: ModelConfig, info: EngineInfo) -> None:
    note = ""
    if settings.max_model_len is None and info.max_model_len < model.default_max_model_len:
        note = f" (the model's context of {model.default_max_model_len:,} would not fit the cache)"
    logger.info("%s on %s%s", settings.model, info.summary(), note)
    if isinstance(model, BackendModelConfig):
        _log_backend(model)
    if model.has_tower and settings.max_images and info.no_images_reason:
        logger.warning("The model takes no images, as %s", info.no_images_reason)
    if len(info.rank_weight_bytes) > 1:
        sizes = ", ".join(map(format_bytes, info.rank_weight_bytes))
        logger.info("Weights on each rank: %s", sizes)
    if info.not_invariant:
        logger.info("Results can depend on the batch, through: %s", ", ".join(info.not_invariant))


def _log_backend(model: BackendModelConfig) -> None:
    class_name = model.description.class_name
    logger.info("%s runs through %s, eagerly, and has passed its check", class_name, BACKEND_NAME)
    context = model.description.context
    if context.reason:
        logger.warning("The context ends at %d tokens, as %s", context.num_tokens, context.reason)
