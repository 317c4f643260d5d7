"""From settings to a runner with its cache allocated."""

import logging
from dataclasses import replace

import torch

from manyrail import sdk
from manyrail.checkpoints.description import ModelDescription
from manyrail.checkpoints.opening import open_weights
from manyrail.checkpoints.source import ModelSource
from manyrail.engine.info import EngineInfo
from manyrail.engine.memory import cache_budget, plan_cache, step_bytes
from manyrail.engine.negotiation import Agreement, negotiate
from manyrail.engine.settings import EngineSettings
from manyrail.execution.kernels import REFERENCE, KernelBuilder, Suppliers
from manyrail.execution.loading import LoadedModel, load_model
from manyrail.execution.profiling import run_largest_step
from manyrail.execution.runner import PROMPT_LOGIT_ROWS, ModelRunner
from manyrail.execution.shapes import StepShapes
from manyrail.models.parts import Parts

logger = logging.getLogger(__name__)


def start_runner(
    settings: EngineSettings,
    source: ModelSource,
    model: ModelDescription,
    platform_name: str,
    platform: sdk.Platform,
    suppliers: Suppliers,
) -> tuple[ModelRunner, EngineInfo]:
    can, before = platform.capabilities, platform.memory()
    agreed, loaded = _load(settings, source, model, platform, suppliers)

    buckets = can.token_buckets if can.static_shapes or loaded.capture else ()
    longest = settings.max_model_len or model.default_length
    shapes = StepShapes(agreed.max_num_seqs, longest, agreed.block_size, can.index_dtype, buckets)
    reserve = _step_reserve(platform, model, loaded, agreed, shapes)

    memory = platform.memory()
    model_bytes = max(0, before.free - memory.free) if before and memory else 0
    budget = cache_budget(settings, memory, can.cache_memory_share, model_bytes, reserve)
    block_bytes = {cache.spec.sliding_window: cache.bytes_per_block for cache in loaded.caches}
    plan = plan_cache(settings, model, agreed, block_bytes, budget, memory)
    with torch.inference_mode():
        for cache, pool in zip(loaded.caches, plan.pools, strict=True):
            cache.allocate(pool.num_blocks)

    info = EngineInfo(
        platform=platform_name,
        device=platform.describe(),
        suppliers={
            op: [kernel.supplier for kernel in loaded.kernels if kernel.op == op]
            for op, *_ in loaded.kernels
        },
        not_invariant=[str(kernel) for kernel in loaded.kernels if not kernel.invariant],
        **vars(agreed),
        **vars(plan),
    )
    _log_plan(settings, model, info)
    return ModelRunner(platform, loaded, replace(shapes, max_model_len=plan.max_model_len)), info


def _load(
    settings: EngineSettings,
    source: ModelSource,
    model: ModelDescription,
    platform: sdk.Platform,
    suppliers: Suppliers,
) -> tuple[Agreement, LoadedModel]:
    cast = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    weights = open_weights(source, model, settings.load_format, cast, settings.quantization)
    weight_dtype = str(weights.dtype).removeprefix("torch.")
    agreed = negotiate(settings, model, weight_dtype, platform.capabilities)
    agreed = replace(agreed, weight_dtype=weights.quantization or weight_dtype)
    dtype = getattr(torch, agreed.dtype)
    build = KernelBuilder(
        platform, suppliers, dtype, _attention_backend(settings, agreed, platform)
    )
    return agreed, load_model(
        Parts(model, weights, build, platform.device, round_inputs=settings.dtype != "float32"),
        build,
        agreed.block_size,
        getattr(torch, agreed.cache_dtype),
        settings.max_model_len or model.default_length,
        None if settings.enforce_eager else platform.capture(),
    )


def _attention_backend(
    settings: EngineSettings, agreed: Agreement, platform: sdk.Platform
) -> str | None:
    if agreed.cache_dtype in platform.capabilities.cache_dtypes:
        return settings.attention_backend
    logger.warning("The platform has no %s cache, so the reference attends", agreed.cache_dtype)
    return REFERENCE


def _step_reserve(
    platform: sdk.Platform,
    model: ModelDescription,
    loaded: LoadedModel,
    agreed: Agreement,
    shapes: StepShapes,
) -> int:
    """The memory to keep back from the cache: measured where the platform can, else worked out."""
    budget = agreed.max_num_batched_tokens
    peak = platform.peak_bytes(lambda: run_largest_step(platform, loaded, shapes, budget))
    if peak is not None:
        return peak + peak // 4  # captured steps keep memory of their own
    return step_bytes(
        model, agreed, sum(map(shapes.padded, (shapes.max_num_seqs, PROMPT_LOGIT_ROWS)))
    )


def _log_plan(settings: EngineSettings, model: ModelDescription, info: EngineInfo) -> None:
    fitted = settings.max_model_len is None and info.max_model_len < model.default_length
    note = f" (the model's context of {model.default_length:,} would not fit the cache)" * fitted
    logger.info("%s on %s%s", settings.model, info.summary(), note)
    if info.not_invariant:
        logger.info("Results can depend on the batch, through: %s", ", ".join(info.not_invariant))
