"""Times work on a device, through torch and the contract alone."""

import math
import time
from pathlib import Path

import torch

from manyrail_conformance.harness.memory import require_memory
from manyrail_conformance.perf.workload import Call, Setup

_MIN_BUFFER_BYTES = 2**29  # twice the largest cache of today's accelerators
_BUFFER_WIDTH = 4096
_CPU_FOLDER = Path("/sys/devices/system/cpu")

_MIN_ROUNDS = 3
_MAX_ROUNDS = 9
_ENOUGH_SECONDS = 0.2
_MAX_SECONDS = 2.0


class Clock:
    """Times calls up to the moment that their result reaches the host."""

    def __init__(self, setup: Setup) -> None:
        self._platform = setup.ctx.platform
        device = self._platform.device
        cache_bytes = _host_cache_bytes() if device.type == "cpu" else 0
        num_bytes = max(_MIN_BUFFER_BYTES, 2 * cache_bytes)
        require_memory(setup.ctx, device_bytes=num_bytes)
        num_rows = num_bytes // (_BUFFER_WIDTH * setup.dtype.itemsize)
        self.buffer = torch.ones(num_rows, _BUFFER_WIDTH, dtype=setup.dtype, device=device)
        """A matrix that no cache holds."""
        self.best_sum_seconds = math.inf
        """The least time that summing it has taken, to empty the caches."""

    def seconds(self, call: Call, num_calls: int = 1) -> float:
        """The mean time of calls that follow one another. The device must be idle."""
        start = time.perf_counter()
        for _ in range(num_calls):
            result = call()
        corner = result[(slice(1),) * result.dim()]
        self._platform.download([corner.float()])()
        return (time.perf_counter() - start) / num_calls

    def cold_seconds(self, call: Call) -> float:
        """A call's best time, as the peaks are, with the caches emptied before each round."""
        timings: list[float] = []
        while len(timings) < _MAX_ROUNDS:
            self.best_sum_seconds = min(self.best_sum_seconds, self.seconds(self.buffer.sum))
            timings.append(self.seconds(call))
            limit = _ENOUGH_SECONDS if len(timings) >= _MIN_ROUNDS else _MAX_SECONDS
            if sum(timings) > limit:
                break
        return min(timings)


def _host_cache_bytes() -> int:
    """The total of the host's second- and third-level caches, or 0 if the system does not say."""
    try:
        sizes = {
            (cache.name, (cache / "shared_cpu_list").read_text()): (cache / "size").read_text()
            for cache in _CPU_FOLDER.glob("cpu[0-9]*/cache/index[23]")
        }
        return 1024 * sum(int(size.strip().removesuffix("K")) for size in sizes.values())
    except (OSError, ValueError):
        return 0
