"""The entry point of the `rocm` platform: AMD's GPUs."""

from typing import Any

from manyrail.sdk import PlatformEntry, PlatformError, hookimpl
from manyrail_platforms.gpu.entry import any_path, entry_for
from manyrail_platforms.gpu.vendor import Vendor

MANYRAIL_CONTRACT = 1

_TABLES = {
    "gfx95": "gfx950",
    "gfx94": "gfx942",
    "gfx90a": "gfx90a",
    "gfx11": "gfx1100",
    "gfx12": "gfx1201",
}


def _table_for(device: Any) -> str:
    for prefix, table in _TABLES.items():
        if device.gcnArchName.startswith(prefix):
            return table
    raise PlatformError(f"{device.name} is {device.gcnArchName}, which is not supported")


def _count_compute_units(device: Any) -> int:
    """On RDNA, HIP counts workgroup processors, each of which has two."""
    is_cdna = device.gcnArchName.startswith("gfx9")
    return int(device.multi_processor_count) * (1 if is_cdna else 2)


VENDOR = Vendor(
    name="rocm",
    brand="AMD",
    has_driver=lambda: any_path("dev/kfd"),
    torch_module="cuda",
    torch_index="https://download.pytorch.org/whl/rocm7.2",
    triton_backend="amd",
    kernels="manyrail_kernels_cuda",
    tables=("gfx942", "gfx90a", "gfx950", "gfx1100", "gfx1201"),
    table_for=_table_for,
    count_compute_units=_count_compute_units,
    block_sizes=(16, 32, 64),
    collectives="nccl",  # torch's name for RCCL too
)


@hookimpl
def manyrail_platforms() -> list[PlatformEntry]:
    return [entry_for(VENDOR)]
