"""Quantization and dequantization of weights, of a layer's inputs, and of the KV cache."""

import torch
from torch import Tensor

_INPUT_GROUP_SIZE = 32  # the most inputs that may share a scale
_SCALE_BYTES = 4
_SUPER_BLOCK_SIZE = 256


def dequantize(
    layout: str,
    codes: Tensor,
    group_size: int,
    scales: Tensor,
    offsets: Tensor | None,
    row_scales: Tensor | None = None,
) -> Tensor:
    """The weight matrix, as `[out_features, in_features]` in float64."""
    values = _code_values(layout, codes.view(torch.uint8).long())
    group = torch.arange(values.shape[1]) // group_size
    values = values * _scale_values(layout, scales)[:, group]
    if row_scales is not None:
        values = values * row_scales.double()[:, None]
    return values if offsets is None else values + offsets.double()[:, group]


def multiply_factors(coarse: Tensor, fine: Tensor, group_size: int) -> Tensor:
    """Each group's scale or offset in float64, from its super-block's factor and its own."""
    super_block = torch.arange(fine.shape[1]) * group_size // _SUPER_BLOCK_SIZE
    return coarse.double()[:, super_block] * fine.double()


def _code_values(layout: str, byte: Tensor) -> Tensor:
    match layout:
        case "int4":
            return _nibbles(byte).double() - 8
        case "int8":
            return (byte - 256 * (byte >= 128)).double()
        case "fp8":
            sign = 1 - 2 * (byte // 128)
            exponent = byte // 8 % 16
            mantissa = byte % 8 / 8 + (exponent > 0)  # a subnormal has no leading 1
            return sign * mantissa * 2 ** (exponent.clamp(min=1).double() - 7)
        case "mxfp4" | "nvfp4":
            nibble = _nibbles(byte)
            sign = 1 - 2 * (nibble // 8)
            exponent = nibble // 2 % 4
            mantissa = nibble % 2 / 2 + (exponent > 0)
            return sign * mantissa * 2 ** (exponent.clamp(min=1).double() - 1)
    raise ValueError(f"the oracle has no layout {layout!r}")


def _nibbles(byte: Tensor) -> Tensor:
    return torch.dstack([byte % 16, byte // 16]).reshape(len(byte), -1)


def _scale_values(layout: str, scales: Tensor) -> Tensor:
    match layout:
        case "mxfp4":
            return 2 ** (scales.double() - 127)
        case "nvfp4":
            return _code_values("fp8", scales.view(torch.uint8).long())
    return scales.double()


def fake_quantize_inputs(x: Tensor) -> Tensor:
    """Quantizes to int8 and back, as `round_inputs` permits, in the largest groups allowed."""
    groups = []
    for group in x.double().split(_INPUT_GROUP_SIZE, dim=-1):
        scale = int8_scales(group)
        groups.append(torch.where(scale == 0, group, (group / scale).round() * scale))
    return torch.cat(groups, dim=-1).to(x.dtype)


def int8_scales(x: Tensor) -> Tensor:
    """The scale that brings the last dimension's largest magnitude to 127."""
    return x.double().abs().amax(-1, keepdim=True) / 127


def encode_kv(kv: Tensor, cache_dtype: torch.dtype) -> Tensor:
    """Keys or values, as a cache of that dtype exports them."""
    if cache_dtype != torch.int8:
        limit = torch.finfo(cache_dtype).max
        return kv.float().clamp(-limit, limit).to(cache_dtype)
    scales = int8_scales(kv)
    return pack_int8(torch.where(scales > 0, kv / scales, 0).round(), scales)


def decode_kv(rows: Tensor) -> Tensor:
    """The keys or values that a cache's exported rows stand for, in float64."""
    if rows.dtype != torch.int8:
        return rows.double()
    codes, scales = unpack_int8(rows)
    return codes * scales


def pack_int8(codes: Tensor, scales: Tensor) -> Tensor:
    """An int8 cache's rows: a head's codes, and then the bytes of its float32 scale."""
    return torch.cat([codes.to(torch.int8), scales.float().view(torch.int8)], dim=-1)


def unpack_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales, in float64."""
    codes, scale_bytes = rows.tensor_split([-_SCALE_BYTES], dim=-1)
    scales = scale_bytes.flatten().clone().view(torch.float32).view(*rows.shape[:-1], 1)
    return codes.double(), scales.double()
