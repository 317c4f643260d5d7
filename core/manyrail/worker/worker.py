"""One device's part of an engine: its platform, its shard of the model, and its KV cache."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from manyrail import sdk
from manyrail.checkpoints.loader import open_weights, weight_cast
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.weights import Weights
from manyrail.config.engine import EngineSettings
from manyrail.config.placement import Placement
from manyrail.discovery import Plugins
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.layers.runtime.lora import LoraLayers
from manyrail.layers.runtime.tensor_parallel import TensorParallelGroup
from manyrail.layers.sharding import Shard
from manyrail.models.transformers.model import BackendModelConfig
from manyrail.planning.engine_plan import WorkerReport
from manyrail.planning.info import EngineInfo
from manyrail.planning.kv_cache import CacheGroup, available_cache_bytes
from manyrail.planning.lora import check_room_for_adapters
from manyrail.planning.resolve import (
    ResolvedConfig,
    allows_bfloat16,
    allows_int16,
    check_features,
    check_parallel_sizes,
    resolve_config,
)
from manyrail.sdk.step import ChunkMasks, DraftPlan, StepPlan, StepResult
from manyrail.utils.cleanup import closing_on_error
from manyrail.worker.block_copy import copy_blocks
from manyrail.worker.kernel_selector import REFERENCE, KernelBuilder, Suppliers
from manyrail.worker.kv_offload import HostCache
from manyrail.worker.model_loader import LoadedModel, load_model, return_freed_memory
from manyrail.worker.model_runner import ModelRunner
from manyrail.worker.pipeline import PipelineTransport
from manyrail.worker.platform import open_platform
from manyrail.worker.pooling_runner import EncoderRunner, LastTokenRunner, PoolingRunner
from manyrail.worker.process_groups import ProcessGroups
from manyrail.worker.profiling import activation_bytes, graph_bytes
from manyrail.worker.shapes import StepShapes
from manyrail.worker.tower_loader import TowerLoader
from manyrail.worker.warm_up import WarmUp
from manyrail.worker.whole_model import WholeModelLoader

logger = logging.getLogger(__name__)


class Worker:
    """Owns one device.

    It loads its shard of the model when it is made, and says in `report` what it found. Once all
    workers' reports have been turned into one plan, `initialize_cache` readies it for steps.
    The workers of a replica wait for one another, both while they load and in every step.
    """

    _kernel_builder_class = KernelBuilder
    _compiles_whole_model = True

    def __init__(
        self,
        settings: EngineSettings,
        source: ModelSource,
        model_config: ModelConfig,
        plugins: Plugins,
        placement: Placement,
    ) -> None:
        check_features(settings, model_config)
        check_parallel_sizes(settings, model_config)
        self._settings = settings
        self._model_config = model_config
        self._processors = plugins.processors
        self._is_first_rank = placement.rank == 0

        entry = plugins.choose_platform(settings.platform)
        platform, suppliers = open_platform(plugins, entry, settings.platform_options, placement)
        self.platform = platform
        self._whole_model_loader = WholeModelLoader(entry.name, platform, settings, model_config)
        with closing_on_error(platform.close):
            self.report = self._load(entry.name, source, placement, suppliers)

    @torch.inference_mode()
    def initialize_cache(self, info: EngineInfo) -> None:
        """Allocates the KV cache that was planned, and warms up if the platform needs that."""
        caches = self._model.all_caches
        for cache, pool in zip(caches, info.all_pools, strict=True):
            cache.allocate(pool.num_blocks)
        self._host_cache = HostCache(caches, [pool.num_host_blocks for pool in info.all_pools])
        shapes = replace(self._shapes, max_model_len=info.max_model_len)
        self.runner = self._new_runner(self._model, shapes)
        capabilities = self.platform.capabilities
        if capabilities.needs_warm_up and self._settings.warm_up:
            verifies_drafts = self._settings.speculative_config is not None
            warm_up = WarmUp(capabilities, self._model, shapes, info, verifies_drafts)
            warm_up.run(self._execute, shows_progress=self._is_first_rank)

    def forward(self, plan: StepPlan) -> None:
        if plan.swaps:
            self._host_cache.swap(plan.swaps)
        if plan.copies:
            copy_blocks(self._model.caches, plan.copies)
        self._forward_output: Any = self.runner.forward(plan)

    def sample(self, grammar_masks: ChunkMasks) -> Callable[[], StepResult]:
        """Follows each `forward` on the last stage. Calling the result waits for the step."""
        step = self._forward_output
        assert step is not None, "only the last stage samples"
        self._forward_output = None  # or its tensors would outlive the next forward pass
        return self.runner.sample(step, grammar_masks)

    def draft(self, plan: DraftPlan) -> list[list[int]]:
        assert isinstance(self.runner, ModelRunner) and self.runner.mtp, "no MTP head is loaded"
        if plan.swaps:
            self._host_cache.swap(plan.swaps)
        return self.runner.mtp.draft(plan.rounds)

    def close(self) -> None:
        platform = self.platform
        self._process_groups.close()
        vars(self).clear()
        gc.collect()  # kernels may hold one another in cycles
        platform.close()
        return_freed_memory()

    def _execute(self, plan: StepPlan | DraftPlan) -> None:
        if isinstance(plan, DraftPlan):
            self.draft(plan)
            return
        self.forward(plan)
        if self._forward_output is not None:
            wait = self.sample({})
            wait()

    def _new_runner(self, model: LoadedModel, shapes: StepShapes) -> ModelRunner | PoolingRunner:
        pooling = self._model_config.pooling
        if pooling is None:
            return ModelRunner(self.platform, model, shapes, self._processors)
        if self._model_config.is_encoder:
            return EncoderRunner(self.platform, model, shapes, pooling.modes)
        return LastTokenRunner(self.platform, model, shapes)

    def _load(
        self, platform_name: str, source: ModelSource, placement: Placement, suppliers: Suppliers
    ) -> WorkerReport:
        """Loads the model, and measures the memory that it leaves for the cache."""
        settings = self._settings
        model_config = self._model_config
        platform = self.platform
        capabilities = platform.capabilities

        memory_before = platform.memory()
        model, config = self._load_model(source, placement, suppliers, memory_before)
        self._model = model
        self._shapes = StepShapes(
            max_num_seqs=config.max_num_seqs,
            max_model_len=settings.max_model_len or model_config.default_max_model_len,
            block_size=config.block_size,
            index_dtype=capabilities.index_dtype,
            buckets=capabilities.token_buckets
            if capabilities.static_shapes or model.capture
            else (),
            max_mtp_drafts=settings.num_mtp_drafts,
        )

        reserved_bytes = activation_bytes(platform, model_config, model, config, self._shapes)
        reserved_bytes += graph_bytes(platform, model, config, self._shapes, self._new_runner)
        reserved_bytes += model.tower.reserved_bytes if model.tower else 0
        memory = platform.memory()
        model_bytes = max(0, memory_before.free - memory.free) if memory_before and memory else 0
        return WorkerReport(
            platform=platform_name,
            device=platform.describe(),
            capabilities=capabilities,
            config=config,
            kernels=model.kernels,
            kernel_uses=list(model.kernel_uses),
            weight_bytes=model.weight_bytes,
            cache_groups=[
                CacheGroup(cache.spec.sliding_window, cache.bytes_per_block)
                for cache in model.caches
            ],
            state_bytes=model.states.bytes_per_block if model.states else 0,
            cache_budget=available_cache_bytes(
                settings, memory, capabilities.cache_memory_share, model_bytes, reserved_bytes
            ),
            memory=memory,
            host_free=sdk.host_memory().free // placement.local_world_size,
            image_limits=model.tower.limits if model.tower else None,
            no_images_reason=model.no_images_reason,
        )

    def _load_model(
        self,
        source: ModelSource,
        placement: Placement,
        suppliers: Suppliers,
        memory: sdk.Memory | None,
    ) -> tuple[LoadedModel, ResolvedConfig]:
        """The checkpoint's files are unmapped when this returns."""
        settings = self._settings
        model_config = self._model_config
        platform = self.platform
        capabilities = platform.capabilities

        weights = self._open_weights(source)
        weight_dtype = str(weights.dtype).removeprefix("torch.")
        config = resolve_config(settings, model_config, weight_dtype, capabilities)
        config = replace(config, weight_dtype=weights.quantization or weight_dtype)
        check_room_for_adapters(settings, model_config, config.dtype, memory)

        dtype = getattr(torch, config.dtype)
        build = self._kernel_builder_class(
            platform,
            suppliers,
            dtype,
            attention_backend=_attention_backend(settings, config, capabilities),
            allow_bfloat16=allows_bfloat16(
                settings.dtype, config.weight_dtype, weights.quantization, capabilities
            ),
            allow_int16=allows_int16(settings.dtype, model_config, config),
        )

        stage, rank = divmod(placement.rank, settings.tensor_parallel_size)
        shard = Shard(
            tp_rank=rank,
            tp_size=settings.tensor_parallel_size,
            stage=stage,
            num_stages=settings.pipeline_parallel_size,
            is_quantized=model_config.quantization is not None,
        )
        groups = self._join_ranks(placement, shard, build)
        self._process_groups = groups
        pipeline = None
        if groups.pipeline_parallel:
            pipeline = PipelineTransport(
                groups.pipeline_parallel, shard, model_config.hidden_size, dtype, platform.device
            )

        lora_layers = None
        if settings.enable_lora:
            lora_layers = LoraLayers(settings.max_loras, settings.max_lora_rank)
        builder = LayerBuilder(
            weights=weights,
            build_op=build,
            device=platform.device,
            dtype=dtype,
            cache_dtype=getattr(torch, config.cache_dtype),
            block_size=config.block_size,
            max_model_len=settings.max_model_len or model_config.default_max_model_len,
            shard=shard,
            tp_group=TensorParallelGroup(groups.tensor_parallel),
            round_inputs=settings.dtype != "float32",
            lora_layers=lora_layers,
            computes_on_host=capabilities.computes_on_host,
            max_tensor_bytes=capabilities.limits.tensor_bytes,
        )
        return self._load_layers(source, builder, build, pipeline, config), config

    # A dry run replaces these steps.

    def _open_weights(self, source: ModelSource) -> Weights:
        settings = self._settings
        capabilities = self.platform.capabilities
        if isinstance(self._model_config, BackendModelConfig):
            from manyrail.models.transformers.runtime.weights import PretrainedWeights

            return PretrainedWeights(source, settings, getattr(torch, capabilities.index_dtype))
        with_mtp = settings.num_mtp_drafts > 0
        return open_weights(
            source,
            self._model_config,
            settings.load_format,
            weight_cast(settings.dtype),
            settings.quantization,
            with_mtp,
            capabilities.packs_narrow_codes,
        )

    def _join_ranks(
        self, placement: Placement, shard: Shard, build: KernelBuilder
    ) -> ProcessGroups:
        return ProcessGroups(placement, shard, build, self.platform.capabilities.collectives)

    def _load_layers(
        self,
        source: ModelSource,
        builder: LayerBuilder,
        build: KernelBuilder,
        pipeline: PipelineTransport | None,
        config: ResolvedConfig,
    ) -> LoadedModel:
        settings = self._settings
        model_config = self._model_config
        platform = self.platform
        if whole := self._whole_model_loader.load(
            source, builder, build, compiles=self._compiles_whole_model
        ):
            return whole
        # transformers' modules run ops that no kernel has declared capturable.
        is_eager = settings.enforce_eager or isinstance(model_config, BackendModelConfig)
        is_eager |= model_config.is_encoder  # `sdk.EncoderAttention` is never captured
        capture = None if is_eager else platform.capture()
        with_mtp = settings.num_mtp_drafts > 0
        tower_loader = TowerLoader(settings, source, model_config, platform, builder)
        model = load_model(model_config, builder, build, capture, pipeline, with_mtp)
        if tower := tower_loader.load(model.network, build, config.max_num_batched_tokens):
            return model.with_tower(tower)
        return replace(model, no_images_reason=tower_loader.no_images_reason)


def _attention_backend(
    settings: EngineSettings, config: ResolvedConfig, capabilities: sdk.Capabilities
) -> str | None:
    if config.cache_dtype in capabilities.cache_dtypes:
        return settings.attention_backend
    logger.warning("The platform has no %s cache, so the reference attends", config.cache_dtype)
    return REFERENCE
