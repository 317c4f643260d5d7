"""The variants of the fused experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.ops.activations import (
    DEEPSEEK_SWIGLU,
    GPT_OSS_SWIGLU,
    OFFSET_SWIGLU,
    SQUARED_RELU,
    TIGHT_SWIGLU,
    activation_name,
    gate_up_features,
    gated_mlp,
)
from manyrail_conformance.cases.ops.quant_formats import (
    FP8,
    ID_SUFFIXES,
    INT4,
    INT8,
    IQ4_XS,
    MXFP4,
    NVFP4,
    Q4_K,
    Q5_K,
    Q6_K,
    InputGenerator,
    QuantFormat,
    exact_inputs,
    inputs_with_nan,
    random_inputs,
)
from manyrail_conformance.cases.ops.variant import OpSetup, OpVariant, TensorFactory
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.oracle import ops as oracle


def _random_routing(
    ctx: CaseContext, num_tokens: int, active_experts: Sequence[int], top_k: int
) -> list[Tensor]:
    """Top-k ids and weights as `Route` would return them, if it chose only `active_experts`."""
    shuffled = ctx.rng.permuted(np.tile(active_experts, (num_tokens, 1)), axis=1)
    ids = np.sort(shuffled[:, :top_k])
    weights = ctx.rng.uniform(0.1, 1.0, ids.shape) / top_k  # they need not sum to 1
    return [torch.from_numpy(ids).to(ctx.index_dtype), torch.from_numpy(weights).float()]


class _Projection(NamedTuple):
    """One linear layer of one expert."""

    weights: sdk.LinearWeights | sdk.QuantizedWeights | sdk.StreamedWeights
    formula: Callable[[Tensor], Tensor]


def _random_projection(
    factory: TensorFactory,
    quant: QuantFormat | None,
    out_features: int,
    in_features: int,
    bias: bool,
) -> _Projection:
    if quant is None:
        weights = factory.linear_weights(out_features, in_features, bias)
        formula = partial(factory.linear_formula, weight=weights.weight, bias=weights.bias)
        return _Projection(weights, formula)
    if bias:
        quant = replace(quant, bias_dtype=torch.bfloat16)
    layer = quant.random_layer(factory, out_features, in_features)
    return _Projection(layer.weights, layer)


def moe(
    num_experts: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    quants: tuple[QuantFormat, QuantFormat] | None = None,
    *,
    kind: sdk.ActivationSpec = "silu",
    bias: Literal["gate_up", "down", "both"] | None = None,
    active: Sequence[int] = (),
    inputs: InputGenerator = random_inputs,
    num_distinct: int | None = None,
) -> OpVariant:
    """`quants` are for gate_up and for down. If `active` is given, no other expert gets a token.

    With `num_distinct`, the experts take so many different weights in turn.
    """
    gate_up_quant, down_quant = quants or (None, None)
    gate_up_size = gate_up_features(kind, intermediate_size)
    gate_up_bias = bias in ("gate_up", "both")
    down_bias = bias in ("down", "both")

    def setup(factory: TensorFactory) -> OpSetup:
        gate_ups = [
            _random_projection(factory, gate_up_quant, gate_up_size, hidden_size, gate_up_bias)
            for _ in range(num_distinct or num_experts)
        ]
        downs = [
            _random_projection(factory, down_quant, hidden_size, intermediate_size, down_bias)
            for _ in gate_ups
        ]
        gate_ups = list(islice(cycle(gate_ups), num_experts))
        downs = list(islice(cycle(downs), num_experts))
        experts = [
            partial(gated_mlp, gate_up=gate_up.formula, down=down.formula, kind=kind)
            for gate_up, down in zip(gate_ups, downs, strict=True)
        ]

        def make_inputs(num_tokens: int) -> list[Tensor]:
            x = inputs(factory, num_tokens, hidden_size)
            routing = _random_routing(factory.ctx, num_tokens, active or range(num_experts), top_k)
            return [x, *routing]

        gate_up_weights = [gate_up.weights for gate_up in gate_ups]
        down_weights = [down.weights for down in downs]
        return OpSetup(
            init_args=[gate_up_weights, down_weights, kind],
            make_inputs=make_inputs,
            formula=lambda _, x, ids, weights: oracle.moe(x, ids, weights, experts),
            contiguous_inputs=(1, 2),
            sizes={"experts_per_token": top_k},
        )

    name = f"{top_k}-of-{num_experts}-{activation_name(kind)}"
    if quants:
        name += f"-{gate_up_quant}-{down_quant}"
    name += f"-{hidden_size}x{intermediate_size}"
    if bias:
        name += "-bias" if bias == "both" else f"-{bias}_bias"
    if active:
        name += f"-{len(active)}-busy"
    return OpVariant(name + ID_SUFFIXES[inputs], setup)


def _dense_variants() -> list[OpVariant]:
    return [
        moe(4, 2, 32, 24, active=(0, 2, 3)).with_all_checks().in_quick(),
        moe(8, 3, 72, 101).with_all_checks(),
        moe(8, 2, 72, 101, kind="gelu_tanh", active=(2, 3, 6)),
        moe(8, 1, 72, 101, kind="relu", active=(5,)),
        moe(8, 2, 64, 96, kind="gelu", active=(0, 7)),
        moe(128, 8, 48, 24),
        moe(4, 2, 576, 768),
        moe(3, 2, 32, 24, kind=TIGHT_SWIGLU, bias="both").once_in_quick(),
        moe(8, 3, 72, 101, kind=GPT_OSS_SWIGLU, bias="both").with_all_checks(),
        moe(4, 2, 64, 96, kind=TIGHT_SWIGLU, inputs=inputs_with_nan),
        moe(3, 2, 32, 24, kind=OFFSET_SWIGLU).once_in_quick(),
        moe(8, 3, 72, 101, kind=DEEPSEEK_SWIGLU),
        moe(4, 2, 72, 101, kind="sigmoid"),
        moe(8, 2, 72, 101, bias="gate_up", active=(2, 3, 6)),
        moe(8, 2, 72, 101, bias="down", active=(2, 3, 6)),
        moe(3, 2, 32, 24, kind=SQUARED_RELU).once_in_quick(),
        moe(8, 3, 72, 101, kind=SQUARED_RELU, bias="both").with_all_checks(),
        moe(4, 2, 64, 96, kind=SQUARED_RELU, inputs=inputs_with_nan),
        # One shared expert after the routed ones, whose id a byte cannot hold.
        moe(257, 9, 16, 8, bias="down"),
    ]


def _quantized_variants() -> list[OpVariant]:
    gate_up = QuantFormat("int4", 128, offsets=True)
    down = QuantFormat("int8", 16, torch.float32)
    rounded = (INT4.rounded, INT8.rounded)
    fp8_groups = replace(FP8, group_size=128)
    return [
        moe(4, 2, 32, 32, (INT4, INT8), active=(0, 2, 3)).with_all_checks().in_quick(),
        moe(8, 3, 96, 64, rounded).with_all_checks(),
        moe(8, 3, 96, 64, (INT8, INT4)).with_all_checks(),
        moe(8, 2, 202, 101, (gate_up, down), kind="gelu_tanh", active=(2, 3, 6)),
        moe(8, 2, 202, 101, (gate_up.rounded, down.rounded)),
        moe(8, 2, 160, 136, (FP8, fp8_groups)),
        moe(8, 2, 96, 64, (INT8.rounded, INT4), inputs=exact_inputs),
        moe(8, 1, 96, 64, rounded, active=(5,)),
        moe(8, 1, 96, 64, (INT8, INT8), active=(7,)),
        moe(128, 8, 64, 32, rounded),
        moe(4, 2, 512, 256, (Q4_K.rounded, Q6_K.rounded)).with_all_checks(),
        moe(4, 2, 288, 96, (Q5_K.rounded, IQ4_XS), inputs=exact_inputs),
        moe(4, 2, 96, 288, (INT8, Q4_K)),
        moe(4, 2, 256, 96, (replace(Q4_K, streamed=True), replace(INT8, streamed=True))),
        moe(4, 2, 512, 256, rounded).with_memory_check(),
        moe(4, 2, 96, 64, (INT4, INT8), kind="sigmoid", bias="gate_up"),
        moe(4, 2, 96, 64, rounded, kind=TIGHT_SWIGLU, bias="down", inputs=inputs_with_nan),
        moe(8, 3, 96, 160, (INT4, INT8), kind=SQUARED_RELU).with_all_checks(),
        moe(4, 2, 96, 160, rounded, kind=SQUARED_RELU, inputs=exact_inputs),
        moe(4, 2, 80, 101, (NVFP4, FP8), kind=SQUARED_RELU, bias="both"),
        moe(3, 2, 32, 32, (MXFP4, NVFP4), bias="both").once_in_quick(),
        moe(8, 4, 96, 160, (MXFP4, MXFP4), kind=GPT_OSS_SWIGLU, bias="both").with_all_checks(),
        moe(
            8,
            2,
            96,
            64,
            (MXFP4.rounded, MXFP4),
            kind=TIGHT_SWIGLU,
            bias="both",
            inputs=exact_inputs,
        ),
        moe(8, 3, 80, 48, (NVFP4, NVFP4), active=(1, 2, 5, 7)),
        moe(8, 3, 80, 48, (NVFP4.rounded, NVFP4.rounded)).with_all_checks(),
        moe(4, 2, 80, 101, (NVFP4, FP8)),
        moe(4, 2, 72, 96, (INT8, MXFP4)),
        moe(4, 2, 96, 64, rounded, kind=OFFSET_SWIGLU, inputs=exact_inputs),
        moe(4, 2, 96, 160, (MXFP4, MXFP4), kind=DEEPSEEK_SWIGLU),
        moe(4, 2, 256, 128, (fp8_groups, fp8_groups), kind=DEEPSEEK_SWIGLU),
        moe(2, 2, 512, 256, (MXFP4.rounded, MXFP4.rounded)).with_memory_check(),
        moe(2, 2, 512, 256, (NVFP4.rounded, NVFP4.rounded)).with_memory_check(),
    ]


def variants() -> dict[type[sdk.Op], list[OpVariant]]:
    return {
        sdk.Experts: _dense_variants(),
        sdk.QuantizedExperts: _quantized_variants(),
    }
