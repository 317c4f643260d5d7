"""What the engine needs to know of a model before it loads. Imports no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from manyrail.checkpoints.pooling_config import PoolingConfig
from manyrail.checkpoints.quantized.config import QuantizationConfig
from manyrail.sdk import Translation, Unsupported
from manyrail.sdk.model import EngineFeature, Network
from manyrail.sdk.vision import VisionTower


class LoraTarget(NamedTuple):
    """The shape of one linear module that an adapter may target."""

    input_size: int
    output_sizes: dict[str, int]
    """The output size of each projection in it, in row order. A fused `qkv_proj` has three."""


class Sublayer(NamedTuple):
    """A module that reads the residual stream through a norm: a mixer, an MLP or the LM head."""

    norm_weight: str | None
    """The name of the norm's weight, if it has one."""
    is_zero_centered: bool
    """Whether the norm scales by `1 + weight`."""
    output_projections: Mapping[str, int]
    """The input size of each linear layer, experts aside, that adds to the stream, by path."""


def _no_tower(options: Mapping[str, Any]) -> VisionTower:
    raise Unsupported("it has no vision tower")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A summary of a model's modules, the same for every family. See `sdk.Model` too."""

    family: str
    """The `model_type` that it runs as."""
    new_model: Callable[[], Network]
    """Makes the modules, for a worker to load."""
    vocab_size: int
    hidden_size: int
    num_layers: int
    max_position_embeddings: int
    default_max_model_len: int
    overflows_float16: bool
    unsupported: Mapping[EngineFeature, str]
    head_sizes: frozenset[int]
    """Of the layers that cache keys and values."""
    tensor_parallel_sizes: tuple[int, ...]
    activation_size: int
    """A bound on the values that a step holds for each token."""
    lora_targets: Mapping[str, LoraTarget]
    """By path."""
    sublayers: Mapping[str, Sublayer]
    """By path, in the order in which they run. An embedding that is tied to the head is one."""
    rename_module: Callable[[str], str]
    """Turns a name that transformers gives a module into its path."""
    quantization: QuantizationConfig | None
    translation: Translation
    """How the checkpoint's tensors map onto the modules' parameters."""
    is_encoder: bool = False
    pooling: PoolingConfig | None = None
    """None for a model that generates."""
    new_tower: Callable[[Mapping[str, Any]], VisionTower] = _no_tower
    """Makes the vision tower for these `mm_processor_kwargs`, or raises `Unsupported`."""
    has_tower: bool = False
    """Whether the checkpoint has one, even if it is not supported."""
