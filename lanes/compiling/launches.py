"""Finds out what the ops launch, and which launches are distinct JIT specializations."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from typing import Any, NamedTuple

from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from lanes.compiling.cases import Case
from lanes.compiling.ops import STEPS, OpFactory, Step
from lanes.compiling.targets import Target
from manyrail_kernels_triton.launch import Launcher, LaunchTable
from manyrail_platforms import cuda, rocm, xpu

_VENDORS = {"cuda": cuda.VENDOR, "hip": rocm.VENDOR, "xpu": xpu.VENDOR}


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[object, ...]
    keywords: dict[str, Any]

    @property
    def tile(self) -> str:
        return "{BLOCK_M}x{BLOCK_N}, {num_warps} warps".format_map(self.keywords)

    def compile(self) -> Any:
        """Through the JIT itself, for the active target."""
        return self.kernel.warmup(*self.args, grid=self.grid, **self.keywords)


class _Recorder(Launcher):
    def __init__(self, table: LaunchTable) -> None:
        super().__init__(table)
        self.launches: list[Launch] = []

    def run(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], keywords: dict[str, Any]
    ) -> None:
        self.launches.append(Launch(kernel, grid, args, keywords))


def record(target: Target, case: Case, steps: Iterable[Step] = STEPS) -> list[Launch]:
    package = importlib.import_module(target.package)
    recorder = _Recorder(package.TABLES[target.table])
    factory = OpFactory(
        package.kernel_set(recorder), case.dtype, _VENDORS[target.backend].block_sizes[0]
    )
    for step in steps:
        case.run(factory, step)
    return recorder.launches


def specializations(launches: Iterable[Launch], rules: Target) -> dict[str, Launch]:
    """One launch for each key of the JIT's cache, as the backend of `rules` makes them."""
    backend = make_backend(rules.gpu)
    binder = functools.cache(
        lambda k: create_function_from_signature(k.signature, k.params, backend)
    )
    found: dict[str, Launch] = {}
    for launch in launches:
        _, arguments, options = binder(launch.kernel)(*launch.args, **launch.keywords)
        found.setdefault(f"{launch.kernel.__name__} {arguments} {options}", launch)
    return found


def entry_kernels(target: Target) -> set[str]:
    """The `triton.jit` functions of a target's packages that no other one calls."""
    functions = {
        value.fn
        for package in (target.package, "manyrail_kernels_triton")
        for module in pkgutil.walk_packages(
            importlib.import_module(package).__path__, f"{package}."
        )
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, JITFunction)
    }
    called = {
        getattr(function.__globals__.get(name), "fn", None)
        for function in functions
        for name in function.__code__.co_names
    }
    return {function.__name__ for function in functions - called}
