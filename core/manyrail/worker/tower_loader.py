"""Loads a model's vision tower, or finds why it must serve text alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from manyrail import sdk
from manyrail.checkpoints.weights import Weights
from manyrail.layers.attention import PagedAttention
from manyrail.layers.image_tokens import StepImages
from manyrail.layers.linear import ParallelLinear
from manyrail.layers.rope import RotaryEmbedding
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.layers.runtime.tensor_parallel import TensorParallelGroup
from manyrail.layers.sharding import Shard
from manyrail.models.summary import peak_activation_size
from manyrail.scheduling.encoder_cache import ImageLimits
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.vision import VisionTower
from manyrail.utils.numbers import ceil_div, format_bytes
from manyrail.worker.weight_bytes import WeightByteCounter

_MIN_CACHE_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class LoadedTower:
    """A worker's part in serving images."""

    tower: VisionTower
    is_on_this_stage: bool
    """Only the first pipeline stage has the weights."""
    step_images: StepImages
    uses_mrope: bool
    limits: ImageLimits
    weight_bytes: int
    reserved_bytes: int
    """For the largest tile's activations, and the cached outputs."""


@torch.inference_mode()
def load_tower(
    tower: VisionTower,
    network: sdk.Model,
    builder: LayerBuilder,
    open_weights: Callable[[], Weights],
    token_budget: int,
    memory: sdk.Memory | None,
) -> LoadedTower:
    """`network` has been loaded with `builder`. Raises `Unsupported` if it cannot take images."""
    modules = [module for _, module in network.modules()]
    bidirectional = [
        each for each in modules if isinstance(each, PagedAttention) and each.is_bidirectional
    ]
    max_tile_tokens = min(tower.processor.max_tile_tokens, builder.max_model_len)
    if bidirectional:
        _check_bidirectional(bidirectional, max_tile_tokens, token_budget)
    first_stage = replace(builder.shard, stage=0)
    if tower.num_deepstack_layers >= len(first_stage.layer_range(len(network.layers))):
        raise sdk.Unsupported("the first pipeline stage lacks some layers that the tower feeds")

    limits = ImageLimits(max(max_tile_tokens, _MIN_CACHE_TOKENS), token_budget, bool(bidirectional))
    is_on_this_stage = builder.shard.is_first_stage
    weight_counter = WeightByteCounter(builder.build_op)
    reserved_bytes = 0
    if is_on_this_stage:
        num_values = _peak_num_values(tower, network.hidden_size, max_tile_tokens, limits)
        reserved_bytes = num_values * builder.dtype.itemsize
        _check_room(reserved_bytes, memory)
        try:
            _load_weights(tower, replace(builder, build_op=weight_counter, weights=open_weights()))
        except CheckpointError as error:
            raise sdk.Unsupported(f"its vision tower cannot be loaded: {error}") from None
    return LoadedTower(
        tower=tower,
        is_on_this_stage=is_on_this_stage,
        step_images=builder.step_images,
        uses_mrope=any(isinstance(each, RotaryEmbedding) and each.is_mrope for each in modules),
        limits=limits,
        weight_bytes=weight_counter.total_bytes,
        reserved_bytes=reserved_bytes,
    )


def _check_bidirectional(
    layers: list[PagedAttention], max_tile_tokens: int, token_budget: int
) -> None:
    if max_tile_tokens > token_budget:
        raise sdk.Unsupported(
            f"an image's {max_tile_tokens} tokens must share one step, "
            f"but max_num_batched_tokens is {token_budget}"
        )
    kernels = [layer.kernel for layer in layers if hasattr(layer, "kernel")]  # those of this stage
    if any("bidirectional" not in kernel.features for kernel in kernels):
        raise sdk.Unsupported(
            "the attention kernel does not declare bidirectional; give attention_backend=reference"
        )


def _peak_num_values(
    tower: VisionTower, hidden_size: int, max_tile_tokens: int, limits: ImageLimits
) -> int:
    processor = tower.processor
    max_patches = ceil_div(processor.max_tile_patches * max_tile_tokens, processor.max_tile_tokens)
    num_feature_rows = limits.cache_tokens + 2 * limits.patches_per_step  # and a step's copies
    feature_size = (1 + tower.num_deepstack_layers) * hidden_size
    return max_patches * peak_activation_size(tower) + num_feature_rows * feature_size


def _check_room(reserved_bytes: int, memory: sdk.Memory | None) -> None:
    if memory is not None and 2 * reserved_bytes > memory.free:
        raise sdk.Unsupported(
            f"the largest image would take {format_bytes(reserved_bytes)}, over half of the free "
            "memory; bound it with mm_processor_kwargs or max_model_len"
        )


def _load_weights(tower: VisionTower, builder: LayerBuilder) -> None:
    """The ranks share the tower if their number divides it. Otherwise each has all of it."""
    linears = [module for _, module in tower.modules() if isinstance(module, ParallelLinear)]
    if not all(split.supports(builder.shard.tp_size) for each in linears for split in each.splits):
        builder = replace(builder, shard=Shard(), tp_group=TensorParallelGroup())
    tower.load(replace(builder, lora_layers=None), "")
    builder.weights.check_all_loaded()
