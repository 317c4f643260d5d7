"""Device functions that convert between float32 and narrow types.

FP8 is always stored as the bytes of float8_e4m3fn. A kernel gets them viewed as its launch table's
`fp8_dtype`, and that type selects the conversion:

- `uint8`: integer ops, for a GPU without an instruction for it.
- `float8_e4m3fn`: the GPU's instruction.
- `float8_e4m3fnuz`: the instruction of a GPU that knows only this form. It reads each code as half
  its value, but -0's as NaN, and those of NaN as 240 and -240.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manyrail_kernels_triton.launch import LaunchTable

_NEGATIVE_ZERO = 0x80


def storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the tensors that hold such values. Some of torch's copies lack FP8."""
    return torch.uint8 if dtype == torch.float8_e4m3fn else dtype


def kernel_dtype(dtype: torch.dtype, table: LaunchTable) -> torch.dtype:
    """The dtype as which a kernel gets such values."""
    return table.fp8_dtype if dtype == torch.float8_e4m3fn else dtype


def prepare_fp8_weights(codes: Tensor, table: LaunchTable) -> Tensor:
    """Readies `[matrices, ...]` bytes for `decode_fp8`, in place, and returns the view for it."""
    if table.fp8_dtype == torch.float8_e4m3fnuz:
        for matrix in codes:  # one at a time, as the mask is as large
            matrix.masked_fill_(matrix == _NEGATIVE_ZERO, 0)
    return codes.view(table.fp8_dtype)


@triton.jit
def decode_fp8(codes: tl.tensor) -> tl.tensor:
    """To float32. NaN may come out as 480 or -480, and in the fnuz form -0 comes out as NaN."""
    if codes.dtype == tl.float8e4nv:
        x = codes.to(tl.float32)
    elif codes.dtype == tl.float8e4b8:
        x = codes.to(tl.float32) * 2
    else:
        # Widening copies the sign into float16's extra bit of exponent, which is then cleared.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        x = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256  # the biases are 15 and 7
    return x


@triton.jit
def widen_fp8(codes: tl.tensor) -> tl.tensor:
    """Any code, -0 and NaN too, to bfloat16, which holds each value exactly."""
    if codes.dtype == tl.float8e4nv:
        wide = codes.to(tl.bfloat16)
    else:
        x = decode_fp8(codes)
        if codes.dtype == tl.float8e4b8:
            x = tl.where(x != x, 0.0, x)
        x = tl.where(tl.abs(x) == 480, float("nan"), x)
        # Truncates, since most of AMD's GPUs round to bfloat16 in software.
        wide = (x.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return wide


@triton.jit
def decode_fp4(codes: tl.tensor) -> tl.tensor:
    """E2M1, in the low four bits, to float32."""
    codes = codes.to(tl.int16)
    bits = (codes & 7) << 9 | (codes & 8) << 12  # float16 has subnormals, as 0.5 needs
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384  # the biases are 15 and 1


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """`2 ** (code - 127)`, in float32. Code 0 is subnormal there."""
    return tl.maximum(codes.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def encode_fp8(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest even, and saturates."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
    normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - (
        120 << 3
    )  # the biases are 127 and 7
    subnormal = _nearest_integer(magnitude.to(tl.float32, bitcast=True) * 512)
    code = tl.where(x != x, 0x7F, tl.where(normal < 8, subnormal, normal))
    return (code | bits >> 24 & 0x80).to(tl.uint8)


@triton.jit
def encode_int8(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """Quantizes each row to int8. Returns the codes and the scale, which is NaN if the row is."""
    nan = tl.sum(tl.where(x != x, x, 0.0), 1, keep_dims=True)  # `tl.max` ignores NaN
    scale = tl.div_rn(tl.max(tl.abs(x), 1, keep_dims=True) + nan, 127.0)
    scaled = tl.div_rn(x, scale)
    scaled = tl.where(scaled != scaled, 0.0, tl.minimum(tl.maximum(scaled, -127.0), 127.0))
    return _nearest_integer(scaled).to(tl.int8), scale


@triton.jit
def _nearest_integer(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest even, by adding 1.5 * 2**23: the sum's low bits are the integer."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
