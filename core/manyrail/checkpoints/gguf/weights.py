"""A GGUF file's tensors, as transformers' checkpoint of the same model would hold them."""

import math
from collections import Counter

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from manyrail.checkpoints.gguf.blocks import BLOCK_TYPES, Factors, UnpackedBlocks
from manyrail.checkpoints.gguf.config import ROPE_TENSORS
from manyrail.checkpoints.gguf.file import StoredTensor
from manyrail.checkpoints.gguf.names import TensorLocation, locate, stored_prefix
from manyrail.checkpoints.projection import Projection
from manyrail.checkpoints.source import ModelSource
from manyrail.checkpoints.weights import Weights, summarize_names
from manyrail.sdk import LinearWeights, QuantizedWeights, SuperBlocks
from manyrail.sdk.errors import CheckpointError

_FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_VALUES_PER_CHUNK = 1 << 19  # small enough for the temporaries to stay in the CPU's cache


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
        projection = Projection(read_quantized(stored, start, num_rows, input_size))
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


def read_quantized(
    stored: StoredTensor, start: int, output_size: int, input_size: int
) -> QuantizedWeights:
    """Reads `output_size` rows, from the value at `start` on, into one of the sdk's layouts."""
    block_type = BLOCK_TYPES[stored.type]
    _, block_bytes = GGML_QUANT_SIZES[stored.type]
    rows_per_chunk = max(1, _VALUES_PER_CHUNK // input_size)
    tensors: dict[str, Tensor] = {}
    for row in range(0, output_size, rows_per_chunk):
        num_rows = min(rows_per_chunk, output_size - row)
        data = stored.read(start + row * input_size, num_rows * input_size)
        blocks = block_type.unpack(data.reshape(-1, block_bytes))
        codes = blocks.codes
        if block_type.layout == "int4":  # pack two codes into each byte
            pairs = (codes + 8).view(np.uint16)
            codes = (pairs | pairs >> 4).astype(np.uint8)
        chunks = {"codes": torch.from_numpy(codes), **_group_tensors(blocks, stored)}
        for field, chunk in chunks.items():
            if row == 0:
                tensors[field] = chunk.new_empty(output_size, chunk.numel() // num_rows)
            tensors[field][row : row + num_rows] = chunk.reshape(num_rows, -1)
    weights = QuantizedWeights(
        layout=block_type.layout,
        codes=tensors["codes"],
        group_size=block_type.group_size,
        scales=tensors["scales"],
        offsets=tensors.get("offsets"),
    )
    if "fine_scales" not in tensors:
        return weights
    scales = SuperBlocks(tensors["coarse_scales"], tensors["fine_scales"])
    if weights.offsets is None:
        return weights.with_factors(scales)
    offsets = SuperBlocks(tensors["coarse_offsets"], tensors["fine_offsets"])
    return weights.with_factors(scales, offsets, blocks.code_shift)


def _group_tensors(blocks: UnpackedBlocks, stored: StoredTensor) -> dict[str, Tensor]:
    """The blocks' scales and offsets, and the factors of each if they are super-blocks."""
    scales = _product(blocks.scales)
    tensors = {"scales": _to_float16(scales, stored)}
    if blocks.minimums is not None:
        offsets = _product(blocks.minimums) + blocks.code_shift * scales
        tensors["offsets"] = _to_float16(offsets, stored)
    for name, factors in (("scales", blocks.scales), ("offsets", blocks.minimums)):
        if factors is not None and factors.fine is not None:
            tensors[f"coarse_{name}"] = torch.from_numpy(factors.coarse)
            tensors[f"fine_{name}"] = torch.from_numpy(factors.fine)
    return tensors


def _product(factors: Factors) -> Tensor:
    coarse = torch.from_numpy(factors.coarse).float()
    return coarse if factors.fine is None else coarse * torch.from_numpy(factors.fine)


def _to_float16(values: Tensor, stored: StoredTensor) -> Tensor:
    """Rounds scales to float16, within one part in 2^11.

    Subnormal values stay exact, since they are sums of integer multiples of float16 values.
    """
    halves = values.half()
    if not halves.isfinite().all():
        raise CheckpointError(f"{stored.path} is corrupt: {stored.name} has scales out of range")
    return halves
