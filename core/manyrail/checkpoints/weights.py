"""Loads a checkpoint's parameters by name, without the `model.` prefix."""

import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.quantized.cache_scales import CALIBRATED_PARAM, read_cache_scales
from manyrail.checkpoints.stacked_experts import StackedExperts
from manyrail.checkpoints.tensor_files import TensorFiles
from manyrail.sdk import LinearWeights
from manyrail.sdk.errors import CheckpointError
from manyrail.utils.numbers import ceil_div

EMBEDDING_WEIGHT = "embed_tokens.weight"
LM_HEAD_WEIGHT = "lm_head.weight"
EMBEDDING_TABLES = ("embed_tokens", "table")
"""The last part of the name of each module that looks tokens up."""

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MODEL_PREFIX = re.compile(r"^(model|transformer)\.")
_BUFFER = re.compile(r"(rotary_emb\.\w+|\.attn\.(masked_)?bias)$")  # saved, but not parameters


class Weights(ABC):
    """A source of a model's parameters. Layers load theirs by name, as host tensors."""

    dtype: torch.dtype
    """The model's dtype, as told by its embedding table, if it has one."""
    quantization: str | None = None
    """The quantization's name, for the log; None if the linear layers are dense."""

    @abstractmethod
    def load(self, name: str, *shape: int) -> Tensor:
        """Loads a dense parameter that must have this shape."""

    def load_float32(self, name: str, *shape: int) -> Tensor:
        """Like `load`, for a small parameter that no cast to the model's dtype may round."""
        return self.load(name, *shape).float()

    def load_integers(self, name: str, *shape: int, limit: int) -> Tensor:
        """Loads a table of whole numbers from 0 up to `limit`, as int64."""
        raise CheckpointError(f"the checkpoint lacks the parameter {name}")

    def load_cache_scales(self, attention_module: str) -> tuple[float, float] | None:
        """The scales of a layer's keys and values in an FP8 cache, if the checkpoint has them."""
        return None

    @abstractmethod
    def has(self, name: str) -> bool: ...

    def load_projection(self, module: str, output_size: int, input_size: int) -> Projection:
        """Loads a linear layer's weight, or an embedding table, without any bias."""
        weight = self.load(f"{module}.weight", output_size, input_size)
        return Projection(LinearWeights(weight))

    def load_rows(self, module: str, output_size: int, input_size: int, rows: slice) -> Projection:
        """Loads some of a projection's output features. Subclasses may avoid reading the rest."""
        return self.load_projection(module, output_size, input_size).select_outputs(rows)

    def skip(self, module: str) -> None:  # noqa: B027 - optional
        """Marks a module's parameters as unused, or as another pipeline stage's to load."""

    def check_all_loaded(self) -> None:  # noqa: B027 - optional
        """Raises if a parameter was neither loaded nor skipped: the wrong model was built."""


