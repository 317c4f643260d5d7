"""Chooses the reader for a model's weights."""

from dataclasses import replace

import torch

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.quantized.checkpoint import QuantizedCheckpoint
from manyrail.checkpoints.quantized.dummy import QuantizedDummyWeights
from manyrail.checkpoints.quantized.online import QuantizedOnLoad
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.tensor_files import TensorFiles
from manyrail.checkpoints.weight_shapes import WeightShapes
from manyrail.checkpoints.weights import (
    FLOAT_TYPES,
    DummyWeights,
    StoredWeights,
    Weights,
)
from manyrail.config.quantization import CHECKPOINT_FORMATS, ONLINE_QUANTIZATIONS
from manyrail.sdk import Translation
from manyrail.sdk.errors import CheckpointError, SettingsError
from manyrail.sdk.vision import VisionTower


def open_weights(
    source: ModelSource,
    model: ModelConfig,
    load_format: str,
    dtype: torch.dtype | None,
    quantization: str | None = None,
    with_mtp: bool = False,
    packs_narrow_codes: bool = False,
) -> Weights:
    """Opens a model's weights. `dtype` casts the dense ones; None keeps them as stored."""
    stored = model.quantization
    stored_method = stored.method if stored else None
    _check_load_format(load_format, source)
    if quantization == stored_method:  # it only names the format
        quantization = None
    _check_quantization(quantization, "gguf" if source.gguf else stored_method)
    if load_format == "dummy":
        weights = _dummy_weights(source, model, dtype)
    elif source.gguf is not None:
        from manyrail.checkpoints.gguf.weights import GgufWeights

        weights = GgufWeights(source, dtype)
    else:
        files = TensorFiles(source, load_format, model.translation, with_mtp)
        for folder in model.pooling.head_folders if model.pooling else ():
            files.add_subfolder(source, folder)
        weights = (
            QuantizedCheckpoint(files, dtype, stored) if stored else StoredWeights(files, dtype)
        )

    if quantization not in ONLINE_QUANTIZATIONS:
        return weights
    if weights.quantization is not None:  # known only now for GGUF, which may be dense
        raise _already_quantized_error(quantization, weights.quantization)
    return QuantizedOnLoad(weights, quantization, model, packs_narrow_codes)


def open_weight_shapes(
    source: ModelSource,
    model: ModelConfig,
    load_format: str,
    dtype: torch.dtype | None,
    quantization: str | None,
    packs_narrow_codes: bool,
) -> Weights:
    """Like `open_weights`, from the config alone."""
    _check_load_format(load_format, source)
    # Without these, int4 reads no other matrix to estimate the importance of a matrix's inputs.
    sublayers = {
        path: each._replace(output_projections={}) for path, each in model.sublayers.items()
    }
    model = replace(model, sublayers=sublayers)
    return WeightShapes(
        open_weights(
            source, model, "dummy", dtype, quantization, packs_narrow_codes=packs_narrow_codes
        )
    )


def open_tower_weights(
    source: ModelSource,
    model: ModelConfig,
    tower: VisionTower,
    load_format: str,
    dtype: torch.dtype | None,
) -> Weights:
    """Opens a vision tower's weights, which are never quantized on load."""
    if load_format == "dummy":
        return _dummy_weights(source, replace(model, quantization=None), dtype)
    files = TensorFiles(source, load_format, Translation({}, tower.rename))
    if not files.names():
        raise CheckpointError("the checkpoint has none of its parameters")
    if model.quantization is None:
        return StoredWeights(files, dtype)
    return QuantizedCheckpoint(files, dtype, model.quantization)


def weight_cast(dtype: str) -> torch.dtype | None:
    """What this `dtype` setting has dense weights cast to, if anything."""
    return None if dtype == "auto" else getattr(torch, dtype)


def _check_load_format(load_format: str, source: ModelSource) -> None:
    is_gguf = source.gguf is not None
    if load_format not in ("auto", "dummy") and (load_format == "gguf") != is_gguf:
        verb = "is" if is_gguf else "is not"
        raise SettingsError(f"load_format is {load_format}, but the model {verb} a GGUF file")


def _check_quantization(requested: str | None, stored: str | None) -> None:
    if requested in ONLINE_QUANTIZATIONS:
        if stored is not None and stored != "gguf":
            raise _already_quantized_error(requested, stored)
    elif requested in CHECKPOINT_FORMATS and CHECKPOINT_FORMATS[requested] != stored:
        found = f"in the format {stored}" if stored else "not quantized"
        advice = "leave the setting out" if stored else "int8, int4 and fp8 quantize on load"
        raise SettingsError(f"quantization is {requested}, but the checkpoint is {found}; {advice}")


def _already_quantized_error(requested: str, stored: str) -> SettingsError:
    return SettingsError(
        f"quantization is {requested}, but the checkpoint is already quantized ({stored}); "
        "leave the setting out"
    )


def _dummy_weights(source: ModelSource, model: ModelConfig, dtype: torch.dtype | None) -> Weights:
    """Returns random weights with the dtype, and the format, of the checkpoint's own."""
    # A multimodal config may state the type for its language model alone.
    config = {**model.translation.config, **(source.read_json("config.json") or {})}
    declared = f"torch.{config.get('dtype') or config.get('torch_dtype')}"
    known = {str(candidate): candidate for candidate in FLOAT_TYPES}
    dtype = dtype or known.get(declared, torch.float32)
    if model.quantization is None:
        return DummyWeights(dtype)
    return QuantizedDummyWeights(dtype, model.quantization.renamed(model.rename_module))
