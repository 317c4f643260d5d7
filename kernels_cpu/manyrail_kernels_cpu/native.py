"""Loads the compiled extension, and checks tensors before their addresses are handed to it."""

import importlib
from typing import Any

# torch loads before the extension, so that both use torch's OpenMP runtime and its thread pool.
import torch
from torch import Tensor

from manyrail.sdk import OpContext, Unsupported
from manyrail_kernels_cpu.memory import WeightArena, request_huge_pages

# Numbered as in csrc/vec.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float8_e4m3fn: 4,
    torch.int8: 5,
}
BFLOAT_PAIRS = 3
INT16_GROUPS = 13
LAYOUT_CODES = {"fp8": 4, "int8": 5, "int4": 6, "int5": 7, "int6": 8, "codebook": 9, "e2m1": 10}
SCALE_CODES: dict[torch.dtype | None, int] = {torch.uint8: 11, None: 12}  # a byte is E8M0
SCALE_CODES.update(DTYPE_CODES.items())

_CPU = torch.device("cpu")  # torch would parse a string in every call
# malloc may map a large block anew each time, and small pages fault for as long as a GEMM runs.
_LARGE_OUTPUT_BYTES = 4 << 20

StridedRows = tuple[int, int, int]
"""The three arguments in which a kernel takes a matrix: its address, row count and row stride."""

StridedHeads = tuple[int, int, int]
"""The address of a `[tokens, heads, features]` tensor, and the strides of its tokens and heads."""


class NativeRuntime:
    """The state that one engine's kernels share: the extension module, and its memory."""

    def __init__(self, isa: str, num_threads: int) -> None:
        self.library: Any = importlib.import_module(f"{__package__}._{isa}")
        self.num_threads = num_threads
        self.cache_panel_width: int = self.library.cache_panel_width()
        self.arena = WeightArena()
        self.activation_slabs: list[Tensor] = []


def get_runtime(context: OpContext) -> NativeRuntime:
    """The shared state of a context. Raises `Unsupported` for dtypes that no kernel takes."""
    if context.dtype != torch.float32 or context.index_dtype != torch.int32:
        raise Unsupported("the CPU kernels take float32 activations and int32 indices")
    runtime: NativeRuntime = context.shared
    return runtime


def dtype_code(context: OpContext, dtype: torch.dtype) -> int:
    """The C++ `DType` for weights or a KV cache.

    bfloat16 is stored in pairs if the CPU has a bfloat16 dot product, and the context allows it.
    """
    has_dots = get_runtime(context).library.has_bfloat_dots()
    if dtype == torch.bfloat16 and context.allow_bfloat16 and has_dots:
        return BFLOAT_PAIRS
    return DTYPE_CODES[dtype]


def strided_rows(x: Tensor, *row_shape: int) -> StridedRows:
    """Checks that `x` holds contiguous float32 rows of this shape, which may lie apart."""
    shape = x.shape
    strides = x.stride()
    dense = (strides[-1] == 1 or shape[-1] <= 1) and (
        len(shape) == 2 or strides[1] == shape[2] or shape[1] == 1
    )
    if x.dtype != torch.float32 or not x.is_cpu or shape[1:] != row_shape or not dense:
        raise ValueError(f"expected dense float32 rows of shape {row_shape}, got {_describe(x)}")
    return x.data_ptr(), shape[0], strides[0]


def strided_heads(x: Tensor, num_heads: int, head_size: int) -> StridedHeads:
    """Like `strided_rows`, but the heads may lie apart too, as in a slice of wider heads."""
    dense = x.stride(-1) == 1 or head_size <= 1
    shape = (num_heads, head_size)
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[1:] != shape or not dense:
        raise ValueError(f"expected dense float32 heads of shape {shape}, got {_describe(x)}")
    return x.data_ptr(), x.stride(0), x.stride(1)


def checked_data_ptr(x: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """The address of a contiguous host tensor of exactly this dtype and shape."""
    if x.dtype != dtype or not x.is_cpu or x.shape != shape or not x.is_contiguous():
        raise ValueError(f"expected a contiguous {dtype} tensor of {shape}, got {_describe(x)}")
    return x.data_ptr()


def empty_float32(*shape: int) -> Tensor:
    """An uninitialized float32 CPU tensor, whatever torch's default dtype and device are."""
    tensor = torch.empty(shape, dtype=torch.float32, device=_CPU)
    if tensor.nbytes >= _LARGE_OUTPUT_BYTES:
        request_huge_pages(tensor)
    return tensor


def empty_int32(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32, device=_CPU)


class Float32Vector:
    """A float32 copy of a bias or a norm's weight. If there is none, its address is null."""

    def __init__(self, values: Tensor | None, size: int) -> None:
        self._values = None if values is None else empty_float32(*values.shape).copy_(values)
        self.data_ptr = (
            0 if self._values is None else checked_data_ptr(self._values, torch.float32, size)
        )


def _describe(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)} with strides {x.stride()} on {x.device}"
