"""The engine that a simulation stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from manyrail.scheduling.encoder_cache import ImageLimits


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """An engine's limits and features, which are far smaller than a real one's."""

    groups: Mapping[int | None, int] = field(default_factory=lambda: {None: 16})
    """Each cache group's number of blocks, by its window."""
    block_size: int = 4
    max_num_seqs: int = 6
    token_budget: int = 16
    policy: str = "fcfs"
    steps_in_flight: int = 1
    num_micro_batches: int = 1
    host_blocks: int = 0
    state_blocks: int = 0
    max_loras: int = 0
    draft_odds: float | None = None
    """How likely a draft token is to be right. None turns speculative decoding off."""
    image_limits: ImageLimits | None = None
    is_pooling: bool = False
