"""A Triton driver for a GPU that does nothing, so that launches can be timed and checked anywhere.

Triton's own Python runs in full: the JIT binds and specializes the arguments, compiles the kernel
or finds it in its cache, and prepares the launch. Two calls are empty: the one that loads a binary,
and the backend's launcher, which packs the arguments and calls the vendor's driver.

It imports nothing of Manyrail's, so any commit's kernels can run under it.
"""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, make_backend

H100 = GPUTarget("cuda", 90, 32)
_MAX_SHARED_BYTES = 227 << 10
_MAX_THREADS = 1024


class NullDriver:
    """Takes tensors on any device, and never writes to one.

    `on_launch` gets what the backend's launcher would: the grid's three sizes, the stream, the
    function, its metadata, the launch's metadata, two hooks, and then the kernel's arguments.
    """

    def __init__(
        self, target: GPUTarget = H100, on_launch: Callable[..., None] = lambda *_: None
    ) -> None:
        self.device = 0
        self.stream = 0
        self.on_launch = on_launch
        self._target = target
        self._handles = itertools.count(1)
        self.utils = SimpleNamespace(
            load_binary=self._load_binary,
            get_device_properties=lambda _device: {"max_shared_mem": _MAX_SHARED_BYTES},
        )

    def activate(self, compiles: bool = True) -> None:
        """Must precede the first launch. Unless it `compiles`, the process gets empty binaries."""
        triton.runtime.driver.set_active(self)
        if not compiles:
            triton.compiler.compile = _EmptyKernel

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, _device: int) -> int:
        return self.stream

    def launcher_cls(self, _source: object, _metadata: object) -> Callable[..., None]:
        return self.on_launch

    def _load_binary(self, *_binary: object) -> tuple[int, ...]:
        """A module, a function, its registers and spills, and the most threads that it can have."""
        handle = next(self._handles)
        return handle, handle, 0, 0, _MAX_THREADS


class _EmptyKernel(CompiledKernel):  # type: ignore[misc]
    """Stands for one result of `triton.compile`. It is loaded and launched like any other."""

    def __init__(self, source: Any, target: GPUTarget, options: dict[str, Any]) -> None:
        self.src = source
        self.name = source.name
        self.metadata = SimpleNamespace(**options, target=target, shared=0)
        self.packed_metadata = make_backend(target).pack_metadata(self.metadata)
        self.metadata_group: dict[str, str] = {}
        self.hash = ""
        self.kernel = b""
        self.module = self.function = self._run = None
