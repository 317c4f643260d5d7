"""Finds memory that grows with every call of a kernel."""

import ctypes
import gc
import mmap
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch

from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext

_NUM_ROUNDS = 4
_ALLOWED_BYTES_PER_CALL = 256


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo:
    _mallinfo.restype = _MallocInfo


def expect_no_leak(ctx: CaseContext, call: Callable[[], object], calls_per_round: int = 16) -> None:
    """Fails the case if host or device memory grows in every one of several rounds of calls.

    A workspace or a cache that fills and then stays level is no leak.
    """
    usage = []
    marker = ctx.to_device(torch.zeros(1, dtype=ctx.index_dtype))
    gc.freeze()  # or each collection would walk all of torch's objects
    try:
        for _ in range(1 + _NUM_ROUNDS):  # the first warms up
            for _ in range(calls_per_round):
                call()
                # Wait for the device. While it lags, each upload keeps a staging buffer of its own.
                ctx.platform.download([marker])()
            gc.collect()
            usage.append(_bytes_in_use(ctx))
    finally:
        gc.unfreeze()
    for kind in usage[0]:
        growth = min(after[kind] - before[kind] for before, after in pairwise(usage))
        per_call = growth // calls_per_round
        expect(per_call <= _ALLOWED_BYTES_PER_CALL, f"each call leaks {per_call:,} bytes of {kind}")


def _bytes_in_use(ctx: CaseContext) -> dict[str, int]:
    """This process's own use, so that other programs on the machine cannot fail a case."""
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    usage = {}
    if _mallinfo:
        heap = _mallinfo()
        usage["host memory"] = heap.uordblks + heap.hblkhd
        mapped_bytes -= heap.arena + heap.hblkhd  # which also grow by fragmentation
    usage["mapped memory"] = mapped_bytes
    device = ctx.platform.device
    allocator = getattr(torch, device.type, None)
    if allocator and hasattr(allocator, "memory_allocated"):
        usage["device memory"] = allocator.memory_allocated(device)
    return usage
