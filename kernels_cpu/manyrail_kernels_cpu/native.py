"""Loads the compiled extension, and checks tensors before their addresses are handed to it."""

import importlib
from importlib.util import find_spec
from typing import Any

# torch loads before the extension, so that both use torch's OpenMP runtime and its thread pool.
import torch
from torch import Tensor

from manyrail.sdk import ActivationKind, OpContext, Unsupported
from manyrail_kernels_cpu.memory import WeightArena

# Numbered as in csrc/vec.h and csrc/functions.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float8_e4m3fn: 4,
    torch.int8: 5,
}
BFLOAT_PAIRS = 3
LAYOUT_CODES = {"fp8": 4, "int8": 5, "int4": 6, "int5": 7, "int6": 8, "levels": 9}
ACTIVATION_CODES: dict[ActivationKind, int] = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu": 3}


def usable_isas() -> list[str]:
    """The instruction sets that are built and that this processor runs, best first.

    Raises ImportError if the extension is missing or does not load.
    """
    portable = importlib.import_module(f"{__package__}._portable")
    # AMD's bfloat16 dot product does twice the work of its FMA. Intel's has not been timed.
    wide = ("avx512_bf16", "avx512") if portable.is_amd() else ("avx512", "avx512_bf16")
    runnable = [isa for isa in (*wide, "avx2", "neon") if getattr(portable, f"runs_{isa}")()]
    return [*(isa for isa in runnable if find_spec(f"{__package__}._{isa}")), "portable"]


class Native:
    """What one engine's kernels share."""

    def __init__(self, isa: str, threads: int) -> None:
        self.library: Any = importlib.import_module(f"{__package__}._{isa}")
        self.threads = threads
        self.panel_width: int = self.library.panel_width()
        self.arena = WeightArena()
        self.step_slabs: list[Tensor] = []


def native_of(context: OpContext) -> Native:
    if context.dtype != torch.float32 or context.index_dtype != torch.int32:
        raise Unsupported("the CPU kernels take float32 activations and int32 indices")
    native: Native = context.shared
    return native


def dtype_code(context: OpContext, dtype: torch.dtype) -> int:
    """How to store weights or a cache: bfloat16 goes in pairs, where dot products may take it."""
    has_dots = native_of(context).library.has_bfloat_dots()
    if dtype == torch.bfloat16 and context.allow_bfloat16 and has_dots:
        return BFLOAT_PAIRS
    return DTYPE_CODES[dtype]


def strided_rows(x: Tensor, *row_shape: int) -> tuple[int, int, int]:
    """The address, count and stride of float32 rows that are each dense and of this shape."""
    shape, strides = x.shape, x.stride()
    dense = strides[-1] == 1 and (len(shape) == 2 or strides[1] == shape[2] or shape[1] == 1)
    if x.dtype != torch.float32 or not x.is_cpu or shape[1:] != row_shape or not dense:
        raise ValueError(f"expected dense float32 rows of shape {row_shape}, got {_describe(x)}")
    return x.data_ptr(), shape[0], strides[0]


def address(x: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """The address of a contiguous host tensor of exactly this dtype and shape."""
    if x.dtype != dtype or not x.is_cpu or x.shape != shape or not x.is_contiguous():
        raise ValueError(f"expected a contiguous {dtype} tensor of {shape}, got {_describe(x)}")
    return x.data_ptr()


def floats(*shape: int) -> Tensor:
    """Room for a result, whatever torch's default dtype and device have been set to."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


class Vector:
    """A private float32 copy of a bias or a norm's weight. An absent one has the null address."""

    def __init__(self, values: Tensor | None, size: int) -> None:
        self._values = None if values is None else floats(*values.shape).copy_(values)
        self.address = 0 if self._values is None else address(self._values, torch.float32, size)


def _describe(x: Tensor) -> str:
    return f"{x.dtype} {tuple(x.shape)} with strides {x.stride()} on {x.device}"
