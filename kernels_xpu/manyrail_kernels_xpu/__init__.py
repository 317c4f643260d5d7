"""Triton kernels for Intel's GPUs, shaped for their sub-groups and their register file."""

from manyrail.sdk import KernelSet
from manyrail_kernels_triton.common import common_kernels
from manyrail_kernels_triton.launch import Launcher
from manyrail_kernels_xpu.attention import Attention
from manyrail_kernels_xpu.draw import DrawTokens
from manyrail_kernels_xpu.tables import TABLES

__all__ = ["TABLES", "kernel_set"]


def kernel_set(launcher: Launcher, invariant_matmul: bool = True) -> KernelSet:
    return KernelSet([Attention, DrawTokens, *common_kernels(invariant_matmul)], shared=launcher)
