"""Finds the modules that read a model's residual stream, and the norm before each."""

from manyrail import sdk
from manyrail.checkpoints.model_config import Sublayer
from manyrail.layers.decoder import Decoder
from manyrail.layers.linear import RowParallelLinear
from manyrail.layers.norm import AddNorm, Norm, NormConfig
from manyrail.sdk.model import Network


def find_sublayers(model: Network) -> dict[str, Sublayer]:
    """Pairs each child of a layer with the norm declared last before it, if there is one."""
    sublayers = {}
    for layer_path, layer in model.children():
        if layer not in model.layers:
            continue
        latest = None
        for path, child in layer.children(layer_path):
            if norm := _stream_norm(model, child):
                latest = _after_norm(path, norm)
            elif latest is not None:
                outputs = _output_projections(model, child, path)
                sublayers[path] = latest._replace(output_projections=outputs)

    if isinstance(model, Decoder) and (norm := _stream_norm(model, model.norm)):
        sublayers["lm_head"] = _after_norm("norm", norm)
        if model.tie_word_embeddings:
            sublayers["embed_tokens"] = sublayers["lm_head"]
    return sublayers


def _stream_norm(model: Network, module: sdk.Module) -> NormConfig | None:
    if isinstance(module, AddNorm | Norm) and module.config.size == model.hidden_size:
        return module.config
    return None


def _after_norm(path: str, norm: NormConfig) -> Sublayer:
    weight = None if norm.weight == "none" else f"{path}.weight"
    return Sublayer(weight, norm.weight == "zero_centered", {})


def _output_projections(model: Network, sublayer: sdk.Module, path: str) -> dict[str, int]:
    return {
        module_path: module.inputs.size
        for module_path, module in sublayer.modules(path)
        if isinstance(module, RowParallelLinear) and module.output_size == model.hidden_size
    }
