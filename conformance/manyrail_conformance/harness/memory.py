"""Memory for large cases: whether there is enough, and tensors that take almost none."""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from manyrail.sdk.host import host_memory
from manyrail_conformance.harness.assertions import NotEnoughMemory
from manyrail_conformance.harness.context import CaseContext

_MAP_NORESERVE = 0x4000  # which `mmap` names only from Python 3.13
_MIN_SPARSE_BYTES = 2**24
_USABLE_SHARE = 0.8


def require_memory(ctx: CaseContext, device_bytes: int = 0, host_bytes: int = 0) -> None:
    """Skips the case unless this much memory is free. Count only what the case will touch."""
    if ctx.platform.device.type == "cpu":
        host_bytes += device_bytes
    elif memory := ctx.platform.memory():
        _require_free("device", device_bytes, memory.free)
    _require_free("host", host_bytes, host_memory().free)


def _require_free(where: str, num_bytes: int, free_bytes: int) -> None:
    usable_bytes = _USABLE_SHARE * free_bytes
    if num_bytes > usable_bytes:
        raise NotEnoughMemory(
            f"the case needs {num_bytes / 2**30:.1f} GiB on the {where}, "
            f"which can spare {usable_bytes / 2**30:.1f}"
        )


def sparse_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros on the host, of which only the pages that are written take memory."""
    num_bytes = math.prod(shape) * dtype.itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    try:
        pages = mmap.mmap(-1, num_bytes, flags=flags)
    except OSError as error:
        raise NotEnoughMemory(
            f"cannot map {num_bytes / 2**30:.1f} GiB ({error.strerror})"
        ) from None
    with suppress(OSError):  # a kernel without huge pages refuses the advice
        pages.madvise(mmap.MADV_NOHUGEPAGE)  # or one write would commit 2 MiB
    return torch.frombuffer(pages, dtype=torch.uint8).view(dtype).view(*shape)


def device_zeros(ctx: CaseContext, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros on the device: sparse on the host's processor, and elsewhere if they fit."""
    if ctx.platform.device.type == "cpu":
        return sparse_zeros(shape, dtype)
    require_memory(ctx, device_bytes=math.prod(shape) * dtype.itemsize)
    return torch.zeros(*shape, dtype=dtype, device=ctx.platform.device)


class SparseAllocations(TorchFunctionMode):
    """Within it, large `torch.zeros` and `torch.empty` on the host are sparse.

    It is for memory that a kernel allocates itself.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.zeros, torch.empty) and kwargs.keys() <= {"dtype", "device"}:
            on_host = torch.device(kwargs.get("device") or "cpu").type == "cpu"
            wanted = torch.empty(*args, dtype=kwargs.get("dtype"), device="meta")
            if on_host and wanted.nbytes >= _MIN_SPARSE_BYTES:
                return sparse_zeros(wanted.shape, wanted.dtype)
        return func(*args, **kwargs)
