"""The engine's view of a model that runs in transformers' own modules. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.quantized.config import read_quantization_file
from manyrail.checkpoints.source import ModelSource
from manyrail.layers.attention import AttentionConfig, PagedAttention
from manyrail.models.summary import summarize
from manyrail.models.transformers.description import AttentionCall, Description, describe
from manyrail.models.transformers.vision import BackendTower

if TYPE_CHECKING:
    from torch import Tensor

    from manyrail.layers.runtime.builder import LayerBuilder

BACKEND_NAME = "the transformers backend"


class TransformersModel(sdk.Model):
    """A decoder of any family. Its `layers` are its attention calls, in the order of a step."""

    model_types = ()
    architectures = ()
    layers: list[PagedAttention]

    def __init__(self, description: Description) -> None:
        self.description = description
        self.vocab_size = description.vocab_size
        self.hidden_size = description.hidden_size
        self.activation_size = description.activation_size
        self.max_position_embeddings = description.context.num_tokens
        self.default_max_model_len = description.context.num_tokens
        self.layers = [self._paged_attention(call) for call in description.attention_calls]
        self.unsupported = {
            "lora": f"{BACKEND_NAME} runs it, and takes no adapters",
            "tensor_parallel": f"{BACKEND_NAME} runs it, on one device",
            "pipeline_parallel": f"{BACKEND_NAME} runs it, on one device",
        }

    def load(self, builder: LayerBuilder, path: str) -> None:
        from manyrail.models.transformers.runtime.loader import load_network

        self._network = load_network(self.description, self.layers, builder)
        self._step_images = builder.step_images

    def forward(self, input_ids: Tensor, positions: Tensor, intermediate: Tensor | None) -> Tensor:
        images = self._step_images.tokens
        merge = images.merge if images else None
        return self._network.forward(input_ids, positions, self.layers, merge)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._network.compute_logits(hidden_states)

    def _paged_attention(self, call: AttentionCall) -> PagedAttention:
        config = AttentionConfig(
            hidden_size=self.hidden_size,
            num_heads=call.num_heads,
            num_kv_heads=call.num_kv_heads,
            head_size=call.head_size,
            scale=call.scale,
            rope=None,
            sliding_window=call.sliding_window,
            soft_cap=call.soft_cap,
            has_sinks=call.sinks is not None,
        )
        return PagedAttention(config)


@dataclass(frozen=True, kw_only=True)
class BackendModelConfig(ModelConfig):
    """The summary of a model that the transformers backend runs."""

    description: Description


def read_backend_config(
    source: ModelSource, values: Mapping[str, Any], trust_remote_code: bool
) -> BackendModelConfig:
    """Sums up the model whose `config.json` has these values, or raises `Unsupported`."""
    if source.gguf is not None:
        raise sdk.Unsupported("it is a GGUF file")
    config = ConfigReader(dict(values))
    keys = ("quantization_config", "compression_config", "quantization")
    sections = (config, config.section("text_config"))
    if any(each.get(key) for each in sections for key in keys) or read_quantization_file(source):
        raise sdk.Unsupported("its checkpoint is quantized")

    description = describe(source, trust_remote_code)
    summary = summarize(
        family=str(values.get("model_type")),
        new_model=partial(TransformersModel, description),
        translation=sdk.Translation(values),
        quantization=None,
    )
    summary = replace(
        summary,
        new_tower=partial(BackendTower, source, trust_remote_code, description),
        has_tower=values.get("vision_config") is not None,
    )
    return BackendModelConfig(**vars(summary), description=description)
