"""What narrow numbers stand for: quantized weights, rounded inputs and the rows of a cache."""

import torch
from torch import Tensor

_RUN = 32  # the most inputs that may share a scale
_SCALE_BYTES = 4


def weight(
    layout: str, codes: Tensor, group_size: int, scales: Tensor, offsets: Tensor | None
) -> Tensor:
    """`[outputs, inputs]` in float64."""
    values = _code_values(layout, codes.view(torch.uint8).long())
    group = torch.arange(values.shape[1]) // group_size
    values = values * scales.double()[:, group]
    return values if offsets is None else values + offsets.double()[:, group]


def _code_values(layout: str, byte: Tensor) -> Tensor:
    match layout:
        case "int4":
            return torch.dstack([byte % 16, byte // 16]).reshape(len(byte), -1).double() - 8
        case "int8":
            return (byte - 256 * (byte >= 128)).double()
        case "fp8":
            sign, exponent, fraction = 1 - 2 * (byte // 128), byte // 8 % 16, byte % 8 / 8
            return sign * (fraction + (exponent > 0)) * 2 ** (exponent.clamp(min=1).double() - 7)
    raise ValueError(f"the oracle has no layout {layout!r}")


def rounded_inputs(x: Tensor) -> Tensor:
    """After the rounding that `round_inputs` permits, in its longest runs and its usual step."""
    runs = []
    for run in x.double().split(_RUN, dim=-1):
        step = int8_scales(run)
        runs.append(torch.where(step == 0, run, (run / step).round() * step))
    return torch.cat(runs, dim=-1).to(x.dtype)


def int8_scales(x: Tensor) -> Tensor:
    """The step that brings the last dimension's largest magnitude to 127."""
    return x.double().abs().amax(-1, keepdim=True) / 127


def cache_rows(heads: Tensor, cache_dtype: torch.dtype) -> Tensor:
    """Heads, as a cache of that type exports them."""
    if cache_dtype != torch.int8:
        limit = torch.finfo(cache_dtype).max
        return heads.float().clamp(-limit, limit).to(cache_dtype)
    scales = int8_scales(heads)
    return int8_rows(torch.where(scales > 0, heads / scales, 0).round(), scales)


def cache_heads(rows: Tensor) -> Tensor:
    """What exported rows stand for, in float64."""
    if rows.dtype != torch.int8:
        return rows.double()
    codes, scales = int8_parts(rows)
    return codes * scales


def int8_rows(codes: Tensor, scales: Tensor) -> Tensor:
    return torch.cat([codes.to(torch.int8), scales.float().view(torch.int8)], dim=-1)


def int8_parts(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales, in float64."""
    codes, scale_bytes = rows.tensor_split([-_SCALE_BYTES], dim=-1)
    scales = scale_bytes.flatten().clone().view(torch.float32).view(*rows.shape[:-1], 1)
    return codes.double(), scales.double()
