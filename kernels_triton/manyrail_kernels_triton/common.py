"""The kernels that every GPU platform takes from this package."""

from manyrail.sdk import Op
from manyrail_kernels_triton import (
    edits,
    encoder_attention,
    experts,
    filters,
    hyper_connection,
    indexer,
    latent_attention,
    logprobs,
    lora,
    matmul,
    penalties,
    recurrent,
    rowwise,
)


def common_kernels(invariant_matmul: bool) -> list[type[Op]]:
    """The op classes. Without `invariant_matmul`, dense layers fall back to torch's GEMM."""
    linear: list[type[Op]] = [matmul.Linear, matmul.TiedEmbedding] if invariant_matmul else []
    return [
        *linear,
        matmul.QuantizedLinear,
        matmul.QuantizedTable,
        matmul.BatchedLinear,
        experts.Route,
        experts.GroupedRoute,
        experts.Experts,
        experts.QuantizedExperts,
        encoder_attention.EncoderAttention,
        latent_attention.LatentAttention,
        latent_attention.MultiQueryAttention,
        indexer.TokenIndexer,
        indexer.BlockIndexer,
        recurrent.CausalConv,
        recurrent.GatedDeltaRule,
        recurrent.Mamba2Scan,
        recurrent.GatedPool,
        hyper_connection.HyperConnection,
        lora.Lora,
        rowwise.Norm,
        rowwise.AddNorm,
        rowwise.GatedNorm,
        rowwise.Activation,
        rowwise.Rope,
        rowwise.QkNormRope,
        penalties.ApplyPenalties,
        edits.EditLogits,
        filters.FilterLogits,
        logprobs.Logprobs,
    ]
