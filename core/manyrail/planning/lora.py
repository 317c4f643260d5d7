"""Checks that the LoRA slots fit the device."""

import logging

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.config.engine import EngineSettings
from manyrail.sdk import Memory
from manyrail.sdk.errors import SettingsError
from manyrail.utils.numbers import format_bytes

logger = logging.getLogger(__name__)


def adapter_bytes(settings: EngineSettings, model: ModelConfig, dtype: str) -> int:
    """The least that one worker's LoRA slots take."""
    if not settings.enable_lora:
        return 0
    values_per_rank = sum(
        target.input_size + outputs
        for target in model.lora_targets.values()
        for outputs in target.output_sizes.values()
    )
    itemsize = 4 if dtype == "float32" else 2
    # Workers share them as they do the weights. Each holds a little more, and kernels may pad.
    num_values = settings.max_loras * settings.max_lora_rank * values_per_rank
    return num_values * itemsize // settings.num_ranks


def check_room_for_adapters(
    settings: EngineSettings, model: ModelConfig, dtype: str, memory: Memory | None
) -> None:
    """Refuses LoRA slots that would not fit, before loading them gets the process killed."""
    if not settings.enable_lora:
        return
    count = settings.max_loras
    rank = settings.max_lora_rank
    size = adapter_bytes(settings, model, dtype)
    needs = f"slots for {count} adapters of rank {rank} take at least {format_bytes(size)}"
    if memory is not None and size > memory.free:
        raise SettingsError(
            f"{needs}, but {format_bytes(memory.free)} is free; lower max_loras or max_lora_rank"
        )
    logger.info("LoRA: %s", needs)
