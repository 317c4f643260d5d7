"""Reads a layer's sizes, by the axes of `sdk.Limits`, from what its kernel is built with."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from manyrail import sdk

_TABLES = (sdk.Embedding, sdk.TiedEmbedding, sdk.QuantizedTable)


def layer_sizes(contract: type[sdk.Op], args: Sequence[Any]) -> dict[str, int]:
    """The sizes that no setting or step changes. `args` follow the constructor's context."""
    if not args:
        return {}
    if contract is sdk.Route:
        return {"experts_per_token": args[0]}
    if contract is sdk.GroupedRoute:
        return {"experts_per_token": args[0].top_k, "num_experts": len(args[1])}
    if contract in (sdk.Experts, sdk.QuantizedExperts):
        return {"num_experts": len(args[0])} | _of_matrices([args[0][0], args[1][0]])
    if contract in (sdk.Rope, sdk.QkNormRope):
        return {"head_size": args[-1].shape[1]}
    if contract is sdk.BatchedLinear:
        return {"num_heads": len(args[0])} | _of_matrices(args)
    if contract in _TABLES:
        return {"vocab_size": args[0].shape[0]} | _of_matrices(args)
    if contract in (sdk.GatedNorm, sdk.HyperConnection):
        return {"in_features": args[1].shape[-1]}
    return _of_spec(args[0]) or _of_spec_with_heads(args[0]) or _of_matrices(args)


def _of_spec(spec: object) -> dict[str, int]:
    match spec:
        case sdk.NormWeights():
            return {"in_features": len(spec.weight)}
        case sdk.LoraSpec():
            return {
                "in_features": spec.inputs,
                "out_features": sum(spec.outputs),
                "lora_rank": spec.max_rank,
                "num_lora_slots": spec.num_slots,
            }
        case sdk.CausalConvSpec():
            return {"in_features": spec.num_channels}
        case sdk.GatedPoolSpec():
            return {"in_features": spec.input_size}
    return {}


def _of_spec_with_heads(spec: object) -> dict[str, int]:
    match spec:
        case sdk.AttentionSpec():
            heads = _of_heads(spec.num_heads, spec.num_kv_heads, spec.head_size)
            return heads | {"window": spec.sliding_window or 0}
        case sdk.MultiQueryAttentionSpec():
            heads = _of_heads(spec.num_heads, 1, spec.head_size)
            return heads | {"window": spec.sliding_window or 0}
        case sdk.EncoderAttentionSpec():
            return _of_heads(spec.num_heads, spec.num_kv_heads, spec.head_size)
        case sdk.LatentAttentionSpec():
            return _of_heads(spec.num_heads, 1, spec.latent_size)
        case sdk.IndexerSpec() | sdk.Mamba2ScanSpec():
            return {"num_heads": spec.num_heads, "head_size": spec.head_size}
        case sdk.GatedDeltaRuleSpec():
            head_size = max(spec.key_size, spec.value_size)
            return _of_heads(spec.num_heads, spec.num_key_heads, head_size)
    return {}


def _of_heads(num_heads: int, num_kv_heads: int, head_size: int) -> dict[str, int]:
    return {
        "num_heads": num_heads,
        "num_kv_heads": num_kv_heads,
        "heads_per_kv_head": num_heads // num_kv_heads,
        "head_size": head_size,
    }


def _of_matrices(args: Sequence[object]) -> dict[str, int]:
    """The largest sizes of those arguments that are weights."""
    sizes: dict[str, int] = {}
    for arg in args:
        weights = arg.weight if isinstance(arg, sdk.LinearWeights) else arg
        match weights:
            case Tensor() if weights.ndim > 1:
                num_bytes = weights.nbytes
            case sdk.QuantizedWeights():
                num_bytes = weights.codes.nbytes
            case sdk.StreamedWeights():
                num_bytes = weights.output_size * weights.template.codes.nbytes
            case _:
                continue
        own = {
            "out_features": weights.shape[-2],
            "in_features": weights.shape[-1],
            "tensor_elements": math.prod(weights.shape),
            "tensor_bytes": num_bytes,
        }
        sizes = {axis: max(size, sizes.get(axis, 0)) for axis, size in own.items()}
    return sizes
