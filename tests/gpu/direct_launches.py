"""Compares each launch with the JIT's, as a driver that does nothing receives them. Prints JSON.

Triton decides at import whether it interprets, so this runs in a process of its own.
"""

import itertools
import json
from collections import Counter
from importlib import import_module

import torch
import triton
import triton.language as tl

from benchmarks.null_driver import NullDriver
from lanes.compiling.cases import CASES
from lanes.compiling.launches import entry_kernels
from lanes.compiling.ops import OpFactory, Step
from lanes.compiling.targets import TARGETS
from manyrail_kernels_cuda import TABLES
from manyrail_kernels_triton.bound_kernel import BoundKernel
from manyrail_kernels_triton.launch import LaunchConfig, Launcher

# Counts of 1, multiples of 16 and others; with split-KV and without. A repeat is launched directly.
STEPS = [Step(1, 1, 512), Step(17, 3, 33), Step(2048, 64, 512), Step(1, 1, 512), Step(4096, 32, 48)]
HOOKS = slice(6, 9)  # in what the driver gets: the launch's metadata, and the two hooks
DEVICES = itertools.count()  # the JIT keeps a backend for each, so no two targets may share one

received = []
launch = BoundKernel.launch


@triton.jit(do_not_specialize=["count"])
def probe(pointer, stride, count, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr = 0):  # noqa: N803
    pass


class Comparison:
    """While it is the latest, every launch is repeated by `kernel[grid](...)`."""

    def __init__(self, rules):
        self.driver = NullDriver(rules.gpu, on_launch=lambda *call: received.append(call))
        self.driver.device = next(DEVICES)
        self.driver.activate(compiles=False)
        self.direct = Counter()
        self.different = []
        self.functions = set()
        BoundKernel.launch = lambda *args: self.launch_twice(*args)

    def launch_twice(self, bound, grid, *args):
        received.clear()
        self.driver.stream += 1  # as graph capture changes it
        launch(bound, grid, *args)
        bound._kernel[grid](*args, **bound._keywords)
        ours, jits = received
        name = bound._kernel.__name__
        if ours[HOOKS] == (None, None, None):
            self.direct[name] += 1
        if essentials(ours) != essentials(jits):
            self.different.append(f"{name}: {essentials(ours)} != {essentials(jits)}")
        self.functions.add(jits[4])

    def result(self, **more):
        return {"direct": self.direct, "different": self.different[:3], **more}


def essentials(call):
    values = call[: HOOKS.start] + call[HOOKS.stop :]
    return [id(value) if isinstance(value, torch.Tensor) else value for value in values]


def every_op(name):
    target = TARGETS[name]
    # Intel's backend is not in this Triton. It has the rules of NVIDIA's.
    comparison = Comparison(TARGETS["sm_90"] if target.backend == "xpu" else target)
    package = import_module(target.package)
    kernels = package.kernel_set(Launcher(package.TABLES[name]))
    for case in CASES:
        for step in STEPS:
            case.run(OpFactory(kernels, case.dtype, block_size=64), step)
    return comparison.result(entries=sorted(entry_kernels(target)))


def every_kind_of_argument(name):
    comparison = Comparison(TARGETS[name])
    values = torch.empty(64)
    over_2_gib = torch.empty(1 << 30, device="meta")
    pointers = [values, values[1:], values[4:], values.half(), over_2_gib, over_2_gib[:4], None]
    strides = [0, 1, 17, 32, 1 << 31, (1 << 31) + 1, 1 << 63, 1.0, True]
    counts = [1, 16, 17, 1 << 31]
    devices = [next(DEVICES), next(DEVICES)]
    bound = Launcher(TABLES[name]).bind(probe, LaunchConfig(16, 16, 4))
    launches = list(itertools.product(devices, pointers, strides, counts))
    for comparison.driver.device, *args in 2 * launches:
        bound.launch((3, 2), *args)
    return comparison.result(num_kinds=len(launches), num_binaries=len(comparison.functions))


def with_a_profiler():
    comparison = Comparison(TARGETS["sm_90"])
    bound = Launcher(TABLES["sm_90"]).bind(probe, LaunchConfig(16, 16, 4))
    hooks = triton.knobs.runtime.launch_enter_hook
    bound.launch((1,), None, 1, 1)
    counts = []
    for change in (hooks.add, hooks.remove):
        change(print)
        bound.launch((1,), None, 1, 1)
        counts.append(comparison.direct["probe"])
    return counts


def with_a_constant_among_the_arguments():
    try:
        Launcher(TABLES["sm_90"]).launch(probe, (1,), LaunchConfig(16, 16, 4), None, 1, 1, 16)
    except TypeError as error:
        return str(error)


results = {
    "ops": {name: every_op(name) for name in ("sm_90", "gfx942", "pvc")},
    "arguments": {name: every_kind_of_argument(name) for name in ("sm_90", "gfx942")},
    "profiler": with_a_profiler(),
    "constant": with_a_constant_among_the_arguments(),
}
print(json.dumps(results))
