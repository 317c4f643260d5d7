"""Sums up a model's modules for the engine, which knows no family."""

from collections.abc import Callable

from manyrail import sdk
from manyrail.checkpoints.model_config import LoraTarget, ModelConfig
from manyrail.checkpoints.quantized.config import QuantizationConfig
from manyrail.layers.attention import PagedAttention
from manyrail.layers.linear import ParallelLinear
from manyrail.layers.moe import FusedExperts
from manyrail.layers.sharding import Features, Split, Vocabulary
from manyrail.models.checks import new_checked_model
from manyrail.models.sublayers import find_sublayers
from manyrail.models.translation import rename_module
from manyrail.sdk.model import EncoderModel, Network

_MAX_TENSOR_PARALLEL_SIZE = 256


def summarize(
    family: str,
    new_model: Callable[[], Network],
    translation: sdk.Translation,
    quantization: QuantizationConfig | None,
) -> ModelConfig:
    model = new_checked_model(new_model)
    head_sizes = set()
    splits: set[Split] = {Vocabulary(model.vocab_size)}
    lora_targets: dict[str, LoraTarget] = {}
    for path, module in model.modules():
        if isinstance(module, PagedAttention):
            head_sizes.add(module.config.head_size)
        elif isinstance(module, FusedExperts):
            splits.add(Features(module.config.expert.intermediate_size))
        elif isinstance(module, ParallelLinear):
            splits.update(module.splits)
            lora_targets |= module.lora_targets(path)

    sizes = range(1, _MAX_TENSOR_PARALLEL_SIZE + 1)
    renames = model.renames
    return ModelConfig(
        family=family,
        new_model=new_model,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        num_layers=len(model.layers),
        max_position_embeddings=model.max_position_embeddings,
        default_max_model_len=model.default_max_model_len,
        overflows_float16=model.overflows_float16,
        unsupported=model.unsupported,
        head_sizes=frozenset(head_sizes),
        tensor_parallel_sizes=tuple(n for n in sizes if all(each.supports(n) for each in splits)),
        activation_size=4 * model.hidden_size + peak_activation_size(model),
        lora_targets=lora_targets,
        sublayers=find_sublayers(model),
        rename_module=lambda name: rename_module(renames, name),
        quantization=quantization,
        translation=translation,
        is_encoder=isinstance(model, EncoderModel),
    )


def peak_activation_size(network: sdk.Module) -> int:
    """Layers run one at a time, but what is outside them may live through all."""

    def total(module: sdk.Module) -> int:
        return sum(each.activation_size for _, each in module.modules())

    layers = [layer for _, each in network.modules() for layer in getattr(each, "layers", ())]
    by_layer = [total(layer) for layer in layers]
    return total(network) - sum(by_layer) + max(by_layer, default=0)
