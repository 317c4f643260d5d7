"""Loads a model's vision tower, or finds why it must serve text alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from manyrail import sdk
from manyrail.checkpoints.loader import open_tower_weights, weight_cast
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.weights import Weights
from manyrail.config.engine import EngineSettings
from manyrail.layers.attention import PagedAttention
from manyrail.layers.encoder import EncoderSelfAttention
from manyrail.layers.image_tokens import StepImages
from manyrail.layers.linear import ParallelLinear
from manyrail.layers.rope import RotaryEmbedding
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.layers.runtime.tensor_parallel import TensorParallelGroup
from manyrail.layers.runtime.uploader import Uploader
from manyrail.layers.sharding import Shard
from manyrail.models.summary import peak_activation_size
from manyrail.models.transformers.vision import BackendTower
from manyrail.scheduling.encoder_cache import ImageLimits
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.model import Network
from manyrail.sdk.op import BuiltKernel
from manyrail.sdk.vision import VisionTower
from manyrail.utils.numbers import ceil_div, format_bytes
from manyrail.worker.kernel_selector import KernelBuilder
from manyrail.worker.weight_bytes import WeightByteCounter

_MIN_CACHE_TOKENS = 8192
_ORDINARY_TILE_TOKENS = 2048  # only what is larger is given up, to save memory or time
_MEMORY_DIVISOR = 2
_FLOPS_PER_THREAD = 50e9  # a cautious guess, about half of an older core's peak


@dataclass(frozen=True, kw_only=True)
class LoadedTower:
    """A worker's part in serving images."""

    tower: VisionTower
    is_on_this_stage: bool
    """Only the first pipeline stage has the weights."""
    step_images: StepImages
    uses_mrope: bool
    limits: ImageLimits
    kernels: frozenset[BuiltKernel]
    weight_bytes: int
    reserved_bytes: int
    """For the largest tile's activations, and the cached outputs."""


