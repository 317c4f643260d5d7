"""The GPU platform, on `torch.cuda` or `torch.xpu`, and its emulation on the host."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_kernels_triton.launch import Launcher
from manyrail_platforms.gpu.collectives import Collectives
from manyrail_platforms.gpu.graphs import graph_capture
from manyrail_platforms.gpu.kernel_cache import ensure_writable_kernel_cache
from manyrail_platforms.gpu.transfers import host_buffer, upload_packed
from manyrail_platforms.gpu.vendor import GpuOptions, Vendor, check_devices


class _TritonPlatform(sdk.Platform):
    """The kernels and capabilities, which are the same on a device and in emulation."""

    def __init__(
        self,
        vendor: Vendor,
        options: GpuOptions,
        nearest_table: str,
        launcher_class: type[Launcher] = Launcher,
        compute_units: int | None = None,
    ) -> None:
        self.table = options.table or nearest_table
        if self.table not in vendor.tables:
            known = ", ".join(vendor.tables)
            raise sdk.PlatformError(f"{vendor.name}.table is {self.table!r}, not one of {known}")
        package = import_module(vendor.kernels)
        table = package.TABLES[self.table]
        if compute_units:  # they decide when to use split-KV, which changes no bits
            table = replace(table, compute_units=compute_units)
        launcher = launcher_class(table)
        invariant_matmul = options.matmul == "invariant"
        self._kernels: sdk.KernelSet = package.kernel_set(launcher, invariant_matmul)
        max_bytes = vendor.max_allocation_bytes.get(nearest_table)
        self.capabilities = sdk.Capabilities(
            dtypes=("bfloat16", "float16", "float32"),
            cache_dtypes=("float16", "bfloat16", "float32", "float8_e4m3fn", "int8"),
            block_sizes=vendor.block_sizes,
            index_dtype="int32",
            token_buckets=(1, 2, 4, 8, 16, 32, 64, 128, 256),
            needs_warm_up=not self.emulated,  # there, its steps would cost more than they save
            steps_in_flight=2,
            max_num_batched_tokens=8192,
            host_cache_bytes=4 << 30,
            collectives=vendor.collectives,
            limits=sdk.Limits(cache_bytes=max_bytes, tensor_bytes=max_bytes),
        )

    def kernels(self) -> sdk.KernelSet:
        return self._kernels


class EmulatedGpuPlatform(_TritonPlatform):
    """Runs a vendor's kernels on the host, from their Triton IR."""

    emulated = True

    def __init__(self, vendor: Vendor, options: GpuOptions) -> None:
        from manyrail_kernels_triton.emulator import EmulatedLauncher

        super().__init__(vendor, options, vendor.tables[0], EmulatedLauncher)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def describe(self) -> str:
        return f"Triton IR on the host, with the launch table for {self.table}"

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        return upload_packed(arrays, self.device, pinned=False)


class GpuPlatform(_TritonPlatform):
    """One GPU. Kernels launch on its current stream."""

    def __init__(self, vendor: Vendor, options: GpuOptions) -> None:
        runtime = getattr(torch, vendor.torch_module)
        self._runtime = runtime
        if options.device is not None:
            check_devices(vendor, options.device, 1)
            runtime.set_device(options.device)
        index = runtime.current_device() if options.device is None else options.device
        self._device = torch.device(vendor.torch_module, index)
        self._properties = runtime.get_device_properties(self._device)
        ensure_writable_kernel_cache()
        count = vendor.count_compute_units
        compute_units = count(self._properties) if count else None
        super().__init__(
            vendor, options, vendor.table_for(self._properties), Launcher, compute_units
        )

    @property
    def device(self) -> torch.device:
        return self._device

    def describe(self) -> str:
        return f"{self._properties.name}, with the launch table for {self.table}"

    def kernels(self) -> sdk.KernelSet:
        return sdk.KernelSet([*self._kernels.kernels, Collectives], self._kernels.shared)

    def memory(self) -> sdk.Memory | None:
        self._runtime.empty_cache()  # or torch's cached blocks would count as used
        try:
            free, total = self._runtime.mem_get_info(self._device)
        except RuntimeError:
            if self._device.type == "xpu":  # on some of Intel's GPUs, the driver cannot tell
                return None
            raise
        # Some of Intel's drivers call all memory free. What torch holds, at least, is not.
        return sdk.Memory(min(free, total - self._runtime.memory_reserved(self._device)), total)

    def peak_bytes(self, work: Callable[[], None]) -> int:
        self._runtime.empty_cache()  # or `work` could reuse cached blocks, uncounted
        before = self._runtime.memory_reserved(self._device)
        self._runtime.reset_peak_memory_stats(self._device)
        work()
        return int(self._runtime.max_memory_reserved(self._device) - before)

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        # Each thread has its own current device, and every step begins here.
        self._runtime.set_device(self._device)
        return upload_packed(arrays, self._device, pinned=True)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[np.ndarray]]:
        copies = [host_buffer(tensor.shape, tensor.dtype, pinned=True) for tensor in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        copied = self._runtime.Event()
        copied.record()

        def wait() -> list[np.ndarray]:
            copied.synchronize()  # for this step alone: the next is already queued behind it
            return [copy.numpy() for copy in copies]

        return wait

    def capture(self) -> sdk.Capture | None:
        return graph_capture(self._runtime, self._device)

    def close(self) -> None:
        self._runtime.empty_cache()
