"""The shapes, dtypes and features for which each op is compiled.

The cases are a covering set, not a cross product: each entry of a launch table, and each branch
that a kernel takes at compile time, is in at least one.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from lanes.compiling import ops
from lanes.compiling.ops import HIDDEN, OpFactory, QuantScheme, Step
from manyrail import sdk


class Case(NamedTuple):
    name: str
    dtype: torch.dtype
    run: Callable[[OpFactory, Step], None]
    head_size: int | None = None


def _attention_case(
    dtype: torch.dtype,
    head_size: int,
    group: int = 4,
    windowed: bool = False,
    cache: torch.dtype | None = None,
    sinks: bool = False,
    span: int | None = None,
    bidirectional: bool = False,
) -> Case:
    name = f"head {head_size}, group {group}" + (", window, cap" if windowed else "")
    name += f", {str(cache).removeprefix('torch.')} cache" if cache else ""
    name += ", sinks" if sinks else ""
    name += f", spans of {span}" if span else ""
    name += ", bidirectional" if bidirectional else ""
    run = partial(
        ops.run_attention,
        head_size=head_size,
        group=group,
        cache=cache or dtype,
        bidirectional=bidirectional,
        sliding_window=4096 if windowed else None,
        soft_cap=50.0 if windowed else None,
        has_sinks=sinks,
        sparse_span=span,
    )
    return Case(name, dtype, run, head_size)


def _encoder_case(
    dtype: torch.dtype,
    head_size: int,
    group: int = 1,
    max_distance: int | None = None,
    has_bias: bool = False,
) -> Case:
    name = f"encoder {head_size}, group {group}"
    name += ", window" if max_distance else ""
    name += ", bias" if has_bias else ""
    run = partial(
        ops.run_encoder_attention,
        head_size=head_size,
        group=group,
        max_distance=max_distance,
        has_bias=has_bias,
    )
    return Case(name, dtype, run, head_size)


def _latent_case(
    dtype: torch.dtype, heads: int, is_sparse: bool = False, cache: torch.dtype | None = None
) -> Case:
    name = f"latent 512, {heads} heads" + (", sparse" if is_sparse else "")
    name += f", {str(cache).removeprefix('torch.')} cache" if cache else ""
    run = partial(ops.run_latent_attention, heads=heads, is_sparse=is_sparse, cache=cache or dtype)
    return Case(name, dtype, run, head_size=512)


def _multi_query_case(span: int = 1, window: int | None = None, top_k: int | None = None) -> Case:
    name = f"multi-query 512, span {span}"
    name += ", window" if window else ""
    name += f", top {top_k}" if top_k else ""
    run = partial(ops.run_multi_query_attention, span=span, window=window, top_k=top_k)
    return Case(name, torch.bfloat16, run, head_size=512)


def _pooled_indexer_case(dtype: torch.dtype, heads: int, head_size: int) -> Case:
    run = partial(ops.run_pooled_indexer, heads=heads, head_size=head_size)
    return Case(f"pooled indexer {heads}x{head_size}", dtype, run, head_size)


def _pool_case(dtype: torch.dtype, span: int, overlaps: bool = False) -> Case:
    name = f"gated pool 512, span {span}" + (", overlaps" if overlaps else "")
    return Case(
        name, dtype, partial(ops.run_gated_pool, spec=sdk.GatedPoolSpec(2, 512, span, overlaps))
    )


def _hyper_connection_case(dtype: torch.dtype, hidden_size: int) -> Case:
    run = partial(ops.run_hyper_connection, hidden_size=hidden_size)
    return Case(f"4 streams of {hidden_size}", dtype, run)


def _delta_case(dtype: torch.dtype, num_key_heads: int, by_channel: bool = False) -> Case:
    min_log_decay = -5.0 if by_channel else None
    spec = sdk.GatedDeltaRuleSpec(2, num_key_heads, 32, 128, 128, by_channel, min_log_decay)
    name = "delta rule 128x128" + (", decays by channel" if by_channel else "")
    return Case(name, dtype, partial(ops.run_delta_layer, spec=spec))


def _mamba2_case(dtype: torch.dtype, head_size: int, num_groups: int) -> Case:
    spec = sdk.Mamba2ScanSpec(2, 128, head_size, num_groups, 128)
    return Case(f"mamba2 {head_size}x128", dtype, partial(ops.run_mamba2_layer, spec=spec))


def _quantized_case(dtype: torch.dtype, run: Callable[..., None], scheme: QuantScheme) -> Case:
    return Case(f"quantized {scheme}", dtype, partial(run, scheme=scheme))


_AWQ = QuantScheme("int4", 128, has_offsets=True)
_FP8_BLOCKS = QuantScheme("fp8", 128, torch.float32)
_MXFP4 = QuantScheme("mxfp4", 32, torch.uint8)
_NVFP4 = QuantScheme("nvfp4", 16, torch.float8_e4m3fn)
_GROUPED = sdk.GroupedRouteSpec(8, num_groups=8, top_groups=4, scale=2.5, num_shared_experts=1)
_SOFTPLUS = sdk.GroupedRouteSpec(6, num_groups=1, top_groups=1, scale=1.5, score="sqrt_softplus")


COMMON_CASES = (
    _attention_case(torch.bfloat16, 64, group=8, sinks=True),
    _attention_case(torch.bfloat16, 128),
    _attention_case(torch.bfloat16, 128, windowed=True),
    _attention_case(torch.bfloat16, 256, windowed=True),
    _attention_case(torch.float16, 64, group=1, windowed=True),
    _attention_case(torch.float16, 128, group=7),
    _attention_case(torch.float32, 64, windowed=True),
    _attention_case(torch.float32, 128),
    _attention_case(torch.float32, 256),
    _attention_case(torch.bfloat16, 128, cache=torch.int8),
    _attention_case(torch.bfloat16, 128, cache=torch.float8_e4m3fn),
    _attention_case(torch.float16, 64, windowed=True, cache=torch.int8),
    _attention_case(torch.float32, 64, cache=torch.float8_e4m3fn),
    _encoder_case(torch.bfloat16, 72),
    _encoder_case(torch.float16, 32, has_bias=True),
    _latent_case(torch.bfloat16, 16),
    Case("token indexer", torch.bfloat16, ops.run_token_indexer),
    Case("block indexer", torch.bfloat16, ops.run_block_indexer),
    _delta_case(torch.bfloat16, num_key_heads=16),
    _mamba2_case(torch.bfloat16, 80, num_groups=8),
    _pool_case(torch.bfloat16, span=4, overlaps=True),
    _hyper_connection_case(torch.bfloat16, HIDDEN),
    _quantized_case(
        torch.bfloat16, ops.run_quantized_table, QuantScheme("int4", 32, torch.float32, True)
    ),
    _quantized_case(torch.bfloat16, ops.run_quantized_linear, QuantScheme("int8", HIDDEN)),
    _quantized_case(torch.bfloat16, ops.run_quantized_linear, _FP8_BLOCKS),
    _quantized_case(torch.float16, ops.run_quantized_table, QuantScheme("int8", 16)),
    _quantized_case(torch.float32, ops.run_quantized_linear, QuantScheme("int4", 32)),
    Case("8 experts", torch.bfloat16, ops.run_experts),
    Case("8 experts", torch.float32, ops.run_experts),
    Case(
        "8 quantized experts", torch.float16, partial(ops.run_experts, schemes=(_AWQ, _FP8_BLOCKS))
    ),
    Case(
        "2 of 8 experts",
        torch.float16,
        partial(ops.run_route, experts=8, top_k=2, renormalize=True),
    ),
    Case(
        "8 of 128 experts",
        torch.bfloat16,
        partial(ops.run_route, experts=128, top_k=8, renormalize=False),
    ),
    Case(
        "8 of 256 in groups",
        torch.float32,
        partial(ops.run_grouped_route, experts=256, spec=_GROUPED),
    ),
    Case("128 up projections", torch.bfloat16, ops.run_batched_linear),
    Case("adapters of rank 16", torch.bfloat16, partial(ops.run_lora, rank=16)),
    Case("adapters of rank 64", torch.float32, partial(ops.run_lora, rank=64)),
    Case(
        "gated layer", torch.bfloat16, partial(ops.run_layer, activations=("silu",), classic=False)
    ),
    Case(
        "gated layer",
        torch.float32,
        partial(ops.run_layer, activations=("gelu_tanh",), classic=False),
    ),
    Case(
        "classic layer",
        torch.float16,
        partial(
            ops.run_layer, activations=("gelu", "relu", "sigmoid", sdk.SquaredRelu()), classic=True
        ),
    ),
    Case("vocabulary 50257", torch.bfloat16, partial(ops.run_head, vocab_size=50257)),
    Case("vocabulary 128256", torch.float32, partial(ops.run_sampler, vocab_size=128256)),
    Case("penalties", torch.float32, partial(ops.run_penalties, vocab_size=151936)),
)

# These are slow to build, so a target that varies another's launch table gets few of them.
COSTLY_CASES = (
    _attention_case(torch.bfloat16, 512, group=8),
    _attention_case(torch.float32, 512, group=8),
    _attention_case(torch.bfloat16, 128, group=16, span=128),
    _latent_case(torch.bfloat16, 128, is_sparse=True, cache=torch.float8_e4m3fn),
    _latent_case(torch.float32, 16),
    _attention_case(torch.bfloat16, 128, group=2, windowed=True, bidirectional=True),
    _encoder_case(torch.bfloat16, 128, group=3, max_distance=64),
    _encoder_case(torch.bfloat16, 256, group=3, max_distance=256),
    _encoder_case(torch.bfloat16, 512),
    _encoder_case(torch.float32, 64, has_bias=True),
    _attention_case(torch.bfloat16, 256, group=12, span=4),
    _multi_query_case(window=128),
    _multi_query_case(top_k=2052),
    _multi_query_case(span=4, top_k=512),
    _multi_query_case(span=128),
    Case("token indexer", torch.float32, ops.run_token_indexer),
    _pooled_indexer_case(torch.bfloat16, 16, 256),
    _pooled_indexer_case(torch.float32, 4, 256),
    _pool_case(torch.float32, span=128),
    _hyper_connection_case(torch.float32, 7168),
    Case(
        "6 of 384 by softplus",
        torch.float32,
        partial(ops.run_grouped_route, experts=384, spec=_SOFTPLUS),
    ),
    _delta_case(torch.float32, num_key_heads=32, by_channel=True),
    _mamba2_case(torch.float16, 64, num_groups=1),
    Case("dilated convolution", torch.bfloat16, ops.run_dilated_conv),
    _quantized_case(torch.bfloat16, ops.run_quantized_table, _NVFP4),
    _quantized_case(torch.bfloat16, ops.run_clamped_experts, _MXFP4),
)

CASES = COMMON_CASES + COSTLY_CASES
