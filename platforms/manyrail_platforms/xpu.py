"""The entry point of the `xpu` platform: Intel's GPUs."""

from typing import Any

from manyrail.sdk import PlatformEntry, hookimpl
from manyrail_platforms.gpu.entry import any_path, entry_for
from manyrail_platforms.gpu.vendor import Vendor

MANYRAIL_CONTRACT = 1


def _has_driver() -> bool:
    """Any laptop has the kernel driver, and a build machine may have only the runtime."""
    has_device = any_path("sys/bus/pci/drivers/i915/0*", "sys/bus/pci/drivers/xe/0*", "dev/dxg")
    return has_device and any_path("usr/lib*/libze_intel_gpu.so*", "usr/lib/*/libze_intel_gpu.so*")


def _table_for(device: Any) -> str:
    return "dg2" if 8 in device.sub_group_sizes else "pvc"  # later GPUs have no sub-groups of 8


VENDOR = Vendor(
    name="xpu",
    brand="Intel",
    has_driver=_has_driver,
    torch_module="xpu",
    torch_index="https://download.pytorch.org/whl/xpu",
    triton_backend="intel",
    kernels="manyrail_kernels_xpu",
    tables=("pvc", "dg2"),
    table_for=_table_for,
    block_sizes=(64, 128),
    collectives="xccl",
    # Just under 4 GiB, even once torch has rounded it up to a multiple of 2 MiB.
    max_allocation_bytes={"dg2": 4094 << 20},
)


@hookimpl
def manyrail_platforms() -> list[PlatformEntry]:
    return [entry_for(VENDOR)]
