"""The host's processor, on the native kernels."""

import logging

import psutil
import torch

import manyrail_kernels_cpu as native
from manyrail import sdk
from manyrail_platforms.cpu.collectives import SharedMemory

logger = logging.getLogger("manyrail.platforms.cpu")

_MAX_THREADS = 1024


class CpuPlatform(sdk.Platform):
    capabilities = sdk.Capabilities(
        dtypes=("float32",),
        cache_dtypes=("float16", "bfloat16", "float32", "int8", "float8_e4m3fn"),
        index_dtype="int32",
        # Every size is a bucket, since padding is not free. Past these, Python's share is small.
        token_buckets=tuple(range(1, 65)),
        # Arithmetic is the limit long before this, so a larger step would only stall decodes.
        max_num_batched_tokens=512,
        memory_bound_tokens=12,
        # The rest of the machine lives in the same memory.
        cache_memory_share=0.5,
        computes_on_host=True,
    )

    def __init__(
        self,
        threads: int | None,
        isa: str | None,
        memory_share: float = 1.0,
        shared_memory: bool = True,
    ) -> None:
        if threads is not None and not 1 <= threads <= _MAX_THREADS:
            raise sdk.PlatformError(f"cpu.threads must be from 1 to {_MAX_THREADS}, not {threads}")
        self._threads = threads or sdk.host_threads()
        self._isa = _choose_isa(isa)
        self._kernels = native.kernel_set(self._isa, self._threads) if self._isa else None
        self._collectives = [SharedMemory] if shared_memory else []
        self._share = _MemoryShare(memory_share) if memory_share < 1 else None
        # The kernels share torch's pool, which is rebuilt whenever the two disagree on its size.
        torch.set_num_threads(self._threads)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def describe(self) -> str:
        threads = f"{self._threads} thread{'s' * (self._threads > 1)}"
        return f"{self._isa or 'NO NATIVE KERNELS'}, {threads}"

    def kernels(self) -> sdk.KernelSet:
        if self._kernels is None:
            return sdk.KernelSet()
        return sdk.KernelSet([*self._kernels.kernels, *self._collectives], self._kernels.shared)

    def capture(self) -> sdk.Capture | None:
        return native.capture(self._kernels) if self._kernels else None

    def memory(self) -> sdk.Memory:
        return self._share.left() if self._share else sdk.host_memory()

    def close(self) -> None:
        self._kernels = None


class _MemoryShare:
    """Fixed at the start, and spent only by this process: the others load at the same time."""

    def __init__(self, share: float) -> None:
        free, total = sdk.host_memory()
        self._limit, self._total = _private_bytes() + int(free * share), int(total * share)

    def left(self) -> sdk.Memory:
        free = min(self._limit - _private_bytes(), sdk.host_memory().free, self._total)
        return sdk.Memory(max(0, free), self._total)


def _private_bytes() -> int:
    """Without mapped files, whose pages are given up on demand."""
    used = psutil.Process().memory_info()
    return int(used.rss - getattr(used, "shared", 0))


def _choose_isa(asked: str | None) -> str | None:
    try:
        usable = native.usable_isas()
    except ImportError as error:
        problem = (
            f"the native CPU kernels are not available ({error}); "
            "install a C++17 compiler with OpenMP, then reinstall Manyrail"
        )
        if asked is not None:
            raise sdk.PlatformError(problem) from error
        logger.warning("RUNNING ON THE SLOW REFERENCE OPS: %s", problem)
        return None
    if asked is not None and asked not in usable:
        raise sdk.PlatformError(f"cpu.isa is {asked!r}, but this machine runs {', '.join(usable)}")
    return asked or usable[0]
