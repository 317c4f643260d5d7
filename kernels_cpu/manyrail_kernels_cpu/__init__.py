"""C++ kernels for CPUs. They accumulate in float32, and are batch-invariant."""

from functools import partial

from manyrail.sdk import Capture, KernelSet
from manyrail_kernels_cpu import (
    attention,
    encoder_attention,
    experts,
    hyper_connection,
    indexer,
    latent_attention,
    linear,
    lora,
    pooling,
    recurrent,
    rowwise,
    sampler,
)
from manyrail_kernels_cpu.isa import is_usable, usable_isas
from manyrail_kernels_cpu.native import NativeRuntime
from manyrail_kernels_cpu.replay import CpuGraph

__all__ = ["capture", "is_usable", "kernel_set", "usable_isas"]


def kernel_set(isa: str, num_threads: int) -> KernelSet:
    """The kernels for one of `usable_isas()`."""
    kernels = (
        attention.Attention,
        encoder_attention.EncoderAttention,
        latent_attention.LatentAttention,
        latent_attention.MultiQueryAttention,
        indexer.TokenIndexer,
        indexer.BlockIndexer,
        recurrent.CausalConv,
        recurrent.GatedDeltaRule,
        recurrent.Mamba2Scan,
        pooling.GatedPool,
        hyper_connection.HyperConnection,
        linear.Embedding,
        linear.Linear,
        linear.BatchedLinear,
        linear.GatedMlp,
        linear.TiedEmbedding,
        experts.Route,
        experts.GroupedRoute,
        experts.Experts,
        lora.Lora,
        rowwise.Norm,
        rowwise.AddNorm,
        rowwise.GatedNorm,
        rowwise.Activation,
        rowwise.Rope,
        rowwise.QkNormRope,
        sampler.Sampler,
        sampler.ApplyPenalties,
        sampler.Logprobs,
    )
    return KernelSet(kernels, shared=NativeRuntime(isa, num_threads))


def capture(kernels: KernelSet) -> Capture:
    """Graph capture for steps that run on `kernels`, a result of `kernel_set`."""
    return partial(CpuGraph, kernels.shared)
