"""Turns a loaded transformers model into one that the engine can step, or refuses it."""

from collections.abc import Sequence
from dataclasses import replace

from manyrail import sdk
from manyrail.layers.attention import PagedAttention
from manyrail.layers.runtime.builder import LayerBuilder
from manyrail.models.transformers.description import Description
from manyrail.models.transformers.runtime.check import StartupCheck, read_sinks
from manyrail.models.transformers.runtime.errors import refuse_on_error
from manyrail.models.transformers.runtime.kernels import KernelInstaller
from manyrail.models.transformers.runtime.network import Network
from manyrail.models.transformers.runtime.weights import NamedTensors, PretrainedWeights
from manyrail.sdk.errors import CheckpointError


def load_network(
    description: Description, layers: Sequence[PagedAttention], builder: LayerBuilder
) -> Network:
    assert isinstance(builder.weights, PretrainedWeights)
    model = builder.weights.model
    all_sinks = read_sinks(model, description)
    try:
        check = StartupCheck(model, description, all_sinks)
        network = Network(model, description)
        check.check_steps(network)
        with refuse_on_error("its layers cannot be given to our kernels"):
            KernelInstaller(builder.weights, description.called_modules, builder).install()
        is_exact = not builder.round_inputs and builder.weights.quantization is None
        check.check_kernels(network, builder.device, is_exact)
    except sdk.Unsupported as reason:
        raise CheckpointError(
            f"the transformers backend refuses {description.class_name}: {reason}"
        ) from reason

    for layer, sinks in zip(layers, all_sinks, strict=True):
        tensors = {} if sinks is None else {"layer.sinks": sinks}
        weights = NamedTensors(tensors, builder.weights.dtype)
        layer.load(replace(builder, weights=weights), "layer.attn")
        builder.on_layer_loaded()
    return network
