"""Makes a GPU vendor's entry point. Imports neither torch nor Triton."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from manyrail.sdk import Platform, PlatformEntry, PlatformError, Probe

_PRIORITY = 100
_TRITONS = ("triton", "triton-rocm", "triton-xpu", "pytorch-triton-rocm", "pytorch-triton-xpu")
"""All install the same folder, so one that is left behind spoils the next."""


@dataclass(frozen=True)
class GpuOptions:
    matmul: Literal["invariant", "vendor"] = "invariant"
    """The vendor's library is expected to be faster, but its results can depend on the batch."""
    table: str | None = None
    """The architecture whose launch table to use; by default the nearest to the device's."""
    device: int | None = None
    """Its index; by default the current one. Several processes count on from it, or from 0."""


@dataclass(frozen=True, kw_only=True)
class Vendor:
    name: str
    brand: str
    has_driver: Callable[[], bool]
    """Whether the machine shows such a device at all. It must be cheap."""
    torch_module: Literal["cuda", "xpu"]
    torch_index: str
    triton_backend: str
    """The folder in `triton/backends` that builds for these devices."""
    kernels: str
    """The package that has `TABLES` and `kernel_set`."""
    tables: tuple[str, ...]
    """Those of `TABLES` that its compiler takes. The emulator has the first by default."""
    table_for: Callable[[Any], str]
    """From torch's properties of a device. Raises `PlatformError` if it is not supported."""
    block_sizes: tuple[int, ...]
    collectives: str


def entry_for(vendor: Vendor) -> PlatformEntry:
    return PlatformEntry(
        name=vendor.name,
        probe=partial(_probe, vendor),
        create=partial(_create, vendor, False),
        emulate=partial(_create, vendor, True),
        options=GpuOptions,
        place=partial(_place, vendor),
        resource="GPU",
    )


def any_path(*patterns: str) -> bool:
    return any(any(Path("/").glob(pattern)) for pattern in patterns)


def check_devices(vendor: Vendor, first: int, count: int) -> None:
    import torch

    visible = getattr(torch, vendor.torch_module).device_count()
    if first < 0:
        raise PlatformError(f"{vendor.name}.device must not be negative, but is {first}")
    if first + count > visible:
        wanted = (
            f"{count} processes on this machine need a GPU each" if count > 1 else "a GPU is needed"
        )
        start = f", starting at {vendor.name}.device={first}" * bool(first)
        raise PlatformError(f"{wanted}{start}, but torch sees only {visible}")


def _place(vendor: Vendor, options: GpuOptions, index: int, count: int) -> GpuOptions:
    check_devices(vendor, first := options.device or 0, count)
    return replace(options, device=first + index)


def _probe(vendor: Vendor) -> Probe:
    if not vendor.has_driver():
        return Probe(False, f"no {vendor.brand} GPU driver was found")
    try:
        return Probe(True, _usable_device(vendor).name, _PRIORITY)
    except PlatformError as error:
        # This is a warning at every start, also on a laptop whose owner wants only the CPU.
        way_out = "To do without this GPU, and this warning, name a platform: --platform cpu"
        return Probe(False, f"{error}. {way_out}", _PRIORITY)


def _usable_device(vendor: Vendor) -> Any:
    """Torch's properties of the current device. Raises `PlatformError` with what is missing."""
    import torch

    # ROCm's torch also answers as `torch.cuda`, so only its version tells the two apart.
    builds = {"rocm": torch.version.hip, "cuda": torch.version.cuda, "xpu": torch.version.xpu}
    build = next((name for name, version in builds.items() if version), "cpu")
    if build != vendor.name:
        problem = f"torch {torch.__version__} is built for {build}, not {vendor.name}"
        raise PlatformError(f"{problem}; run `{_reinstall_command(vendor)}`")
    runtime = getattr(torch, vendor.torch_module)
    if not runtime.is_available():
        raise PlatformError(
            f"the {vendor.brand} driver is there, but torch can use no device of it; "
            "check the driver's version, and which devices this user can see and open"
        )
    properties = runtime.get_device_properties(runtime.current_device())
    vendor.table_for(properties)
    if not _has_triton_backend(vendor.triton_backend):
        problem = f"no Triton for {vendor.brand} GPUs is installed"
        raise PlatformError(f"{problem}; run `{_reinstall_command(vendor)}`")
    return properties


def _has_triton_backend(backend: str) -> bool:
    """Without importing Triton, after which emulation could no longer start."""
    spec = find_spec("triton")
    folders = (spec and spec.submodule_search_locations) or []
    return any(Path(folder, "backends", backend).is_dir() for folder in folders)


def _reinstall_command(vendor: Vendor) -> str:
    """Each vendor's torch brings the Triton that suits it."""
    stale = " ".join(["torch", *(name for name in _TRITONS if any(distributions(name=name)))])
    return f"pip uninstall -y {stale} && pip install torch --index-url {vendor.torch_index}"


def _create(vendor: Vendor, emulated: bool, options: GpuOptions) -> Platform:
    from manyrail_platforms.gpu.platform import EmulatedGpu, Gpu

    if emulated:
        if find_spec("triton") is None:
            raise PlatformError("emulation needs Triton's interpreter; run: pip install triton")
        import_module("manyrail_kernels_triton.interpreter").start_interpreter()
    elif os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        raise PlatformError("TRITON_INTERPRET is set, so no kernel would run on the GPU; unset it")
    return (EmulatedGpu if emulated else Gpu)(vendor, options)
