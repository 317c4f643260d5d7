"""Warns where a model or its settings go beyond a limit that a supplier declares."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.config.engine import EngineSettings
from manyrail.layers.rope import RotaryEmbedding
from manyrail.planning.info import EngineInfo
from manyrail.sdk import Limits

logger = logging.getLogger(__name__)

_SETTINGS = {
    "context": "max_model_len",
    "position": "max_model_len",
    "num_blocks": "num_kv_blocks",
    "cache_bytes": "kv_cache_memory_bytes",
    "num_state_slots": "num_state_blocks",
    "num_seqs": "max_num_seqs",
    "num_edits": "max_num_seqs",
    "num_tokens": "max_num_batched_tokens",
    "num_queries": "max_num_batched_tokens",
    "lora_rank": "max_lora_rank",
    "num_lora_slots": "max_loras",
}
"""What to lower, for each axis that one setting decides."""


@dataclass(frozen=True, kw_only=True)
class KernelUse:
    """A kernel, and the layers of one shape that it was built for."""

    op: str
    supplier: str
    limits: Limits
    sizes: dict[str, int]
    """Those that the layer itself decides, by axis."""
    block_bytes: int = 0
    """Of one layer's block, if the op has a cache."""
    is_recurrent: bool = False


def warn_beyond_limits(
    settings: EngineSettings,
    model: ModelConfig,
    info: EngineInfo,
    platform_limits: Limits,
    uses: Sequence[KernelUse],
) -> None:
    """Logs each limit that is exceeded once, with the largest size that exceeds it."""
    if not any(limits.declared() for limits in (platform_limits, *(use.limits for use in uses))):
        return
    planned = _planned_sizes(settings, model, info)
    sizes_of_uses = [_sizes_in_use(use, settings, model, info) for use in uses]
    overall = _largest([planned, *sizes_of_uses])

    claims: dict[tuple[str, Limits], list[dict[str, int]]] = {
        (f"the {info.platform} platform", platform_limits): [overall]
    }
    for use, sizes in zip(uses, sizes_of_uses, strict=True):
        # A kernel is not told all that concerns it: a router, its number of experts, for one.
        claim = (f"{use.supplier}'s {use.op} kernel", use.limits)
        claims.setdefault(claim, []).append(overall | sizes)

    for (owner, limits), all_sizes in claims.items():
        sizes = _largest(all_sizes)
        for axis, limit in limits.exceeded(sizes).items():
            problem = f"{axis} can reach {sizes[axis]:,}, but {owner} declares a limit of {limit:,}"
            remedy = f"; lower {_SETTINGS[axis]}" if axis in _SETTINGS else ""
            logger.warning("%s, so results may be wrong%s", problem, remedy)


def _planned_sizes(
    settings: EngineSettings, model: ModelConfig, info: EngineInfo
) -> dict[str, int]:
    """The sizes that are the same for every layer."""
    max_step_tokens = _max_step_tokens(model, info)
    ropes = [each for _, each in model.new_model().modules() if isinstance(each, RotaryEmbedding)]
    sizes = {
        "context": info.max_model_len,
        "position": info.max_model_len if ropes else 0,
        "rope_base": max((int(rope.config.theta) for rope in ropes), default=0),
        "num_blocks": max((pool.num_blocks for pool in info.pools), default=0),
        "window": max((pool.window or 0 for pool in info.pools), default=0),
        "num_state_slots": info.state_pool.num_blocks if info.state_pool else 0,
        "num_seqs": info.max_running_seqs,
        "num_tokens": max_step_tokens,
        "num_queries": min(max_step_tokens, info.max_model_len),
        "head_size": max(model.head_sizes, default=0),
        "vocab_size": model.vocab_size,
    }
    if model.pooling is None:  # biases, stop tokens, and bad words with and without a space
        edits_per_row = 2 * (settings.max_token_rules + settings.max_stop_strings)
        sizes["num_edits"] = info.max_running_seqs * min(edits_per_row, model.vocab_size)
    if settings.enable_lora:
        sizes |= {"lora_rank": settings.max_lora_rank, "num_lora_slots": settings.max_loras}
    return sizes


def _max_step_tokens(model: ModelConfig, info: EngineInfo) -> int:
    """An encoder takes a prompt whole, even one above the token budget."""
    return max(info.max_num_batched_tokens, info.max_model_len if model.is_encoder else 0)


def _sizes_in_use(
    use: KernelUse, settings: EngineSettings, model: ModelConfig, info: EngineInfo
) -> dict[str, int]:
    """A layer's own sizes, with those of its cache and of its largest activations."""
    sizes = use.sizes
    rows = _max_step_tokens(model, info)
    heads_width = sizes.get("num_heads", 0) * sizes.get("head_size", 0)
    widths = [sizes.get("in_features", 0), sizes.get("out_features", 0), heads_width]
    vocab_shard = model.vocab_size / settings.tensor_parallel_size
    if math.isclose(sizes.get("out_features", 0), vocab_shard, rel_tol=0.01):
        rows = info.max_running_seqs  # the LM head gets only the rows that are sampled
    num_elements = rows * max(widths)
    itemsize = 4 if info.dtype == "float32" else 2
    in_step = {}
    if num_elements:  # or else its width is unknown, and the model's largest stands in
        in_step = {"tensor_elements": num_elements, "tensor_bytes": num_elements * itemsize}

    if use.is_recurrent and info.state_pool:
        in_step["cache_bytes"] = info.state_pool.num_blocks * use.block_bytes
    elif use.block_bytes:
        window = sizes.get("window") or None
        counts = [pool.num_blocks for pool in info.pools if pool.window == window]
        in_step["num_blocks"] = max(counts, default=0)
        in_step["cache_bytes"] = in_step["num_blocks"] * use.block_bytes
    return _largest([sizes, in_step])


def _largest(all_sizes: Iterable[Mapping[str, int]]) -> dict[str, int]:
    largest: dict[str, int] = {}
    for sizes in all_sizes:
        for axis, size in sizes.items():
            largest[axis] = max(size, largest.get(axis, 0))
    return largest
