"""What every part starts with: the platform, the sizes, and a clock that waits for the device."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.job import Job
from benchmarks.gpu.machine import describe_machine
from benchmarks.gpu.shapes import LLAMA_3_8B, TINY
from manyrail import sdk
from manyrail.discovery import discover
from manyrail.sdk.errors import ManyrailError
from manyrail.worker.kernel_selector import REFERENCE, KernelBuilder, Suppliers
from manyrail.worker.platform import open_platform

DTYPE = torch.bfloat16
_TOLERANCE = 4 * torch.finfo(DTYPE).eps


class WrongResultError(ManyrailError):
    """Such a kernel is given no speed."""


class BenchmarkContext:
    """Opens the job's platform."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = TINY if job.emulated else LLAMA_3_8B
        self.platform_name = f"emulated_{job.platform}" if job.emulated else job.platform
        plugins = discover()
        entry = plugins.choose_platform(self.platform_name)
        self.platform, _ = open_platform(plugins, entry, {})
        self.device = self.platform.device

    @classmethod
    def described(cls, job: Job) -> "BenchmarkContext":
        """Also records the machine and the model's shape."""
        ctx = cls(job)
        ctx.describe()
        return ctx

    def describe(self) -> None:
        record_machine(self.job, self.platform)
        self.job.record("shape", asdict(self.config))

    def build(self, kernels: sdk.KernelSet, contract: type[sdk.Op], *args: object) -> Any:
        """An op from `kernels`, and never the fallback."""
        builder = KernelBuilder(self.platform, Suppliers({self.platform_name: kernels}), DTYPE)
        op = builder(contract, *args)
        if any(kernel.supplier == REFERENCE for kernel in builder.built):
            raise ManyrailError(f"the platform declined {contract.name}")
        return op

    def time_once(self, work: Callable[[], object]) -> float:
        synchronize(self.device)
        start = time.perf_counter()
        work()
        synchronize(self.device)
        return time.perf_counter() - start

    def median_seconds(self, work: Callable[[], object], num_calls: int = 1) -> float:
        """The median time of a call, after a warm-up. More calls in a row hide the launch cost."""
        if self.job.emulated:
            return self.time_once(work)

        def run_calls() -> None:
            for _ in range(num_calls):
                work()

        run_calls()
        timings = [self.time_once(run_calls) for _ in range(self.config.repeats)]
        return statistics.median(timings) / num_calls

    def captured_seconds(self, work: Callable[[], Tensor], num_calls: int) -> float:
        """Like `median_seconds`, from a graph if there are any: a launch can outlast its kernel."""
        capture = self.platform.capture()
        if capture is None:
            return self.median_seconds(work, num_calls)

        def run_calls() -> Tensor:
            for _ in range(num_calls - 1):
                work()
            return work()

        return self.median_seconds(capture(run_calls)) / num_calls


def record_machine(job: Job, platform: sdk.Platform) -> None:
    job.record("machine", describe_machine(platform))


def synchronize(device: torch.device) -> None:
    getattr(torch, device.type).synchronize()


def require_close(actual: Tensor, expected: Tensor, subject: str) -> None:
    """A coarse check, relative to each row's largest value. Conformance has the fine one."""
    errors = (actual.float() - expected.float()).abs().amax(-1) / expected.abs().amax(-1)
    error = float(errors.max())
    if not error <= _TOLERANCE:
        raise WrongResultError(f"{subject} differs from torch's by {error:.2g} of a row's largest")


def require_same_bits(alone: Tensor, in_batch: Tensor, subject: str) -> None:
    if not torch.equal(alone, in_batch):
        raise WrongResultError(f"{subject} depends on the batch")
