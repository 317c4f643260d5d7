"""The platform: OpenVINO runs the model, and torch only samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_openvino.model import CompiledDecoder
from manyrail_openvino.runtime import ov
from manyrail_openvino.sampler import Sampler


class OpenVinoPlatform(sdk.Platform):
    """One of OpenVINO's devices. Inputs, the KV cache and logits lie in host memory."""

    capabilities = sdk.Capabilities(
        dtypes=("float32",),
        cache_dtypes=("float32",),
        cache_follows_dtype=True,
        block_sizes=(32,),
        index_dtype="int32",
        max_num_batched_tokens=1024,
        memory_bound_tokens=12,
        # The KV cache shares its memory with everything else on the machine.
        cache_memory_share=0.5,
        computes_on_host=True,
    )

    def __init__(self, device: str, num_threads: int, memory_share: float) -> None:
        self._core = ov.Core()
        self._device = device
        self._num_threads = num_threads
        self._memory_share = memory_share
        try:
            optimized = self._core.get_property(device, "OPTIMIZATION_CAPABILITIES")
        except RuntimeError:
            found = ", ".join(self._core.available_devices)
            raise sdk.PlatformError(
                f"openvino.device is {device!r}, but OpenVINO finds {found}"
            ) from None
        if "BF16" in optimized:
            both: tuple[sdk.DType, ...] = ("float32", "bfloat16")
            self.capabilities = replace(self.capabilities, dtypes=both, cache_dtypes=both)
        # torch's idle threads spin, on the cores that OpenVINO's need next.
        torch.set_num_threads(1)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def describe(self) -> str:
        threads = "1 thread" if self._num_threads == 1 else f"{self._num_threads} threads"
        return f"{self._device}, {threads}"

    def load_model(self, checkpoint: sdk.Checkpoint) -> sdk.WholeModel:
        return CompiledDecoder(checkpoint, self._core, self._device, self._num_threads)

    def kernels(self) -> sdk.KernelSet:
        return sdk.KernelSet([Sampler])

    def memory(self) -> sdk.Memory:
        return sdk.Memory(*(int(size * self._memory_share) for size in sdk.host_memory()))

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        return [torch.from_numpy(array) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        return lambda: [tensor.numpy() for tensor in tensors]
