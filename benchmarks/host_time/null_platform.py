"""The platform `null`: the host's side of `cuda`, with a device that does nothing.

Tensors lie on the host, so a torch call is really dispatched. They are narrow, so that it has next
to nothing to compute. This module also runs against earlier commits.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.null_driver import NullDriver
from manyrail import sdk
from manyrail.reference.sampler import Sampler as ReferenceSampler
from manyrail_kernels_triton.matmul import TiedEmbedding
from manyrail_platforms import cuda
from manyrail_platforms.gpu import platform, transfers

MANYRAIL_CONTRACT = 1
VOCAB_SIZE = 128_256
MAX_NUM_SEQS = 256

_NUM_LOGITS = 4
_MAX_COPIED_BYTES = 32 << 10
_H100 = SimpleNamespace(
    name="a device that does nothing", major=9, minor=0, multi_processor_count=132
)
_GpuPlatform: Any = vars(platform).get("GpuPlatform") or vars(platform)["Gpu"]


class NarrowEmbedding(TiedEmbedding):
    """Has a few logits a row, or torch's calls on them would do the device's work on the host."""

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        super().__init__(context, table[:_NUM_LOGITS])


class NullPlatform(_GpuPlatform):  # type: ignore[misc]
    """Keeps a GPU's capabilities, transfers and kernel wrappers."""

    capabilities: sdk.Capabilities
    num_launches = 0
    """Of the whole process, since Triton keeps its kernels from one engine to the next."""

    def __init__(self) -> None:
        NullDriver(on_launch=self._count_launch).activate(compiles=False)
        _stand_in_for_the_runtime()
        vendor = replace(cuda.VENDOR, torch_module="cpu")  # type: ignore[arg-type]
        super().__init__(vendor, vars(platform)["GpuOptions"]())
        self._device = torch.device("cpu")
        if hasattr(self.capabilities, "needs_warm_up"):  # its large steps would run on the host
            self.capabilities = replace(self.capabilities, needs_warm_up=False)

    def kernels(self) -> sdk.KernelSet:
        own = super().kernels()
        kernels = [NarrowEmbedding if each is TiedEmbedding else each for each in own.kernels]
        samplers = [each for each in kernels if issubclass(each, sdk.Sampler)]
        others = [each for each in kernels if each not in samplers]
        sampler = _with_random_tokens(samplers[0] if samplers else ReferenceSampler)
        return sdk.KernelSet([*others, sampler], own.shared)

    def memory(self) -> None:
        return None

    def peak_bytes(self, work: Callable[[], None]) -> None:
        return None

    def capture(self) -> sdk.Capture:
        return _capture

    @staticmethod
    def _count_launch(*_: object) -> None:
        NullPlatform.num_launches += 1


def _with_random_tokens(sampler: Any) -> type[sdk.Sampler]:
    """The same sampler, which then writes the tokens that its kernels did not."""
    random_tokens = cycle(np.random.default_rng(0).integers(VOCAB_SIZE, size=(1000, MAX_NUM_SEQS)))

    class Sampler(sampler):  # type: ignore[misc]
        def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
            token_ids: Tensor = super().__call__(logits, batch)
            token_ids.numpy()[:] = next(random_tokens)[: logits.shape[0]]
            return token_ids

    return Sampler


def _capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    output = step()
    return lambda: output


def _stand_in_for_the_runtime() -> None:
    """Gives `torch.cpu` what it lacks of `torch.cuda`, and leaves large copies to the device."""
    vars(torch.cpu).update(
        current_device=lambda: 0,
        get_device_properties=lambda device: _H100,
        empty_cache=lambda: None,
    )

    def host_buffer(shape: Sequence[int], dtype: torch.dtype, pinned: bool) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if source.nbytes > _MAX_COPIED_BYTES:
            return target
        return torch._C.TensorBase.copy_(target, source)

    for module in (transfers, platform):
        vars(module)["host_buffer"] = host_buffer
    Tensor.copy_ = copy_  # type: ignore[method-assign, assignment]


@sdk.hookimpl
def manyrail_platforms() -> list[sdk.PlatformEntry]:
    probe = sdk.Probe(True, _H100.name)
    return [sdk.PlatformEntry(name="null", probe=lambda: probe, create=lambda _: NullPlatform())]
