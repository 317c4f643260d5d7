"""The layers of the `scale` cases, each as a function of a `TensorFactory` and its sizes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.head_sizes import head_sizes
from manyrail_conformance.cases.ops import (
    dense,
    experts,
    hyper_connection,
    lora,
    quantized,
    routing,
)
from manyrail_conformance.cases.ops.activations import MlpActivation
from manyrail_conformance.cases.ops.quant_formats import QuantFormat, exact_inputs, random_inputs
from manyrail_conformance.cases.ops.scale.matrices import LargeMatrix, huge_int4_matrix, huge_matrix
from manyrail_conformance.cases.ops.scale.sizes import (
    claim_huge_tensor,
    edge_indices,
    has_own_memory,
    require_huge_copy,
    require_own_kernel,
)
from manyrail_conformance.cases.ops.variant import OpSetup, TensorFactory
from manyrail_conformance.harness.assertions import NotDeclared
from manyrail_conformance.harness.memory import device_zeros, sparse_zeros
from manyrail_conformance.oracle import ops as oracle

Layer = Callable[..., OpSetup]
Quant = QuantFormat | None

_YARN_FACTOR = 1.35  # by which a model with a stretched context multiplies its cosines and sines
_NUM_DISTINCT_EXPERTS = 13


def linear(factory: TensorFactory, quant: Quant, out_features: int, in_features: int) -> OpSetup:
    return LargeMatrix(factory, quant, out_features, in_features).as_linear()


def biased_linear(factory: TensorFactory, out_features: int, in_features: int) -> OpSetup:
    return LargeMatrix(factory, None, out_features, in_features, bias=True).as_linear()


def lm_head(factory: TensorFactory, quant: Quant, vocab_size: int, width: int) -> OpSetup:
    vocab_size = factory.ctx.fit("out_features", vocab_size)
    return LargeMatrix(factory, quant, vocab_size, width).as_lm_head()


def embedding(factory: TensorFactory, vocab_size: int, width: int) -> OpSetup:
    return LargeMatrix(factory, None, vocab_size, width).as_embedding("__call__")


def table(factory: TensorFactory, quant: Quant, vocab_size: int, width: int) -> OpSetup:
    return LargeMatrix(factory, quant, vocab_size, width).as_embedding("embed")


def huge_linear(factory: TensorFactory) -> OpSetup:
    require_own_kernel(factory.ctx, sdk.Linear)
    return huge_matrix(factory).as_linear()


def huge_embedding(factory: TensorFactory) -> OpSetup:
    require_own_kernel(factory.ctx, sdk.Embedding)
    return huge_matrix(factory).as_embedding("__call__")


def huge_table(factory: TensorFactory) -> OpSetup:
    require_own_kernel(factory.ctx, sdk.QuantizedTable)
    return huge_int4_matrix(factory).as_embedding("embed")


def long_quantized_linear(factory: TensorFactory, quant: QuantFormat, in_features: int) -> OpSetup:
    # A long sum of equal terms rounds with a bias, so only kernels that quantize inputs get one.
    inputs = exact_inputs if quant.round_inputs else random_inputs
    setup = quantized.linear(quant, 16, in_features, inputs).setup(factory)
    return with_inputs(setup, lambda x: [factory.thinned(x)])


def quantized_mlp(
    factory: TensorFactory,
    quant: QuantFormat,
    hidden_size: int,
    intermediate_size: int,
    kind: MlpActivation = "silu",
) -> OpSetup:
    return quantized.mlp(quant, quant, hidden_size, intermediate_size, kind).setup(factory)


def gated_mlp(factory: TensorFactory, hidden_size: int, intermediate_size: int) -> OpSetup:
    return dense.gated_mlp(factory, "silu", hidden_size, intermediate_size, bias=True)


def gated_norm(factory: TensorFactory, num_groups: int, group_size: int) -> OpSetup:
    return dense.gated_norm(num_groups, group_size, "silu", norm_before_gate=True).setup(factory)


def gate_then_norm(factory: TensorFactory, num_groups: int, group_size: int) -> OpSetup:
    variant = dense.gated_norm(num_groups, group_size, "sigmoid", norm_before_gate=False)
    return variant.setup(factory)


def swiglu(factory: TensorFactory, width: int) -> OpSetup:
    return dense.activation(factory, "silu", gated=True, width=width)


def rope(
    factory: TensorFactory,
    qk_norm: bool,
    num_positions: int,
    base: int,
    num_heads: int,
    num_kv_heads: int,
    head_size: int | None = None,
) -> OpSetup:
    """Only the rows at `edge_indices` are filled. Each table is scaled by a factor of its own."""
    ctx = factory.ctx
    usable_sizes = head_sizes(ctx.capabilities)
    if head_size is None or (ctx.capabilities.head_sizes and head_size not in usable_sizes):
        head_size = min(usable_sizes, key=lambda size: abs(size - (head_size or 32)))
    shape = (num_positions, head_size)
    if num_positions * head_size > 2**28:
        claim_huge_tensor(ctx, num_positions * head_size, torch.float32.itemsize)
    ctx.at_scale(rope_base=base)
    edges = edge_indices(num_positions)[::-1]
    positions = torch.tensor(edges)
    rows = oracle.cos_sin_rows(positions, head_size, base) * ctx.rng.uniform(1.1, _YARN_FACTOR)
    cos_sin = sparse_zeros(shape, torch.float32)
    cos_sin[positions] = rows
    device_table = device_zeros(ctx, shape, torch.float32)
    device_table[ctx.to_device(positions.to(ctx.index_dtype))] = ctx.to_device(rows)

    def make_positions(num_tokens: int) -> Tensor:
        return torch.from_numpy(np.resize(edges, num_tokens)).to(ctx.index_dtype)

    return dense.rope(
        factory, cos_sin, device_table, make_positions, qk_norm, num_heads, num_kv_heads
    )


def router(
    factory: TensorFactory, num_experts: int, top_k: int, renormalize: bool = False
) -> OpSetup:
    return routing.router(num_experts, top_k, renormalize).setup(factory)


def grouped_router(
    factory: TensorFactory,
    num_experts: int,
    top_k: int,
    num_groups: int,
    top_groups: int,
    **options: Any,
) -> OpSetup:
    spec = sdk.GroupedRouteSpec(top_k, num_groups, top_groups, scale=2.5, num_shared_experts=1)
    return routing.grouped_router(num_experts, replace(spec, **options)).setup(factory)


def moe(
    factory: TensorFactory,
    quant: Quant,
    num_experts: int,
    top_k: int,
    hidden_size: int,
    intermediate_size: int,
    **options: Any,
) -> OpSetup:
    options.setdefault("num_distinct", min(num_experts, _NUM_DISTINCT_EXPERTS))
    quants = (quant, quant) if quant else None
    variant = experts.moe(num_experts, top_k, hidden_size, intermediate_size, quants, **options)
    return variant.setup(factory)


def huge_moe(factory: TensorFactory) -> OpSetup:
    """The stack of `gate_up` matrices has over 2^31 elements."""
    require_own_kernel(factory.ctx, sdk.Experts)
    if not has_own_memory(factory.ctx):
        raise NotDeclared("so many experts are tried only on a device with memory of its own")
    num_experts, hidden_size, intermediate_size = 260, 4096, 1024
    num_elements = num_experts * 2 * intermediate_size * hidden_size
    require_huge_copy(factory.ctx, num_elements, factory.weight_dtype.itemsize)
    sizes = (num_experts, 2, hidden_size, intermediate_size)
    return moe(factory, None, *sizes, active=(1, 128, 256, 259), num_distinct=5)


def adapted(
    factory: TensorFactory, in_features: int, out_features: int, max_rank: int, num_slots: int
) -> OpSetup:
    """The tokens take every slot in turn, and then none."""
    outputs = (out_features - 8, 8)
    setup = lora.adapted(in_features, outputs, max_rank, num_slots).setup(factory)
    in_turn = np.arange(num_slots - 1, -2, -1)

    def with_slots(x: Tensor, y: Tensor, slots: Tensor) -> list[Tensor]:
        return [x, y, torch.from_numpy(np.resize(in_turn, len(x))).to(slots.dtype)]

    return with_inputs(setup, with_slots)


def one_adapter(factory: TensorFactory, max_rank: int) -> OpSetup:
    """Every token has the same slot, as in one long prefill."""
    setup = adapted(factory, 16, 16, max_rank, num_slots=1)
    return with_inputs(setup, lambda x, y, slots: [x, y, torch.zeros_like(slots)])


def read_streams(factory: TensorFactory, hidden_size: int) -> OpSetup:
    spec = sdk.HyperConnectionSpec(4, factory.eps or 1e-6, eps=1e-6, num_iterations=2)
    return hyper_connection.read(spec, hidden_size).setup(factory)


def write_streams(factory: TensorFactory, hidden_size: int) -> OpSetup:
    return hyper_connection.write(4, hidden_size).setup(factory)


def logprobs(factory: TensorFactory, vocab_size: int, num_top: int) -> OpSetup:
    """The logits are sixteenths, which every dtype holds, so many tie. Some rows are flat."""
    ctx = factory.ctx

    def make_inputs(num_rows: int) -> list[Tensor]:
        logits = ctx.randn(num_rows, vocab_size, dtype=torch.float32, scale=2.5)
        logits[1::3] /= 16
        logits[0::3, -1] = 15
        logits[1::3, -2] = -15
        token_ids = np.resize(edge_indices(vocab_size)[::-1], num_rows)
        return [(16 * logits).round() / 16, torch.from_numpy(token_ids).to(ctx.index_dtype)]

    def formula(dtype: torch.dtype, logits: Tensor, token_ids: Tensor) -> tuple[Tensor, ...]:
        logits = logits.to(torch.promote_types(dtype, torch.float32))
        values, ranks, top_ids, top_values = oracle.logprobs(logits, token_ids, num_top)
        return values, ranks.to(ctx.index_dtype), top_ids.to(ctx.index_dtype), top_values

    sizes = {"vocab_size": vocab_size}
    return OpSetup(
        [], make_inputs, formula, contiguous_inputs=(0,), call_args=[num_top], sizes=sizes
    )


def with_inputs(setup: OpSetup, change: Callable[..., list[Tensor]]) -> OpSetup:
    return replace(setup, make_inputs=lambda num_tokens: change(*setup.make_inputs(num_tokens)))


def with_magnitude(setup: OpSetup, factor: float) -> OpSetup:
    """Multiplies the activations, but not what a router or a hyper-connection has computed."""

    def multiply(first: Tensor, *others: Tensor) -> list[Tensor]:
        scaled = [x * factor if setup.may_be_strided(i, x) else x for i, x in enumerate(others, 1)]
        return [first * factor, *scaled]

    return with_inputs(setup, multiply)


def tiny_epsilon(factory: TensorFactory, layer: Layer, eps: float, *args: Any) -> OpSetup:
    """A norm whose inputs are as small as the root of its epsilon."""
    return with_magnitude(layer(replace(factory, eps=eps), *args), eps**0.5)


def with_outliers(factory: TensorFactory, layer: Layer, *args: Any) -> OpSetup:
    """One token's last feature dwarfs the others, and another token lies far from zero."""

    def add_outliers(x: Tensor, *others: Tensor) -> list[Tensor]:
        x[0, ..., -1] = 3000
        x[3] += 40
        return [x, *others]

    return with_inputs(layer(factory, *args), add_outliers)
