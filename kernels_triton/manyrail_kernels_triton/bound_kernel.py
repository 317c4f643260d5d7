"""A kernel with fixed constants, which is launched without Triton's JIT once it is compiled.

On every launch, the JIT binds all of a kernel's parameters by name, and builds a key from them and
from the compiler's options. That is most of a launch's host time. Once the constants and options
are fixed, only the run-time arguments can choose between binaries.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import triton
from triton.compiler import make_backend

# What the JIT calls on each argument, from Triton 3.6 on. Without it, every launch takes the JIT.
_specialize: Any = getattr(triton.runtime.jit, "native_specialize_impl", None)

# What the JIT takes from a `CompiledKernel` to launch it: `run`, `function` and `packed_metadata`.
_Binary = tuple[Callable[..., None], object, object]


class BoundKernel:
    """Keeps each binary that the JIT has launched, by device and specialization.

    The specialization is Triton's own, so it follows each backend's rules: types, None, alignment,
    integers that are 1 or multiples of 16, and on AMD whether a storage lies within 2 GiB. It is
    taken of every argument, even under `do_not_specialize`. Several keys may thus lead to one
    binary, but no key stands for two.
    """

    def __init__(self, kernel: Any, keywords: dict[str, Any], run_jit: Callable[..., Any]) -> None:
        """`keywords` are the constants and the compiler's options. `run_jit` is `Launcher.run`."""
        self.block_m: int = keywords["BLOCK_M"]
        self.block_n: int = keywords["BLOCK_N"]
        self._kernel = kernel
        self._keywords = keywords
        self._run_jit = run_jit
        self._binaries: dict[object, _Binary] = {}
        self._launch_hooks: object = None

    def launch(self, grid: tuple[int, ...], *args: object) -> None:
        """Launches on the current device and stream. `args` are all the run-time arguments."""
        binary = None
        if self._binaries and not self._launch_hooks:
            device = self._driver.get_current_device()
            # The flags: no pointer is const, and both values and alignments count.
            key = (device, _specialize(self._backend, args, False, True, True))
            binary = self._binaries.get(key)
        if binary is None:
            self._launch_through_jit(grid, args)
            return
        run, function, metadata = binary
        x, y, z = (*grid, 1, 1)[:3]
        stream = self._driver.get_current_stream(device)
        # The Nones stand for what hooks would be told, and for the two hooks.
        run(x, y, z, stream, function, metadata, None, None, None, *args, *self._constants)

    def _launch_through_jit(self, grid: tuple[int, ...], args: tuple[object, ...]) -> None:
        num_arguments = len(argument_names(self._kernel.fn))
        if len(args) != num_arguments:  # a constant among them would be missing from the key
            raise TypeError(
                f"{self._kernel.fn.__name__} has {num_arguments} arguments before its constants, "
                f"but got {len(args)}"
            )
        compiled = self._run_jit(self._kernel, grid, args, self._keywords)
        if compiled is None or _specialize is None:
            return
        if not self._binaries:
            self._prepare_direct_launches(num_arguments)
        device = self._driver.get_current_device()
        key = (device, _specialize(self._backend, args, False, True, True))
        self._binaries[key] = (compiled.run, compiled.function, compiled.packed_metadata)

    def _prepare_direct_launches(self, num_arguments: int) -> None:
        """Not before the JIT has returned a binary, since the emulator has no driver."""
        self._driver = triton.runtime.driver.active
        self._backend = make_backend(self._driver.get_current_target())
        hook = triton.knobs.runtime.launch_enter_hook
        self._launch_hooks = getattr(hook, "calls", hook)  # a profiler adds itself to this list
        parameters = self._kernel.params[num_arguments:]
        self._constants = tuple(self._keywords.get(each.name, each.default) for each in parameters)


@functools.cache
def argument_names(function: Callable[..., None]) -> tuple[str, ...]:
    """The parameters of a kernel before its first `tl.constexpr`."""
    names = []
    for name, parameter in inspect.signature(function).parameters.items():
        if "constexpr" in str(parameter.annotation):
            break
        names.append(name)
    return tuple(names)
