"""What differs between GPU vendors, and the options that all share. Imports torch only on use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from manyrail.sdk import PlatformError


@dataclass(frozen=True)
class GpuOptions:
    """The settings of `--platform-option PLATFORM.NAME=VALUE`."""

    matmul: Literal["invariant", "vendor"] = "invariant"
    """The vendor's library is expected to be faster, but its results can depend on the batch."""
    table: str | None = None
    """The architecture whose launch configs to use; by default the nearest to the device's."""
    device: int | None = None
    """Its index; by default the current one. Several processes count up from it, or from 0."""


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """Everything that the shared GPU platform needs to know about one vendor."""

    name: str
    brand: str
    has_driver: Callable[[], bool]
    """Whether the machine has this vendor's driver. It must be cheap, and import nothing."""
    torch_module: Literal["cuda", "xpu"]
    torch_index: str
    """The package index that has torch for these devices."""
    triton_backend: str
    """The folder in `triton/backends` that builds for these devices."""
    kernels: str
    """The package that has `TABLES` and `kernel_set`."""
    tables: tuple[str, ...]
    """The keys of `TABLES` that its compiler supports. Emulation defaults to the first."""
    table_for: Callable[[Any], str]
    """Picks a table from torch's device properties. Raises `PlatformError` if none fits."""
    count_compute_units: Callable[[Any], int] | None = None
    """From the same properties, as devices that share a table differ. By default, the table's."""
    block_sizes: tuple[int, ...]
    collectives: str
    max_allocation_bytes: Mapping[str, int] = field(default_factory=dict)
    """By table, for the devices that refuse a larger tensor however much memory is free."""


def check_devices(vendor: Vendor, first: int, num_devices: int) -> None:
    """Raises `PlatformError` unless torch sees `num_devices` GPUs, starting at index `first`."""
    import torch

    num_visible = getattr(torch, vendor.torch_module).device_count()
    if first < 0:
        raise PlatformError(f"{vendor.name}.device must not be negative, but is {first}")
    if first + num_devices > num_visible:
        wanted = (
            f"{num_devices} processes on this machine need a GPU each"
            if num_devices > 1
            else "a GPU is needed"
        )
        start = f", starting at {vendor.name}.device={first}" if first else ""
        raise PlatformError(f"{wanted}{start}, but torch sees only {num_visible}")
