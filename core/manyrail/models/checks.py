"""Makes a family's modules, and refuses the mistakes that would otherwise show late or never."""

import traceback
from collections.abc import Callable
from typing import get_args

from manyrail import sdk
from manyrail.layers.cache import CacheLayer
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.model import EngineFeature, Network, modules_in

_REQUIRED_ATTRIBUTES = (
    "vocab_size",
    "hidden_size",
    "max_position_embeddings",
    "default_max_model_len",
    "layers",
)


def new_checked_model(new_model: Callable[[], Network]) -> Network:
    try:
        model = new_model()
    except TypeError as error:  # a damaged config causes these too, so no traceback is shown
        raise CheckpointError(f"{error}{_location(error)}") from error
    try:
        _check_attributes(model)
        _check_modules(model)
    except CheckpointError as error:
        raise CheckpointError(f"the family {type(model).__name__} is faulty: {error}") from None
    return model


def _location(error: Exception) -> str:
    """The last line that ran in the file of the family's constructor."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    in_family = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" (at {in_family[-1].filename}:{in_family[-1].lineno})" if in_family else ""


def _check_attributes(model: Network) -> None:
    missing = [name for name in _REQUIRED_ATTRIBUTES if not hasattr(model, name)]
    if missing:
        raise CheckpointError(
            f"its constructor must set {', '.join(missing)}, as `Decoder.__init__` does"
        )
    if not model.layers or not all(isinstance(layer, sdk.Module) for layer in model.layers):
        raise CheckpointError("its layers must be one or more instances of sdk.Module")
    features = get_args(EngineFeature)
    for feature in model.unsupported:
        if feature not in features:
            raise CheckpointError(f"unsupported names {feature!r}, not {' or '.join(features)}")


def _check_modules(model: Network) -> None:
    """Each module must be loaded exactly once, and each cache must belong to a pipeline stage."""
    paths: dict[int, str] = {}  # by the module's id
    for path, module in model.modules():
        if id(module) in paths:
            raise CheckpointError(
                f"{paths[id(module)] or 'the model'} and {path} are the same module. Make one for "
                "each, or else refer to it from an attribute whose name starts with _"
            )
        paths[id(module)] = path

    in_layers = {id(module) for layer in model.layers for _, module in layer.modules()}
    for path, module in model.modules():
        if isinstance(module, CacheLayer) and id(module) not in in_layers:
            raise CheckpointError(f"{path} has a cache, so it must be inside one of its layers")
        for held_path, held in modules_in(vars(module), path):
            if id(held) not in paths:
                raise CheckpointError(
                    f"{held_path} would never be loaded, as no public attribute holds it"
                )
