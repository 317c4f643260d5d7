"""Native forms of torch's products, sums and zeros, which would otherwise split a captured graph.

Each result is one IEEE operation, so it has the bits that torch gives in an eager step.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from manyrail_kernels_cpu.native import NativeRuntime

_KERNELS = {torch.ops.aten.mul.Tensor: "multiply_rows", torch.ops.aten.add.Tensor: "add_rows"}


@dataclass(frozen=True)
class Pointwise:
    """A product or a sum of two float32 matrices, either of which may be broadcast."""

    kernel: str
    operands: tuple[Tensor, ...]

    @classmethod
    def match(cls, op: Any, args: Any, kwargs: Any, result: Any) -> Self | None:
        """The native form of a torch op that gave `result`, if it has one."""
        if op is torch.ops.aten.new_zeros.default and result.dtype == torch.float32:
            return cls.match(torch.ops.aten.add.Tensor, (0.0, 0.0), None, result)
        if op not in _KERNELS or kwargs:
            return None
        if result.ndim != 2 or not result.is_contiguous() or not result.numel():
            return None
        operands = tuple(_as_tensor(arg).expand_as(result) for arg in args)
        if any(x.dtype != torch.float32 or x.stride(1) > 1 for x in operands):
            return None
        return cls(_KERNELS[op], operands)

    def run(self, runtime: NativeRuntime, out: Tensor) -> None:
        operand_args = [arg for x in self.operands for arg in (x.data_ptr(), *x.stride())]
        kernel = getattr(runtime.library, self.kernel)
        kernel(runtime.num_threads, *operand_args, *out.shape, out.data_ptr())


def _as_tensor(operand: Tensor | float) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    return torch.tensor(operand, dtype=torch.float32, device="cpu")