class TowerLoader:
    """It is made before the language model loads with `builder`, and `load` comes after."""

    def __init__(
        self,
        settings: EngineSettings,
        source: ModelSource,
        model_config: ModelConfig,
        platform: sdk.Platform,
        builder: LayerBuilder,
    ) -> None:
        """Raises if `mm_processor_kwargs` are wrong."""
        self._settings = settings
        self._source = source
        self._model_config = model_config
        self._platform = platform
        self._builder = builder
        self._tower = None
        self.no_images_reason = ""
        with self._serving_text_if_unsupported():
            self._tower = self._new_tower()

    def load(self, network: Network, build: KernelBuilder, token_budget: int) -> LoadedTower | None:
        """Returns None if there is a `no_images_reason`."""
        if self._tower is not None:
            assert isinstance(network, sdk.Model)
            # A tower's shapes follow the image, which only the reference is sure to take.
            build = build.anew(only_reference=self._platform.capabilities.static_shapes)
            with self._serving_text_if_unsupported():
                return self._load(self._tower, network, build, token_budget)
        return None

    @contextmanager
    def _serving_text_if_unsupported(self) -> Iterator[None]:
        try:
            yield
        except sdk.Unsupported as reason:
            self.no_images_reason = str(reason)

    @torch.inference_mode()
    def _new_tower(self) -> VisionTower:
        model_config = self._model_config
        if model_config.pooling:
            raise sdk.Unsupported("it is a pooling model")
        if model_config.has_tower and not self._settings.max_images:
            is_text_only = self._settings.language_model_only
            setting = "language_model_only" if is_text_only else "limit_mm_per_prompt"
            raise sdk.Unsupported(f"{setting} allows none")
        tower = model_config.new_tower(self._settings.mm_processor_kwargs or {})
        if isinstance(tower, BackendTower):
            tower.check(self._builder, Uploader(self._platform, self._builder.dtype))
        return tower

    @torch.inference_mode()
    def _load(
        self, tower: VisionTower, network: sdk.Model, build: KernelBuilder, token_budget: int
    ) -> LoadedTower:
        builder = self._builder
        modules = [module for _, module in network.modules()]
        bidirectional = [
            each for each in modules if isinstance(each, PagedAttention) and each.is_bidirectional
        ]
        max_tile_tokens = min(tower.processor.max_tile_tokens, builder.max_model_len)
        if builder.computes_on_host:
            max_tile_tokens = _fit_to_time(tower, max_tile_tokens, self._settings.step_timeout)
        if bidirectional:
            _check_bidirectional(bidirectional, max_tile_tokens, token_budget)
        first_stage = replace(builder.shard, stage=0)
        if tower.num_deepstack_layers >= len(first_stage.layer_range(len(network.layers))):
            raise sdk.Unsupported("the first pipeline stage lacks some layers that the tower feeds")

        limits = _limits_for(max_tile_tokens, token_budget, bool(bidirectional))
        is_on_this_stage = builder.shard.is_first_stage
        weight_counter = WeightByteCounter(build)
        reserved_bytes = 0
        if is_on_this_stage:
            limits, reserved_bytes = self._fit_to_memory(tower, limits)
            try:
                weights = self._open_weights(tower)
                _load_weights(tower, replace(builder, build_op=weight_counter, weights=weights))
            except CheckpointError as error:
                raise sdk.Unsupported(f"its vision tower cannot be loaded: {error}") from None
        return LoadedTower(
            tower=tower,
            is_on_this_stage=is_on_this_stage,
            step_images=builder.step_images,
            uses_mrope=any(isinstance(each, RotaryEmbedding) and each.is_mrope for each in modules),
            limits=limits,
            kernels=frozenset(build.built),
            weight_bytes=weight_counter.total_bytes,
            reserved_bytes=reserved_bytes,
        )

    def _fit_to_memory(self, tower: VisionTower, limits: ImageLimits) -> tuple[ImageLimits, int]:
        """Halves the largest tile until there is room for it. Also returns the bytes to reserve."""
        memory = self._platform.memory()
        while True:
            num_values = _peak_num_values(tower, self._model_config.hidden_size, limits)
            num_bytes = num_values * self._builder.dtype.itemsize
            if memory is None or num_bytes <= memory.free // _MEMORY_DIVISOR:
                return limits, num_bytes
            if limits.max_tile_tokens <= _ORDINARY_TILE_TOKENS:
                raise sdk.Unsupported(
                    f"encoding them would take {format_bytes(num_bytes)}, over half of the free "
                    "memory; bound their size with mm_processor_kwargs"
                )
            limits = _limits_for(
                limits.max_tile_tokens // 2, limits.patches_per_step, limits.needs_whole_spans
            )

    def _open_weights(self, tower: VisionTower) -> Weights:
        if isinstance(tower, BackendTower):  # transformers has loaded them with the rest
            return self._builder.weights
        settings = self._settings
        cast = weight_cast(settings.dtype)
        return open_tower_weights(
            self._source, self._model_config, tower, settings.load_format, cast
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


def _limits_for(max_tile_tokens: int, token_budget: int, needs_whole_spans: bool) -> ImageLimits:
    return ImageLimits(
        max_tile_tokens=max_tile_tokens,
        cache_tokens=max(max_tile_tokens, _MIN_CACHE_TOKENS),
        patches_per_step=token_budget,
        needs_whole_spans=needs_whole_spans,
    )


def _fit_to_time(tower: VisionTower, max_tile_tokens: int, seconds: float) -> int:
    """A tile is encoded in one step, and a step that takes too long fails the whole engine.

    Attention, which is quadratic, is most of a large tile's work.
    """
    configs = [each.config for _, each in tower.modules() if isinstance(each, EncoderSelfAttention)]
    flops_per_pair = sum(4 * config.num_heads * config.head_size for config in configs)
    if not flops_per_pair:
        return max_tile_tokens
    num_flops = seconds * torch.get_num_threads() * _FLOPS_PER_THREAD
    num_tokens = math.sqrt(num_flops / flops_per_pair) / _patches_per_token(tower)
    return int(min(max_tile_tokens, max(num_tokens, _ORDINARY_TILE_TOKENS)))


def _patches_per_token(tower: VisionTower) -> int:
    return ceil_div(tower.processor.max_tile_patches, tower.processor.max_tile_tokens)


def _peak_num_values(tower: VisionTower, hidden_size: int, limits: ImageLimits) -> int:
    max_patches = _patches_per_token(tower) * limits.max_tile_tokens
    num_feature_rows = limits.cache_tokens + 2 * limits.patches_per_step  # and a step's copies
    feature_size = (1 + tower.num_deepstack_layers) * hidden_size
    return max_patches * peak_activation_size(tower) + num_feature_rows * feature_size


def _load_weights(tower: VisionTower, builder: LayerBuilder) -> None:
    """The ranks share the tower if their number divides it. Otherwise each has all of it."""
    linears = [module for _, module in tower.modules() if isinstance(module, ParallelLinear)]
    if not all(split.supports(builder.shard.tp_size) for each in linears for split in each.splits):
        builder = replace(builder, shard=Shard(), tp_group=TensorParallelGroup())
    tower.load(replace(builder, lora_layers=None), "")
    builder.weights.check_all_loaded()
