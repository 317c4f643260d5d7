"""From what each rank reports to one plan for all of them. Imports no torch."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from manyrail.checkpoints.description import ModelDescription
from manyrail.engine.info import EngineInfo
from manyrail.engine.memory import plan_cache
from manyrail.engine.negotiation import Agreement
from manyrail.engine.settings import EngineSettings
from manyrail.sdk import Capabilities, Memory
from manyrail.sdk.op import BuiltKernel

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RankReport:
    """What a rank found when it had loaded its part of the model."""

    platform: str
    device: str
    capabilities: Capabilities
    agreed: Agreement
    kernels: list[BuiltKernel]
    block_bytes: list[tuple[int | None, int]]
    """Each cache group's window, and the size of its blocks on this rank."""
    cache_budget: int
    memory: Memory | None


def plan_engine(
    settings: EngineSettings, model: ModelDescription, reports: Sequence[RankReport]
) -> EngineInfo:
    (report,) = reports
    can, kernels = report.capabilities, report.kernels
    plan = plan_cache(
        settings, model, report.agreed, dict(report.block_bytes), report.cache_budget, report.memory
    )
    info = EngineInfo(
        platform=report.platform,
        device=report.device,
        steps_in_flight=can.steps_in_flight,
        memory_bound_tokens=can.memory_bound_tokens,
        suppliers={op: [k.supplier for k in kernels if k.op == op] for op, *_ in kernels},
        not_invariant=[str(kernel) for kernel in kernels if not kernel.invariant],
        **vars(report.agreed),
        **vars(plan),
    )
    _log_plan(settings, model, info)
    return info


def _log_plan(settings: EngineSettings, model: ModelDescription, info: EngineInfo) -> None:
    fitted = settings.max_model_len is None and info.max_model_len < model.default_length
    note = f" (the model's context of {model.default_length:,} would not fit the cache)" * fitted
    logger.info("%s on %s%s", settings.model, info.summary(), note)
    if info.not_invariant:
        logger.info("Results can depend on the batch, through: %s", ", ".join(info.not_invariant))
