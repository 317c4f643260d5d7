"""The hardware and software that a report is about."""

import os
import subprocess
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from platform import python_version

import torch

from manyrail import sdk


def describe_machine(platform: sdk.Platform) -> dict[str, str]:
    memory = platform.memory()
    commit = _first_line("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
    facts = {
        "device": platform.describe(),
        "memory": memory and f"{memory.total / 2**30:.0f} GiB",
        "driver": _driver_version(platform.device),
        "cores": len(os.sched_getaffinity(0)),
        "commit": commit,
        **{name: version(name) for name in ("manyrail", "torch", "transformers", "numpy")},
        "triton": import_module("triton").__version__,  # vendors rename its package
        "toolkit": torch.version.hip or torch.version.cuda or torch.version.xpu,
        "python": python_version(),
    }
    return {name: str(value or "unknown") for name, value in facts.items()}


def _driver_version(device: torch.device) -> str | None:
    if device.type == "cpu":
        return "none"
    if device.type == "xpu":
        return str(torch.xpu.get_device_properties(device).driver_version)
    if torch.version.hip:  # the driver that comes with Linux has no version of its own
        return _first_line("cat", "/sys/module/amdgpu/version") or f"Linux {os.uname().release}"
    return _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def _first_line(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0].strip()