class StoredWeights(Weights):
    """A dense checkpoint. Every parameter is cast to `dtype`, or kept as stored if that is None."""

    def __init__(self, files: TensorFiles, dtype: torch.dtype | None) -> None:
        self._files = files
        self._cast_dtype = dtype
        self._stored_names = {_MODEL_PREFIX.sub("", name): name for name in files.names()}
        self._stacked_experts = StackedExperts(self._stored_names, self._read_tensor)
        self._unloaded = {name for name in self._stored_names if not _is_optional(name)}
        has_only_lm_head = self.has(LM_HEAD_WEIGHT) and not self.has(EMBEDDING_WEIGHT)
        table = LM_HEAD_WEIGHT if has_only_lm_head else EMBEDDING_WEIGHT
        if not self.has(table):  # a vision tower, or a head
            table = next((name for name in self._stored_names if name.endswith("weight")), table)
        self.dtype = dtype or self._read_float(table).dtype

    def has(self, name: str) -> bool:
        return self._resolve_name(name) in self._stored_names

    def load(self, name: str, *shape: int) -> Tensor:
        tensor = self._load_mapped(name, shape)
        return tensor.to(self._cast_dtype or tensor.dtype)

    def load_float32(self, name: str, *shape: int) -> Tensor:
        return self._load_mapped(name, shape).float()

    def load_integers(self, name: str, *shape: int, limit: int) -> Tensor:
        tensor = self.load_raw(name)
        is_table = tensor.dtype in (torch.int32, torch.int64) and tensor.shape == shape
        if not is_table or int(tensor.min()) < 0 or int(tensor.max()) >= limit:
            raise CheckpointError(
                f"{self._stored_name(name)} must be {shape} whole numbers below {limit}"
            )
        return tensor.long()

    def load_rows(self, module: str, output_size: int, input_size: int, rows: slice) -> Projection:
        tensor = self._load_mapped(f"{module}.weight", (output_size, input_size))[rows]
        return Projection(LinearWeights(tensor.to(self._cast_dtype or tensor.dtype)))

    def load_cache_scales(self, attention_module: str) -> tuple[float, float] | None:
        return read_cache_scales(attention_module, self.has, self.load_raw)

    def load_raw(self, name: str) -> Tensor:
        """Loads a tensor of any shape and dtype, as it was stored."""
        self._unloaded.discard(self._resolve_name(name))
        return self._read_raw(name)

    def skip(self, module: str) -> None:
        prefix = f"{self._resolve_name(module)}."
        self._unloaded = {key for key in self._unloaded if not key.startswith(prefix)}

    def check_all_loaded(self) -> None:
        if self._unloaded:
            unexpected = summarize_names(map(self._stored_name, self._unloaded))
            raise CheckpointError(
                "the checkpoint holds parameters that its config.json does not call for: "
                f"{unexpected}"
            )

    def _load_mapped(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a view of the memory-mapped file, whose pages are read only when used."""
        tensor = self._read_float(name)
        if tensor.shape != shape:
            raise CheckpointError(
                f"{self._stored_name(name)} has the shape {tuple(tensor.shape)}, "
                f"but config.json implies {shape}"
            )
        self._unloaded.discard(self._resolve_name(name))
        return tensor

    def _resolve_name(self, name: str) -> str:
        """Returns the name, without the model's prefix, of the tensor that holds a parameter."""
        if name in self._stored_names:
            return name
        return self._stacked_experts.find(name) or name

    def _stored_name(self, name: str) -> str:
        """The name in the checkpoint's files, before any translation."""
        return self._files.stored_name(self._file_key(name))

    def _file_key(self, name: str) -> str:
        if not self.has(name):
            raise CheckpointError(f"the checkpoint lacks the parameter {self._resolve_name(name)}")
        return self._stored_names[self._resolve_name(name)]

    def _read_raw(self, name: str) -> Tensor:
        if name not in self._stored_names and self._stacked_experts.find(name):
            return self._stacked_experts.read(name)
        return self._files.read(self._file_key(name))

    def _read_tensor(self, name: str) -> Tensor:
        return self._files.read(self._stored_names[name])

    def _read_float(self, name: str) -> Tensor:
        stored = self._stored_name(name)
        tensor = self._read_raw(name)
        if tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(f"{stored} is stored as {tensor.dtype}, which is not supported")
        return tensor


class DummyWeights(Weights):
    """Random weights, for `--load-format dummy`: benchmarks without the weight files."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def has(self, name: str) -> bool:
        return name != LM_HEAD_WEIGHT

    def load(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        numel = math.prod(shape)
        # Drawing random numbers is slow, so a pattern repeats. Its prime length keeps rows unequal.
        pattern = torch.empty(min(numel, 1_000_003), dtype=self.dtype)
        pattern.uniform_(-0.05, 0.05, generator=generator)
        return pattern.repeat(ceil_div(numel, len(pattern)))[:numel].view(shape)

    def load_integers(self, name: str, *shape: int, limit: int) -> Tensor:
        return torch.arange(1, 1 + math.prod(shape)).view(shape) % limit


def _is_optional(name: str) -> bool:
    return bool(_BUFFER.search(name) or CALIBRATED_PARAM.search(name))


def summarize_names(names: Iterable[str]) -> str:
    """Lists the first three names in sorted order, and counts the rest."""
    ordered = sorted(names)
    listed = ", ".join(ordered[:3])
    return f"{listed} and {len(ordered) - 3} more" if len(ordered) > 3 else listed
