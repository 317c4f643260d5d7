"""Compiles the machine's instructions, each on first use, and keeps them in Triton's cache.

An instruction serves every kernel and tile shape, so a new specialization compiles no C.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from manyrail.sdk import PlatformError

_MACHINE = Path(__file__).with_name("machine.h").read_text()
_FLAGS = (
    *("-O3", "-march=native", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-trapping-math"),
    *(["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []),
)


@functools.cache
def build(definitions: str = "", fuses: bool = False) -> ctypes.CDLL:
    """machine.h with these macros. Only if it `fuses` is a product added without rounding."""
    source = f"{definitions}\n{_MACHINE}"
    flags = (*_FLAGS, f"-ffp-contract={'fast' if fuses else 'off'}")
    cache = get_cache_manager(hashlib.sha256(f"{_host()}{flags}{source}".encode()).hexdigest())
    path = cache.get_file("emulator.so")
    if path is None:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "emulator.so")
            _compile(source, *flags, "-lm", "-o", str(library))
            path = cache.put(library.read_bytes(), library.name)
    return ctypes.CDLL(path)


@functools.cache
def instruction(definitions: str, fuses: bool = False) -> int:
    """The address of the instruction that these macros define."""
    return ctypes.cast(build(definitions, fuses).run, ctypes.c_void_p).value or 0


@functools.cache
def _host() -> str:
    """The compiler's own macros, which name its version and the processor's features."""
    return "".join(sorted(_compile("", "-march=native", "-E", "-dM").splitlines()))


def _compile(source: str, *flags: str) -> str:
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-x", "c", "-", *flags]
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError as error:
        raise PlatformError(
            f"emulation needs a C compiler; install one, or set CC: {error}"
        ) from None
    if done.returncode:
        raise PlatformError(f"{command[0]} cannot compile the emulator: {done.stderr}")
    return done.stdout
