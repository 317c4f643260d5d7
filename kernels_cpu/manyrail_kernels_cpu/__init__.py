"""Native kernels for CPUs. They sum in float32, and give the same bits in any batch."""

from functools import partial

from manyrail.sdk import Capture, KernelSet
from manyrail_kernels_cpu import attention, experts, linear, lora, rowwise, sampler
from manyrail_kernels_cpu.native import Native, usable_isas
from manyrail_kernels_cpu.replay import Recording

__all__ = ["capture", "kernel_set", "usable_isas"]


def kernel_set(isa: str, threads: int) -> KernelSet:
    """The kernels for one of `usable_isas()`."""
    kernels = (
        attention.Attention,
        linear.Embedding,
        linear.Linear,
        linear.GatedMlp,
        linear.TiedEmbedding,
        experts.Route,
        experts.Experts,
        lora.Lora,
        rowwise.Norm,
        rowwise.AddNorm,
        rowwise.Activation,
        rowwise.Rope,
        rowwise.QkNormRope,
        sampler.Sampler,
        sampler.Logprobs,
    )
    return KernelSet(kernels, shared=Native(isa, threads))


def capture(kernels: KernelSet) -> Capture:
    """Records steps that run on this result of `kernel_set`."""
    return partial(Recording, kernels.shared)
