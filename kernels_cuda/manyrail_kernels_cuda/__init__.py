"""Triton kernels for NVIDIA's and AMD's GPUs: the same sources, under each one's launch table."""

from manyrail.sdk import KernelSet
from manyrail_kernels_cuda.attention import Attention
from manyrail_kernels_cuda.draw import DrawTokens
from manyrail_kernels_cuda.tables import TABLES
from manyrail_kernels_triton.common import common_kernels
from manyrail_kernels_triton.launch import Launcher

__all__ = ["TABLES", "kernel_set"]


def kernel_set(launcher: Launcher, invariant_matmul: bool = True) -> KernelSet:
    return KernelSet([Attention, DrawTokens, *common_kernels(invariant_matmul)], shared=launcher)
