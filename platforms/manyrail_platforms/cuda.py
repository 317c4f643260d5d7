"""The entry point of the `cuda` platform: NVIDIA's GPUs."""

from typing import Any

from manyrail.sdk import PlatformEntry, PlatformError, hookimpl
from manyrail_platforms.gpu.entry import any_path, entry_for
from manyrail_platforms.gpu.vendor import Vendor

MANYRAIL_CONTRACT = 1


def _table_for(device: Any) -> str:
    if device.major < 8:
        capability = f"{device.major}.{device.minor}"
        raise PlatformError(f"{device.name} has compute capability {capability}; 8.0 is the least")
    return {9: "sm_90", 10: "sm_100"}.get(device.major, "sm_80")


VENDOR = Vendor(
    name="cuda",
    brand="NVIDIA",
    has_driver=lambda: any_path("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so*"),
    torch_module="cuda",
    torch_index="https://pypi.org/simple",
    triton_backend="nvidia",
    kernels="manyrail_kernels_cuda",
    tables=("sm_90", "sm_80", "sm_100"),
    table_for=_table_for,
    count_compute_units=lambda device: device.multi_processor_count,
    block_sizes=(16, 32, 64),
    collectives="nccl",
)


@hookimpl
def manyrail_platforms() -> list[PlatformEntry]:
    return [entry_for(VENDOR)]
