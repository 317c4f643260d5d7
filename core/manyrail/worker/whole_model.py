"""Loads a model that the platform supplies whole, and fits it to the model runner."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.rope_config import RopeConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.layers.decoder import Decoder
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.layers.runtime.rope_table import build_cos_sin_cache
from manyrail.planning.limits import KernelUse
from manyrail.sdk.errors import UnsupportedModelError
from manyrail.sdk.model import Network
from manyrail.sdk.op import BuiltKernel
from manyrail.sdk.quantized import Layout
from manyrail.worker.kernel_selector import KernelBuilder
from manyrail.worker.layer_sizes import layer_sizes
from manyrail.worker.model_loader import LoadedModel


class WholeModelLoader:
    """Asks a platform for the whole model, and refuses the settings that it could not honour."""

    def __init__(
        self,
        platform_name: str,
        platform: sdk.Platform,
        settings: EngineSettings,
        model_config: ModelConfig,
    ) -> None:
        self._platform_name = platform_name
        self._platform = platform
        self._settings = settings
        self._model_config = model_config

    @torch.inference_mode()
    def load(
        self, source: ModelSource, builder: LayerBuilder, build: KernelBuilder, compiles: bool
    ) -> LoadedModel | None:
        """Returns None if the platform leaves the model to core."""
        model_config = self._model_config
        with self._refusing_if_unsupported():
            model = self._platform.load_model(_Checkpoint(source, model_config, builder))
            if model is None:
                return None
            self._check_settings(model, builder.weights.quantization)
            if compiles:
                model.compile()

        pooling_head = model_config.pooling.new_head() if model_config.pooling else None
        if pooling_head:
            pooling_head.load(builder, "")
        kernels = set(build.built)
        sampler = build(sdk.Sampler)
        apply_penalties = build(sdk.ApplyPenalties)
        logprobs = build(sdk.Logprobs)
        if pooling_head is None:  # pooling never samples
            kernels |= build.built
        uses = [self._use_of(model, cache) for cache in model.caches]
        kernels.add(BuiltKernel(model.name, self._platform_name, model.invariant, False))
        return LoadedModel(
            vocab_size=model_config.vocab_size,
            hidden_size=model_config.hidden_size,
            dtype=builder.dtype,
            network=_AsNetwork(model),
            mtp_head=None,
            caches=list(model.caches),
            states=None,
            last_layer_reads_every_token=False,  # nothing is known of its layers
            sampler=sampler,
            kernel_uses=uses if pooling_head else uses + build.uses,
            apply_penalties=apply_penalties,
            logprobs=logprobs,
            capture=None,
            kernels=sorted(kernels),
            weight_bytes=model.weight_bytes,
            pipeline=None,
            loras=None,
            pooling_head=pooling_head,
            no_images_reason=f"the {self._platform_name} platform runs only its language model",
        )

    def _use_of(self, model: sdk.WholeModel, cache: sdk.PagedCache) -> KernelUse:
        """What a cache tells of its layers' sizes, to hold against the platform's limits."""
        return KernelUse(
            op=model.name,
            supplier=self._platform_name,
            limits=sdk.Limits(),
            sizes=layer_sizes(sdk.Attention, [cache.spec]),
            block_bytes=cache.bytes_per_block // cache.spec.num_layers,
        )

    def _check_settings(self, model: sdk.WholeModel, quantization: str | None) -> None:
        settings = self._settings
        is_pooling = self._model_config.pooling is not None
        is_refused = {
            "enable_lora": settings.enable_lora,
            "tensor_parallel_size above 1": settings.tensor_parallel_size > 1,
            "pipeline_parallel_size above 1": settings.pipeline_parallel_size > 1,
            'speculative_config\'s method "mtp"': settings.num_mtp_drafts > 0,
            "attention_backend": settings.attention_backend not in (None, self._platform_name),
            "encoders": self._model_config.is_encoder,
            "pooling": is_pooling and "pooling" not in model.features,
            f"quantization ({quantization})": quantization and "quantization" not in model.features,
        }
        refused = [name for name in is_refused if is_refused[name]]
        if refused:
            raise sdk.Unsupported(f"it is compiled whole, without {' or '.join(refused)}")

    @contextmanager
    def _refusing_if_unsupported(self) -> Iterator[None]:
        try:
            yield
        except sdk.Unsupported as reason:
            raise UnsupportedModelError(
                f"the {self._platform_name} platform cannot run this model: {reason}"
            ) from None


class _Checkpoint(sdk.Checkpoint):
    """It costs nothing until it is read, since most platforms never do."""

    def __init__(self, source: ModelSource, model: ModelConfig, builder: LayerBuilder) -> None:
        self._model_config = model
        self._builder = builder
        self.family = model.family
        self.folder = source.folder
        self.dtype = builder.dtype
        self.cache_dtype = builder.cache_dtype
        self.block_size = builder.block_size
        self.max_model_len = builder.max_model_len

    @cached_property
    def network(self) -> Network:
        return self._model_config.new_model()

    def has(self, name: str) -> bool:
        return self._builder.weights.has(name)

    def load(self, name: str, *shape: int) -> Tensor:
        return self._builder.weights.load(name, *shape)

    def load_linear(
        self,
        path: str,
        output_size: int,
        input_size: int,
        bias: bool = False,
        layouts: Collection[Layout] = (),
    ) -> sdk.LinearWeights | sdk.QuantizedWeights:
        projection = self._builder.load_linear(path, output_size, input_size, bias)
        weights = projection.read()
        refusal = f"it does not support quantization ({self._builder.weights.quantization})"
        if isinstance(weights, sdk.QuantizedWeights) and weights.layout not in layouts:
            raise sdk.Unsupported(f"{refusal} in the layout {weights.layout}")
        if projection.input_order is not None:
            raise sdk.Unsupported(f"{refusal} with activation order")
        return weights

    def check_all_loaded(self) -> None:
        weights = self._builder.weights
        if self._model_config.pooling:  # core loads its head afterwards
            return
        if isinstance(self.network, Decoder):
            self.network.skip_unused(weights)
        weights.check_all_loaded()

    def rope_table(self, rope: RopeConfig) -> Tensor:
        return build_cos_sin_cache(self.max_model_len, rope)


class _AsNetwork(sdk.Model):
    """A whole model, in the place of a family's modules."""

    def __init__(self, model: sdk.WholeModel) -> None:
        self._model = model

    def forward(self, input_ids: Tensor, positions: Tensor, intermediate: Tensor | None) -> Tensor:
        return self._model.forward(input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._model.compute_logits(hidden_states)
