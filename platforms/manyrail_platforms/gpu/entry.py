"""Builds a GPU vendor's `PlatformEntry`. Imports torch and Triton only on use."""

import os
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from manyrail.sdk import Platform, PlatformEntry, PlatformError, Probe
from manyrail_platforms.gpu.vendor import GpuOptions, Vendor, check_devices

_PRIORITY = 100
_TRITON_DISTRIBUTIONS = (
    "triton",
    "triton-rocm",
    "triton-xpu",
    "pytorch-triton-rocm",
    "pytorch-triton-xpu",
)
"""These distributions all install the same `triton` folder, so a leftover one breaks the next."""


def entry_for(vendor: Vendor) -> PlatformEntry:
    """The entry that discovery lists for this vendor."""
    return PlatformEntry(
        name=vendor.name,
        probe=partial(_probe, vendor),
        create=partial(_create, vendor, False),
        emulate=partial(_create, vendor, True),
        options=GpuOptions,
        place=partial(_options_for_process, vendor),
        resource="GPU",
    )


def any_path(*patterns: str) -> bool:
    """Whether any of these globs, relative to the root directory, matches a file."""
    return any(any(Path("/").glob(pattern)) for pattern in patterns)


def _options_for_process(
    vendor: Vendor, options: GpuOptions, local_rank: int, num_processes: int
) -> GpuOptions:
    """The options of one of this machine's processes: each takes its own GPU."""
    first_device = options.device or 0
    check_devices(vendor, first_device, num_processes)
    return replace(options, device=first_device + local_rank)


def _probe(vendor: Vendor) -> Probe:
    if not vendor.has_driver():
        return Probe(False, f"no {vendor.brand} GPU driver was found")
    try:
        return Probe(True, _usable_device(vendor).name, _PRIORITY)
    except PlatformError as error:
        # This is a warning at every start, also on a laptop whose owner wants only the CPU.
        hint = "To do without this GPU, and this warning, name a platform: --platform cpu"
        return Probe(False, f"{error}. {hint}", _PRIORITY)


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
    """Looks on disk, since importing Triton is slow."""
    spec = find_spec("triton")
    folders = (spec and spec.submodule_search_locations) or []
    return any(Path(folder, "backends", backend).is_dir() for folder in folders)


def _reinstall_command(vendor: Vendor) -> str:
    """The pip command for this vendor's torch, which brings the matching Triton."""
    installed_tritons = [name for name in _TRITON_DISTRIBUTIONS if any(distributions(name=name))]
    stale = " ".join(["torch", *installed_tritons])
    return f"pip uninstall -y {stale} && pip install torch --index-url {vendor.torch_index}"


def _create(vendor: Vendor, emulated: bool, options: GpuOptions) -> Platform:
    if emulated and find_spec("triton") is None:
        raise PlatformError("emulation needs Triton's compiler; run: pip install triton")
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        raise PlatformError("TRITON_INTERPRET is set, so no kernel would be compiled; unset it")

    from manyrail_platforms.gpu.platform import EmulatedGpuPlatform, GpuPlatform

    platform_class = EmulatedGpuPlatform if emulated else GpuPlatform
    return platform_class(vendor, options)
