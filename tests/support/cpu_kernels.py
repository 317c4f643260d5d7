"""Builds the CPU's kernels without an engine."""

import torch

from manyrail import sdk
from manyrail_kernels_cpu import usable_isas
from manyrail_kernels_cpu.native import NativeRuntime


def cpu_context(isa=None, num_threads=1, **options):
    """The default instruction set is the best that this processor runs."""
    runtime = NativeRuntime(isa or usable_isas()[0], num_threads)
    device = torch.device("cpu")
    return sdk.OpContext(device, torch.float32, torch.int32, runtime, None, None, **options)
