"""Reads a compiled kernel's register use and spills, with each vendor's own tool."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

from lanes.compiling.pipelining import bytes_in_flight, reads_unfinished_product
from lanes.compiling.targets import Target

_INTEL_MAX_SPILL_BYTES = 1000


class Usage(NamedTuple):
    registers: int
    spill_bytes: int
    """For one thread, as are the registers. On Intel's GPUs, a thread is a whole sub-group."""
    matrix_instruction: str | None
    bytes_in_flight: int | None = None
    reads_unfinished_product: bool = False


def measure(compiled: Any, target: Target) -> Usage:
    with tempfile.TemporaryDirectory() as folder:
        if target.backend == "cuda":
            return _nvidia(compiled, Path(folder))
        if target.backend == "xpu":
            return _intel(compiled, target, Path(folder))
    return _amd(compiled.asm["amdgcn"])


def _nvidia(compiled: Any, folder: Path) -> Usage:
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = _run(folder, triton.knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin")
    return Usage(
        _number(r"REG:(\d+)", usage),
        _number(r"STACK:(\d+)", usage) + _number(r"LOCAL:(\d+)", usage),
        _first(r"\b(?:tcgen05\.mma|wgmma\.mma_async|mma\.sync)\S*", compiled.asm["ptx"]),
        bytes_in_flight(compiled.asm["ttgir"]),
        reads_unfinished_product(compiled.asm["ttgir"]),
    )


def _amd(assembly: str) -> Usage:
    return Usage(
        _number(r"\.vgpr_count:\s*(\d+)", assembly),
        _number(r"\.private_segment_fixed_size:\s*(\d+)", assembly),
        _first(r"\bv_(?:mfma|wmma)\w+", assembly),
    )


def _intel(compiled: Any, target: Target, folder: Path) -> Usage:
    """As Triton does when it loads a kernel: one that spills much gets the large register file."""
    (folder / "kernel.spv").write_bytes(compiled.asm["spv"])
    usage = _ocloc(folder, target, compiled.metadata.build_flags)
    if usage.spill_bytes > _INTEL_MAX_SPILL_BYTES:
        return _ocloc(folder, target, "-cl-intel-256-GRF-per-thread")
    return usage


def _ocloc(folder: Path, target: Target, flags: str) -> Usage:
    source = ("-file", "kernel.spv", "-spirv_input", "-options", flags)
    output = ("-output", "kernel", "-output_no_suffix", "--format", "zebin")
    _run(folder, "ocloc", "compile", "-device", target.name, *source, *output)
    # The binary describes its kernels in YAML, ours first. Later releases of ocloc add a suffix.
    binary = next(path for path in (folder / "kernel", folder / "kernel.bin") if path.exists())
    notes = binary.read_bytes().decode("latin-1")
    spills = re.search(r"type:\s*scratch\s+usage:\s*\w+\s+size:\s*(\d+)", notes)
    return Usage(
        _number(r"grf_count:\s*(\d+)", notes),
        int(spills[1]) if spills else 0,
        "dpas" if re.search(r"has_dpas:\s*true", notes) else None,
    )


def _run(folder: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def _first(pattern: str, text: str) -> str | None:
    found = re.search(pattern, text)
    return found[0] if found else None


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise RuntimeError(f"the compiler's output has nothing like {pattern}")
    return int(found[1])
