"""The `cpu` platform."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import psutil
import torch

import manyrail_kernels_cpu as cpu_kernels
from manyrail import sdk
from manyrail_platforms.cpu.binding import Binding, usable_memory
from manyrail_platforms.cpu.collectives import SharedMemoryCollectives
from manyrail_platforms.cpu.shares import AUTO
from manyrail_platforms.cpu.topology import format_list

logger = logging.getLogger("manyrail.platforms.cpu")

_MAX_THREADS = 1024


class CpuPlatform(sdk.Platform):
    """Runs on the host's processor, with the C++ kernels of `manyrail_kernels_cpu`."""

    capabilities = sdk.Capabilities(
        dtypes=("float32",),
        cache_dtypes=("float16", "bfloat16", "float32", "int8", "float8_e4m3fn"),
        index_dtype="int32",
        # A graph for every size, since padding costs compute. Above 64, Python's overhead is small.
        token_buckets=tuple(range(1, 65)),
        # A step is compute-bound long before this, so a larger one would only stall decodes.
        max_num_batched_tokens=512,
        memory_bound_tokens=12,
        # The KV cache shares its memory with everything else on the machine.
        cache_memory_share=0.5,
        computes_on_host=True,
        packs_narrow_codes=True,
    )

    def __init__(
        self,
        threads: int | None,
        isa: str | None,
        memory_share: float = 1.0,
        shared_memory: bool = True,
        bind: str = AUTO,
    ) -> None:
        if threads is not None and not 1 <= threads <= _MAX_THREADS:
            raise sdk.PlatformError(f"cpu.threads must be from 1 to {_MAX_THREADS}, not {threads}")
        self._isa = _choose_isa(isa)  # first, so that a refusal leaves the thread unbound
        self._binding = Binding(bind, threads)
        self._num_threads = self._binding.num_threads
        self._kernels = cpu_kernels.kernel_set(self._isa, self._num_threads) if self._isa else None
        self._collectives = [SharedMemoryCollectives] if shared_memory else []
        self._memory_share = _MemoryShare(memory_share) if memory_share < 1 else None
        # The kernels share torch's pool, which is rebuilt whenever the two disagree on its size.
        torch.set_num_threads(self._num_threads)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def describe(self) -> str:
        threads = "1 thread" if self._num_threads == 1 else f"{self._num_threads} threads"
        if self._binding.cpus:
            threads += f" on CPUs {format_list(self._binding.cpus)}"
        return f"{self._isa or 'NO NATIVE KERNELS'}, {threads}"

    def kernels(self) -> sdk.KernelSet:
        if self._kernels is None:
            return sdk.KernelSet()
        return sdk.KernelSet([*self._kernels.kernels, *self._collectives], self._kernels.shared)

    def upload(self, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        return [torch.from_numpy(array) for array in arrays]

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[np.ndarray]]:
        return lambda: [tensor.numpy() for tensor in tensors]

    def capture(self) -> sdk.Capture | None:
        return cpu_kernels.capture(self._kernels) if self._kernels else None

    def memory(self) -> sdk.Memory:
        return self._memory_share.remaining() if self._memory_share else usable_memory()

    def close(self) -> None:
        self._kernels = None
        self._binding.release()


class _MemoryShare:
    """One process's share of the machine's memory.

    It is fixed at start-up, and only this process's own use counts against it, since the other
    ranks load their weights at the same time.
    """

    def __init__(self, share: float) -> None:
        free, total = usable_memory()
        self._limit_bytes = _private_bytes() + int(free * share)
        self._total_bytes = int(total * share)

    def remaining(self) -> sdk.Memory:
        free = min(self._limit_bytes - _private_bytes(), usable_memory().free, self._total_bytes)
        return sdk.Memory(max(0, free), self._total_bytes)


def _private_bytes() -> int:
    """This process's resident memory, less mapped files, whose pages the system can reclaim."""
    used = psutil.Process().memory_info()
    return int(used.rss - getattr(used, "shared", 0))


def _choose_isa(requested: str | None) -> str | None:
    """The requested instruction set, or the best one; None if the kernels are not built."""
    try:
        if requested is not None and cpu_kernels.is_usable(requested):
            return requested
        usable = cpu_kernels.usable_isas()
    except ImportError as error:
        problem = (
            f"the native CPU kernels are not available ({error}); "
            "install a C++17 compiler with OpenMP, then reinstall Manyrail"
        )
        if requested is not None:
            raise sdk.PlatformError(problem) from error
        logger.warning("RUNNING ON THE SLOW REFERENCE OPS: %s", problem)
        return None
    if requested is not None and requested not in usable:
        raise sdk.PlatformError(
            f"cpu.isa is {requested!r}, but this machine runs {', '.join(usable)}"
        )
    return requested or usable[0]
