"""OpenVINO's runtime without its model converter, and tensors that it shares with torch."""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor

_CONVERTER = "openvino.tools.ovc"


def _import_runtime() -> Any:
    """`openvino` imports its converter if it can, and that reports each import to its maker."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]  # makes its import fail
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]


ov = _import_runtime()
ops = ov.opset15

ELEMENT_TYPES = {
    torch.float32: ov.Type.f32,
    torch.float16: ov.Type.f16,
    torch.bfloat16: ov.Type.bf16,
    torch.int32: ov.Type.i32,
    torch.int8: ov.Type.i8,
    torch.uint8: ov.Type.u8,
}


def share(tensor: Tensor) -> Any:
    """An OpenVINO tensor over a contiguous tensor's memory, which must outlive it."""
    raw = tensor.view(torch.uint8).numpy()  # numpy has no bfloat16
    return ov.Tensor(raw, ov.Shape(list(tensor.shape)), ELEMENT_TYPES[tensor.dtype])
