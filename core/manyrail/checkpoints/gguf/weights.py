"""A GGUF file's tensors, as transformers' checkpoint of the same model would hold them."""

import math
from collections import Counter

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from manyrail.checkpoints.gguf.blocks import BLOCK_TYPES
from manyrail.checkpoints.gguf.config import ROPE_TENSORS
from manyrail.checkpoints.gguf.file import StoredTensor
from manyrail.checkpoints.gguf.names import TensorLocation, locate, stored_prefix
from manyrail.checkpoints.gguf.quantized import stream_quantized
from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.weights import Weights, summarize_names
from manyrail.sdk import LinearWeights

_FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}


class GgufWeights(Weights):
    """A GGUF file's weights. `dtype` casts only the tensors that are not quantized."""

    def __init__(self, source: ModelSource, dtype: torch.dtype | None) -> None:
        self._file = source.gguf_file
        self._cast_dtype = dtype
        self._architecture = self._file.require("general.architecture", str)
        self._unloaded = set(self._file.tensors) - set(ROPE_TENSORS)
        self._config = source.read_json("config.json") or {}
        self.dtype = dtype or getattr(torch, self._config["dtype"])
        sizes: Counter[str] = Counter()
        for stored in self._file.tensors.values():
            if stored.type in BLOCK_TYPES:
                sizes[stored.type.name] += math.prod(stored.shape)
            elif stored.type not in _FLOAT_TYPES:
                supported = ", ".join(known.name for known in (*_FLOAT_TYPES, *BLOCK_TYPES))
                raise self._file.error(
                    f"{stored.name} has the type {stored.type.name}, which is not supported; "
                    f"these are: {supported}"
                )
        self.quantization = "+".join(name for name, _ in sizes.most_common()) or None

    def has(self, name: str) -> bool:
        return self._locate(name).tensor in self._file.tensors

    def load(self, name: str, *shape: int) -> Tensor:
        stored, start = self._find(name, shape)
        return self._read_dense(name, stored, start, shape)

    def load_projection(self, module: str, output_size: int, input_size: int) -> Projection:
        return self.load_rows(module, output_size, input_size, slice(0, output_size))

    def load_rows(self, module: str, output_size: int, input_size: int, rows: slice) -> Projection:
        name = f"{module}.weight"
        num_rows = rows.stop - rows.start  # always whole heads, for a query or key projection
        stored, start = self._find(name, (output_size, input_size))
        start += rows.start * input_size
        if stored.type in _FLOAT_TYPES:
            weight = self._read_dense(name, stored, start, (num_rows, input_size))
            return Projection(LinearWeights(weight))
        projection = Projection(stream_quantized(stored, start, num_rows, input_size))
        order = self._row_permutation(name, num_rows)
        return projection if order is None else projection.select_outputs(order)

    def skip(self, module: str) -> None:
        prefix = stored_prefix(module)
        self._unloaded = {name for name in self._unloaded if not name.startswith(prefix)}

    def check_all_loaded(self) -> None:
        if self._unloaded:
            unexpected = summarize_names(self._unloaded)
            raise self._file.error(
                f"it holds tensors that its metadata does not call for: {unexpected}"
            )

    def _locate(self, name: str) -> TensorLocation:
        head_size = self._config.get("head_dim", 0)  # absent where the family fuses them itself
        q_size = head_size * self._config.get("num_attention_heads", 0)
        kv_size = head_size * self._config.get("num_key_value_heads", 0)
        return locate(name, self._file.tensors, q_size, kv_size)

    def _read_dense(
        self, name: str, stored: StoredTensor, start: int, shape: tuple[int, ...]
    ) -> Tensor:
        if stored.type in _FLOAT_TYPES:
            data = torch.from_numpy(stored.read(start, math.prod(shape)))
            tensor = data.view(_FLOAT_TYPES[stored.type]).view(shape)
        else:
            tensor = torch.from_numpy(stored.read_floats(start, math.prod(shape))).view(shape)
        order = self._row_permutation(name, shape[0])
        if order is not None:
            tensor = tensor[order]
        if self._architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor - 1  # llama.cpp's converter folds in Gemma's `1 + weight`
        return tensor.to(self._cast_dtype or tensor.dtype)

    def _find(self, name: str, shape: tuple[int, ...]) -> tuple[StoredTensor, int]:
        """Returns the tensor that holds a parameter, and the index of its first value there."""
        location = self._locate(name)
        stored = self._file.tensors.get(location.tensor)
        if stored is None:
            raise self._file.error(f"it lacks the tensor {location.tensor}")
        rows = location.rows_before + shape[0] + location.rows_after
        expected = (rows, *shape[1:])
        if location.expert is not None:
            num_experts = self._file.require(f"{self._architecture}.expert_count", int)
            expected = (num_experts, *expected)
        if stored.shape != expected:
            raise self._file.error(
                f"{stored.name} has the shape {stored.shape}, but the metadata implies {expected}"
            )
        self._unloaded.discard(stored.name)
        first_row = (location.expert or 0) * rows + location.rows_before
        return stored, first_row * math.prod(shape[1:])

    def _row_permutation(self, name: str, rows: int) -> Tensor | None:
        """Undoes llama.cpp's interleaving of each query and key head, for the `llama` family."""
        if self._architecture != "llama" or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return None
        return torch.arange(rows).view(-1, self._config["head_dim"] // 2, 2).mT.flatten()
