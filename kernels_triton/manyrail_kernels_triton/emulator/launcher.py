"""The launcher of an emulated GPU."""

import functools
from typing import Any

from torch import Tensor
from triton.backends.compiler import BaseBackend
from triton.runtime.jit import create_function_from_signature

from manyrail.sdk import PlatformError
from manyrail_kernels_triton.emulator.lowering import lower
from manyrail_kernels_triton.emulator.program import Fault, Program
from manyrail_kernels_triton.emulator.ttir import kernel_ir
from manyrail_kernels_triton.launch import COMPILER_OPTIONS, Launcher

_MAX_GRID = (2**31 - 1, 65535, 65535)  # CUDA's

_programs: dict[object, Program] = {}


class EmulatedLauncher(Launcher):
    """Runs kernels on the host. An access outside of the arguments raises `IndexError`."""

    in_reverse = False
    """Runs the last program first. A kernel must be right in any order."""

    def run(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], keywords: dict[str, Any]
    ) -> None:
        grid = (*grid, 1, 1)[:3]
        if not all(0 <= size <= limit for size, limit in zip(grid, _MAX_GRID, strict=True)):
            raise ValueError(f"{kernel.__name__}'s grid is {grid}; a device allows {_MAX_GRID}")
        bound, specialization, options = _binder(kernel)(*args, **keywords)
        if unknown := options.keys() - COMPILER_OPTIONS.keys():  # as the JIT refuses them
            raise TypeError(f"{kernel.__name__} has no parameter {min(unknown)}")
        signature = {name: type for name, (type, _) in zip(bound, specialization, strict=True)}
        constants = {name: bound.pop(name) for name in signature if signature[name] == "constexpr"}
        tensors = {name: value for name, value in bound.items() if isinstance(value, Tensor)}
        arguments = [
            value.data_ptr() if name in tensors else value for name, value in bound.items()
        ]
        ranges = [_storage(tensor) for tensor in tensors.values()]
        program = _program(kernel, signature, constants)
        if fault := program.launch(grid, arguments, ranges, self.in_reverse):
            raise IndexError(f"{kernel.__name__} {_describe(fault, tensors)}")


@functools.cache
def _binder(kernel: Any) -> Any:
    """Triton's own binder, which types each argument, and makes a constant of an integer 1."""
    return create_function_from_signature(kernel.signature, kernel.params, BaseBackend)


def _program(kernel: Any, signature: dict[str, str], constants: dict[str, Any]) -> Program:
    key = (kernel, *signature.values(), repr(constants))  # unlike ==, repr tells 1 from 1.0
    if key not in _programs:
        try:
            if any(isinstance(type, tuple) for type in signature.values()):
                raise NotImplementedError("a tuple as an argument")
            _programs[key] = lower(kernel_ir(kernel, signature, constants))
        except NotImplementedError as unknown:
            raise PlatformError(
                f"{kernel.__name__} uses {unknown}, which is not emulated"
            ) from None
    return _programs[key]


def _storage(tensor: Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _describe(fault: Fault, tensors: dict[str, Tensor]) -> str:
    def distance(name: str) -> int:
        storage = _storage(tensors[name])
        return max(storage.start - fault.address, fault.address - storage.stop)

    name = min(tensors, key=distance)
    index = (fault.address - tensors[name].data_ptr()) // tensors[name].itemsize
    return (
        f"went out of bounds in program {fault.program}, "
        f"nearest to `{name}`, of shape {tuple(tensors[name].shape)}: at element {index}"
    )
