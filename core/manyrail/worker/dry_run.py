"""A worker that goes through a real start's loading with no weights, to report what it would."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from manyrail import sdk
from manyrail.checkpoints.loader import open_weight_shapes, weight_cast
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.weights import DummyWeights, Weights
from manyrail.config.engine import EngineSettings
from manyrail.config.placement import Placement
from manyrail.discovery import Plugins
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.layers.sharding import Shard
from manyrail.models.transformers.model import BackendModelConfig, TransformersModel
from manyrail.planning.engine_plan import WorkerReport
from manyrail.planning.lora import adapter_bytes
from manyrail.planning.resolve import ResolvedConfig
from manyrail.sdk.errors import SettingsError
from manyrail.utils.numbers import format_bytes
from manyrail.worker.kernel_selector import REFERENCE, KernelBuilder, LayerNeeds, Suppliers
from manyrail.worker.model_loader import LoadedModel
from manyrail.worker.pipeline import PipelineTransport
from manyrail.worker.process_groups import ProcessGroups
from manyrail.worker.worker import Worker

_COMPOSED_OPS = (
    sdk.AddNorm,
    sdk.QkNormRope,
    sdk.GatedMlp,
    sdk.QuantizedGatedMlp,
    sdk.BatchedLinear,
    sdk.TiedEmbedding,
    sdk.Experts,
    sdk.QuantizedExperts,
    sdk.Sampler,
)
"""Those whose reference kernel only builds other ops."""


class _UnusedPlatform(sdk.Platform):
    """A platform that runs nothing, and whose free memory is as if `taken_bytes` were in use."""

    def __init__(self, platform: sdk.Platform, taken_bytes: int) -> None:
        self._platform = platform
        self._memory = platform.memory()
        self.capabilities = platform.capabilities
        self._taken_bytes = taken_bytes

    @property
    def device(self) -> torch.device:
        return self._platform.device

    def describe(self) -> str:
        return self._platform.describe()

    def memory(self) -> sdk.Memory | None:
        memory = self._memory
        return memory and memory._replace(free=max(0, memory.free - self._taken_bytes))

    def take(self, model_bytes: int) -> None:
        memory = self.memory()
        if memory is not None and model_bytes > memory.free:
            raise SettingsError(
                f"a rank's part of the model takes {format_bytes(model_bytes)}, but "
                f"{format_bytes(memory.free)} is free; quantize it, or use more devices"
            )
        self._taken_bytes += model_bytes

    def capture(self) -> sdk.Capture | None:
        return self._platform.capture()

    def close(self) -> None:
        self._platform.close()


class _CacheKernelBuilder(KernelBuilder):
    """Builds the caches, whose kernels choose the size of a block, and nothing else."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rope_table_bytes: dict[int, int] = {}  # by id, as layers share a table

    def __call__(self, contract: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(contract, type) and issubclass(contract, sdk.Cache):
            return super().__call__(contract, *args, **kwargs)
        if contract in (sdk.Rope, sdk.QkNormRope):
            self.rope_table_bytes[id(args[-1])] = args[-1].nbytes
        self._choose(contract, *args, **kwargs)
        return _NoKernel()

    def _choose(self, contract: Any, /, *args: Any, **kwargs: Any) -> None:
        """Records the kernel that a real start would try first, so that its limits are checked."""
        layer = LayerNeeds.of(contract, *args, **kwargs)
        for candidate in self._suppliers.candidates(contract):
            if reason := candidate.refusal(layer):
                self._log_declined(candidate.supplier, contract.name, reason)
                continue
            self._record_use(contract, candidate.supplier, candidate.kernel_class, layer, args)
            if candidate.supplier == REFERENCE and contract in _COMPOSED_OPS:
                context = self._context(None, build=self, fallback=self)
                candidate.kernel_class(context, *args, **kwargs)
            return


class _NoKernel:
    """Layers keep a kernel's methods for later."""

    def __getattr__(self, name: str) -> "_NoKernel":
        return self


class _AttentionAlone(TransformersModel):
    """A model of the transformers backend, without transformers' modules."""

    def load(self, builder: LayerBuilder, path: str) -> None:
        pass


class DryRunWorker(Worker):
    """Good only for its `report`. It joins no other rank, and builds only the caches' kernels."""

    _kernel_builder_class = _CacheKernelBuilder
    _compiles_whole_model = False

    def __init__(
        self,
        settings: EngineSettings,
        source: ModelSource,
        model_config: ModelConfig,
        plugins: Plugins,
        placement: Placement,
        taken_bytes: int = 0,
    ) -> None:
        """`taken_bytes` would be in use on the device already, by a draft model."""
        self._taken_bytes = taken_bytes
        self._backend_bytes = 0
        if isinstance(model_config, BackendModelConfig):
            # Its layers and its tower are checked by running them, so only their caches are made.
            settings = replace(settings, language_model_only=True)
            new_model = partial(_AttentionAlone, model_config.description)
            model_config = replace(model_config, new_model=new_model)
        super().__init__(settings, source, model_config, plugins, placement)

    def _load(
        self, platform_name: str, source: ModelSource, placement: Placement, suppliers: Suppliers
    ) -> WorkerReport:
        self.platform = self._unused = _UnusedPlatform(self.platform, self._taken_bytes)
        return super()._load(platform_name, source, placement, suppliers)

    def _open_weights(self, source: ModelSource) -> Weights:
        settings = self._settings
        if isinstance(self._model_config, BackendModelConfig):
            from manyrail.models.transformers.runtime.weights import count_parameters

            num_parameters, dtype = count_parameters(source, settings)
            self._backend_bytes = num_parameters * dtype.itemsize
            return DummyWeights(dtype)
        if source.gguf is not None:  # only its own tensors tell their formats
            return super()._open_weights(source)
        return open_weight_shapes(
            source,
            self._model_config,
            settings.load_format,
            weight_cast(settings.dtype),
            settings.quantization,
            self.platform.capabilities.packs_narrow_codes,
        )

    def _join_ranks(
        self, placement: Placement, shard: Shard, build: KernelBuilder
    ) -> ProcessGroups:
        return super()._join_ranks(placement, Shard(), build)

    def _load_layers(
        self,
        source: ModelSource,
        builder: LayerBuilder,
        build: KernelBuilder,
        pipeline: PipelineTransport | None,
        config: ResolvedConfig,
    ) -> LoadedModel:
        assert isinstance(build, _CacheKernelBuilder)
        self._settings = replace(self._settings, load_format="dummy")  # for the vision tower
        if builder.lora_layers:  # no slots are made, but their kernel has limits too
            slots = builder.lora_layers
            hidden_size = self._model_config.hidden_size
            build(
                sdk.Lora, sdk.LoraSpec(hidden_size, (hidden_size,), slots.max_rank, slots.num_slots)
            )
        builder = replace(builder, device=torch.device("meta"), lora_layers=None)
        model = super()._load_layers(source, builder, build, pipeline, config)
        model = replace(model, weight_bytes=model.weight_bytes + self._backend_bytes)
        slot_bytes = adapter_bytes(self._settings, self._model_config, config.dtype)
        self._unused.take(model.weight_bytes + sum(build.rope_table_bytes.values()) + slot_bytes)
        return model
