"""Loads a checkpoint with transformers, whose own name conversions and tied weights then apply."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor

from manyrail import sdk
from manyrail.checkpoints.loader import weight_cast
from manyrail.checkpoints.quantized.cache_scales import CALIBRATED_PARAM
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.tensor_files import TensorFiles
from manyrail.checkpoints.weight_files import weight_file_names
from manyrail.checkpoints.weights import FLOAT_TYPES, Weights, summarize_names
from manyrail.config.engine import EngineSettings
from manyrail.config.quantization import ONLINE_QUANTIZATIONS
from manyrail.models.transformers.runtime.architecture import Architecture, find_architecture
from manyrail.models.transformers.runtime.errors import refuse_on_error
from manyrail.sdk.errors import CheckpointError, SettingsError

# Checkpoints hold these, and no forward pass on text needs them.
_SAVED_BUFFER = re.compile(
    r"(inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(bias|masked_bias|causal_mask))$"
)
_PREDICTION_MODULE = re.compile(r"(^|\.)mtp[._]")
_LAYER_INDEX = re.compile(r"(?:^|\.)layers\.(\d+)\.")


class NamedTensors(Weights):
    """Tensors that are loaded already, for the layers that take theirs by name."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._tensors = tensors
        self.dtype = dtype

    def has(self, name: str) -> bool:
        return name in self._tensors

    def load(self, name: str, *shape: int) -> Tensor:
        return self._tensors[name].detach().reshape(shape)


class PretrainedWeights(NamedTensors):
    """A transformers model on the host. Its weights are its modules', and have no names here."""

    def __init__(
        self, source: ModelSource, settings: EngineSettings, index_dtype: torch.dtype
    ) -> None:
        """`index_dtype` is what the platform's kernels take, where transformers has int64."""
        self.index_dtype = index_dtype
        _check_settings(settings)
        try:
            architecture = find_architecture(source, settings.trust_remote_code)
            with refuse_on_error("transformers cannot load its weights"):
                self.model = _load_model(architecture, source, settings)
        except sdk.Unsupported as reason:
            raise CheckpointError(f"{settings.model}: {reason}") from reason
        dtype = self.model.config.dtype  # not the embedding's, which some models keep wider
        if dtype not in FLOAT_TYPES:
            raise CheckpointError(f"{settings.model} is stored as {dtype}, which is not supported")
        super().__init__({}, dtype)
        self.quantization = settings.quantization


def count_parameters(source: ModelSource, settings: EngineSettings) -> tuple[int, torch.dtype]:
    """Returns how many `PretrainedWeights` would have, and their type, from the config alone."""
    _check_settings(settings)
    architecture = find_architecture(source, settings.trust_remote_code)
    dtype = weight_cast(settings.dtype) or architecture.config.dtype or torch.float32
    with torch.device("meta"):
        return architecture.instantiate(dtype).num_parameters(), dtype


def _check_settings(settings: EngineSettings) -> None:
    if settings.quantization not in (None, *ONLINE_QUANTIZATIONS):
        raise SettingsError(
            f"quantization is {settings.quantization}, but the checkpoint is not quantized"
        )
    if settings.load_format == "gguf":
        raise SettingsError("load_format is gguf, but the model is not a GGUF file")


@contextmanager
def _no_progress_bar() -> Iterator[None]:
    """transformers draws its bar into log files too."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


def _load_model(architecture: Architecture, source: ModelSource, settings: EngineSettings) -> Any:
    dtype = weight_cast(settings.dtype)
    if settings.load_format == "dummy":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return architecture.instantiate(dtype or architecture.config.dtype or torch.float32)

    TensorFiles(source, settings.load_format)  # downloads the files, or says which are missing
    with _weights_alone(source, settings.load_format) as folder, _no_progress_bar():
        model, report = architecture.load(folder, dtype)
    _check_report(report, architecture.config.get_text_config())
    return model


@contextmanager
def _weights_alone(source: ModelSource, load_format: str) -> Iterator[Path]:
    """A folder of links to the weight files that any other model would be loaded from.

    Among the rest, transformers would prefer a stale single file to an index, and apply an adapter.
    """
    with TemporaryDirectory(prefix="manyrail-weights-") as folder:
        for name in weight_file_names(source, load_format):
            link = Path(folder, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source.folder.absolute() / name)
        yield Path(folder)


def _check_report(report: Mapping[str, Any], config: Any) -> None:
    """transformers makes up what is missing or misshapen at random, and drops what is left over."""
    if missing := report["missing_keys"]:
        raise CheckpointError(f"the checkpoint lacks the parameters {summarize_names(missing)}")
    if mismatched := report["mismatched_keys"]:
        name, stored, implied = min(mismatched)
        raise CheckpointError(
            f"{name} has the shape {tuple(stored)}, but config.json implies {tuple(implied)}"
        )
    if unused := [name for name in report["unexpected_keys"] if not _is_optional(name, config)]:
        raise CheckpointError(
            "the checkpoint holds parameters that its config.json does not call for: "
            f"{summarize_names(unused)}"
        )


def _is_optional(name: str, config: Any) -> bool:
    """Whether a tensor is a buffer, a calibrated scale, or for multi-token prediction."""
    if any(each.search(name) for each in (_SAVED_BUFFER, CALIBRATED_PARAM, _PREDICTION_MODULE)):
        return True
    layer = _LAYER_INDEX.search(name)
    count = getattr(config, "num_nextn_predict_layers", 0) or getattr(config, "num_mtp_layers", 0)
    return bool(layer and count and 0 <= int(layer[1]) - config.num_hidden_layers < count)
