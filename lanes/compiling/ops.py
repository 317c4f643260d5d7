"""Calls each op as a model would, on meta tensors."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.sdk.quantized import Layout
from manyrail_kernels_triton.launch import ceil_div

_KV_HEADS = 8
HIDDEN = 4096
_EXPERT_WIDTH = 768
_NUM_BLOCKS = 1 << 16  # over 2 GiB, where AMD's backend gives up 32-bit addressing


class Step(NamedTuple):
    """Everything that varies while one model is served."""

    tokens: int
    sequences: int
    table_width: int
    num_top: int = 5


# A single long decode uses split-KV, and a full batch does not.
STEPS = (Step(tokens=1, sequences=1, table_width=512), Step(2048, 64, 512))


@dataclass(frozen=True)
class OpFactory:
    """Builds one package's ops."""

    kernels: sdk.KernelSet
    dtype: torch.dtype
    block_size: int

    def build(self, contract: type[Any], *args: object) -> Any:
        kernel: Any = next(k for k in self.kernels.kernels if issubclass(k, contract))
        nothing: Any = None  # the lane is about these kernels, so there is no fallback
        context = sdk.OpContext(
            torch.device("meta"), self.dtype, torch.int32, self.kernels.shared, nothing, nothing
        )
        return kernel(context, *args)

    def values(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device="meta")

    def heads(self, tokens: int, head_size: int, group: int = 4) -> tuple[Tensor, ...]:
        """Queries, keys and values, as views into one projection."""
        fused = self.values(tokens, (group + 2) * _KV_HEADS, head_size)
        return tuple(fused.split([group * _KV_HEADS, _KV_HEADS, _KV_HEADS], 1))


class QuantScheme(NamedTuple):
    """One way of quantizing."""

    layout: Layout
    group_size: int
    scales: torch.dtype = torch.float16
    has_offsets: bool = False

    def __str__(self) -> str:
        suffix = "+" if self.has_offsets else ""
        return f"{self.layout}/{self.group_size}{suffix}"

    def weights(self, outputs: int, inputs: int) -> sdk.QuantizedWeights:
        dtype = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(self.layout, torch.uint8)
        width = inputs // 2 if dtype == torch.uint8 else inputs
        codes = torch.empty(outputs, width, dtype=dtype, device="meta")
        scales = torch.empty(
            outputs, ceil_div(inputs, self.group_size), dtype=self.scales, device="meta"
        )
        offsets = scales if self.has_offsets else None
        row_scales = _floats(outputs) if self.layout == "nvfp4" else None
        return sdk.QuantizedWeights(
            self.layout, codes, self.group_size, scales, offsets, row_scales=row_scales
        )


def _ints(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32, device="meta")


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")


def _planned(factory: OpFactory, step: Step, contract: type[Any], spec: sdk.CacheSpec) -> Any:
    """An op with a paged cache, ready for this step."""
    op = factory.build(contract, spec)
    if isinstance(spec, sdk.AttentionSpec) and spec.has_sinks:
        op.load_sinks(1, _floats(spec.num_heads))
    op.allocate(_NUM_BLOCKS)
    count = step.sequences
    tables = _ints(count, step.table_width)
    op.plan(None, sdk.AttentionBatch(_ints(count + 1), _ints(count), tables, _ints(step.tokens)))
    return op


def run_attention(
    factory: OpFactory,
    step: Step,
    head_size: int,
    group: int,
    cache: torch.dtype,
    bidirectional: bool,
    **features: Any,
) -> None:
    spec = sdk.AttentionSpec(
        2,
        group * _KV_HEADS,
        _KV_HEADS,
        head_size,
        head_size**-0.5,
        factory.block_size,
        cache,
        **features,
    )
    attention = _planned(factory, step, sdk.Attention, spec)
    query, key, value = factory.heads(step.tokens, head_size, group)
    attention.write(1, key, value)
    if bidirectional:
        key_ends = sdk.KeyEnds(np.zeros(step.tokens, np.int32), _ints(step.tokens))
        attention.attend_bidirectional(1, query, key_ends)
    elif spec.sparse_span is None:
        attention.attend(1, query)
    else:
        attention.attend_sparse(1, query, _ints(step.tokens, _KV_HEADS, 2048 // spec.sparse_span))


def run_encoder_attention(
    factory: OpFactory,
    step: Step,
    head_size: int,
    group: int,
    max_distance: int | None,
    has_bias: bool,
) -> None:
    num_heads = group * _KV_HEADS
    spec = sdk.EncoderAttentionSpec(num_heads, _KV_HEADS, head_size, head_size**-0.5, max_distance)
    bias = _floats(num_heads, 257) if has_bias else None
    starts = np.linspace(0, step.tokens, step.sequences + 1, dtype=np.int32)
    attention = factory.build(sdk.EncoderAttention, spec, bias)
    sequences = sdk.PackedSequences(starts, _ints(len(starts)))
    attention(*factory.heads(step.tokens, head_size, group), sequences)


def run_latent_attention(
    factory: OpFactory, step: Step, heads: int, is_sparse: bool, cache: torch.dtype
) -> None:
    spec = sdk.LatentAttentionSpec(2, heads, 512, 64, 0.07, factory.block_size, cache, is_sparse)
    attention = _planned(factory, step, sdk.LatentAttention, spec)
    attention.write(1, factory.values(step.tokens, 512), factory.values(step.tokens, 64))
    queries = factory.values(step.tokens, heads, 512), factory.values(step.tokens, heads, 64)
    if is_sparse:
        attention.attend_sparse(1, *queries, _ints(step.tokens, 2048))
    else:
        attention.attend(1, *queries)


def run_multi_query_attention(
    factory: OpFactory, step: Step, span: int, window: int | None, top_k: int | None
) -> None:
    """A window's prior is its sinks, and that of pooled entries is the window's result."""
    step = step._replace(table_width=step.table_width * span)  # entries enough for split-KV
    spec = sdk.MultiQueryAttentionSpec(
        2, 64, 512, 0.04, factory.block_size, factory.dtype, span, window, top_k is not None
    )
    attention = _planned(factory, step, sdk.MultiQueryAttention, spec)
    attention.write(1, factory.values(step.tokens, 512))
    query = factory.values(step.tokens, 64, 512)
    prior = sdk.PartialAttention(_floats(step.tokens, 64), None if window else query)
    selection = _ints(step.tokens, top_k) if top_k else None
    attention.attend(1, query, prior if window or span > 1 else None, selection)


def _select_tokens(factory: OpFactory, step: Step, spec: sdk.IndexerSpec) -> None:
    indexer = _planned(factory, step, sdk.TokenIndexer, spec)
    indexer.write(1, factory.values(step.tokens, spec.head_size))
    query = factory.values(step.tokens, spec.num_heads, spec.head_size)
    indexer.select(1, query, _floats(step.tokens, spec.num_heads))


def run_token_indexer(factory: OpFactory, step: Step) -> None:
    spec = sdk.IndexerSpec(2, 64, 128, 2048, factory.block_size, factory.dtype)
    _select_tokens(factory, step, spec)


def run_pooled_indexer(factory: OpFactory, step: Step, heads: int, head_size: int) -> None:
    spec = sdk.PooledIndexerSpec(2, heads, head_size, 512, factory.block_size, factory.dtype, 4)
    _select_tokens(factory, step, spec)


def run_block_indexer(factory: OpFactory, step: Step) -> None:
    spec = sdk.BlockIndexerSpec(2, 4, 128, 16, factory.block_size, factory.dtype, 128, 1)
    indexer = _planned(factory, step, sdk.BlockIndexer, spec)
    indexer.select(1, factory.values(step.tokens, 4, 128))


def _planned_state(
    factory: OpFactory, step: Step, contract: type[Any], spec: sdk.StateSpec, *weights: Tensor
) -> Any:
    """A recurrent op, ready for this step."""
    op = factory.build(contract, spec)
    op.load_weights(1, *weights)
    op.allocate(_NUM_BLOCKS)
    count = step.sequences
    op.plan(None, sdk.StateBatch(_ints(count + 1), _ints(count), _ints(step.tokens)))
    return op


def _causal_conv(factory: OpFactory, step: Step, spec: sdk.CausalConvSpec) -> Tensor:
    weights = _floats(spec.num_channels, spec.kernel_size), _floats(spec.num_channels)
    conv = _planned_state(factory, step, sdk.CausalConv, spec, *weights)
    out: Tensor = conv(1, factory.values(step.tokens, spec.num_channels))
    return out


def _convolved(factory: OpFactory, step: Step, *shapes: tuple[int, int]) -> list[Tensor]:
    """Views of one convolution's output, with these shapes for a token."""
    widths = [count * size for count, size in shapes]
    out = _causal_conv(factory, step, sdk.CausalConvSpec(2, sum(widths), 4, "silu"))
    parts = out.split_with_sizes(widths, dim=1)
    return [part.view(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]


def run_dilated_conv(factory: OpFactory, step: Step) -> None:
    _causal_conv(factory, step, sdk.CausalConvSpec(2, HIDDEN, 4, dilation=3))


def run_delta_layer(factory: OpFactory, step: Step, spec: sdk.GatedDeltaRuleSpec) -> None:
    heads = spec.num_heads
    keys = (spec.num_key_heads, spec.key_size)
    inputs = _convolved(factory, step, keys, keys, (heads, spec.value_size))
    weights = _floats(heads), _floats(heads, spec.num_decays)
    rule = _planned_state(factory, step, sdk.GatedDeltaRule, spec, *weights)
    a = factory.values(step.tokens, heads, spec.num_decays)
    y = rule(1, *inputs, a, factory.values(step.tokens, heads))
    norm = sdk.GatedNormSpec(spec.value_size, 1e-6, "silu", norm_before_gate=True)
    factory.build(sdk.GatedNorm, norm, _floats(y.shape[1]))(y, y)


def run_mamba2_layer(factory: OpFactory, step: Step, spec: sdk.Mamba2ScanSpec) -> None:
    heads = spec.num_heads
    groups = (spec.num_groups, spec.state_size)
    x, b, c = _convolved(factory, step, (heads, spec.head_size), groups, groups)
    scan = _planned_state(factory, step, sdk.Mamba2Scan, spec, *[_floats(heads)] * 3)
    y = scan(1, x, factory.values(step.tokens, heads), b, c)
    norm = sdk.GatedNormSpec(y.shape[1] // spec.num_groups, 1e-5, "silu", norm_before_gate=False)
    factory.build(sdk.GatedNorm, norm, _floats(y.shape[1]))(y, y)


def run_gated_pool(factory: OpFactory, step: Step, spec: sdk.GatedPoolSpec) -> None:
    pool = _planned_state(factory, step, sdk.GatedPool, spec, _floats(spec.span, spec.input_size))
    x, gate = factory.values(step.tokens, 2 * spec.input_size).chunk(2, dim=1)
    pool(1, x, gate, _ints(step.tokens))


def run_hyper_connection(factory: OpFactory, step: Step, hidden_size: int) -> None:
    spec = sdk.HyperConnectionSpec(num_streams=4, norm_eps=1e-6, eps=1e-6, num_iterations=20)
    weights = _floats(24, 4 * hidden_size), _floats(24), _floats(24)
    connection = factory.build(sdk.HyperConnection, spec, *weights)
    streams = factory.values(step.tokens, 4, hidden_size)
    connection.write(streams, *connection.read(streams))


def run_layer(
    factory: OpFactory, step: Step, activations: tuple[sdk.ActivationSpec, ...], classic: bool
) -> None:
    """A classic layer has biases, a layer norm and no gate. The others normalize each head."""
    x = factory.values(step.tokens, HIDDEN)
    bias = factory.values(HIDDEN) if classic else None
    factory.build(sdk.Linear, sdk.LinearWeights(factory.values(HIDDEN, HIDDEN), bias))(x)
    norm = sdk.NormWeights("layer" if classic else "rms", 1e-5, factory.values(HIDDEN), bias)
    factory.build(sdk.Norm, norm)(x)
    factory.build(sdk.AddNorm, norm)(x, x)
    for kind in activations:
        factory.build(sdk.Activation, kind, not classic)(factory.values(step.tokens, 2 * 14336))
    head_norms = [] if classic else [sdk.NormWeights("rms", 1e-6, factory.values(128))] * 2
    rope = factory.build(sdk.Rope if classic else sdk.QkNormRope, *head_norms, _floats(8192, 128))
    rope(*factory.heads(step.tokens, 128)[:2], _ints(step.tokens))


def run_head(factory: OpFactory, step: Step, vocab_size: int) -> None:
    head = factory.build(sdk.TiedEmbedding, factory.values(vocab_size, HIDDEN))
    head.embed(_ints(step.tokens))
    head.project(factory.values(step.sequences, HIDDEN))


def run_quantized_linear(factory: OpFactory, step: Step, scheme: QuantScheme) -> None:
    factory.build(sdk.QuantizedLinear, scheme.weights(HIDDEN, HIDDEN))(
        factory.values(step.tokens, HIDDEN)
    )


def run_quantized_table(factory: OpFactory, step: Step, scheme: QuantScheme) -> None:
    table = factory.build(sdk.QuantizedTable, scheme.weights(50257, HIDDEN))
    table.project(table.embed(_ints(step.tokens)))


def run_route(factory: OpFactory, step: Step, experts: int, top_k: int, renormalize: bool) -> None:
    factory.build(sdk.Route, top_k, renormalize)(factory.values(step.tokens, experts))


def run_experts(factory: OpFactory, step: Step, schemes: tuple[QuantScheme, ...] = ()) -> None:
    shapes = (2 * _EXPERT_WIDTH, HIDDEN), (HIDDEN, _EXPERT_WIDTH)
    layers: list[object] = [sdk.LinearWeights(factory.values(*shape)) for shape in shapes]
    if schemes:
        layers = [scheme.weights(*shape) for scheme, shape in zip(schemes, shapes, strict=True)]
    contract = sdk.QuantizedExperts if schemes else sdk.Experts
    mixture = factory.build(contract, *([layer] * 8 for layer in layers), "silu")
    mixture(factory.values(step.tokens, HIDDEN), _ints(step.tokens, 2), _floats(step.tokens, 2))


def run_clamped_experts(factory: OpFactory, step: Step, scheme: QuantScheme) -> None:
    """gpt-oss's, which have biases."""
    width = 2880
    gate_up = replace(scheme.weights(2 * width, width), bias=factory.values(2 * width))
    down = replace(scheme.weights(width, width), bias=factory.values(width))
    activation = sdk.ClampedSwiglu(alpha=1.702, limit=7.0)
    mixture = factory.build(sdk.QuantizedExperts, [gate_up] * 32, [down] * 32, activation)
    mixture(factory.values(step.tokens, width), _ints(step.tokens, 4), _floats(step.tokens, 4))


def run_grouped_route(
    factory: OpFactory, step: Step, experts: int, spec: sdk.GroupedRouteSpec
) -> None:
    factory.build(sdk.GroupedRoute, spec, _floats(experts))(factory.values(step.tokens, experts))


def run_batched_linear(factory: OpFactory, step: Step) -> None:
    """Absorbs the keys' up projection into the part of each query that has no RoPE."""
    query = factory.values(step.tokens, 128, 192)[..., :128]
    factory.build(sdk.BatchedLinear, factory.values(128, 512, 128))(query)


def run_lora(factory: OpFactory, step: Step, rank: int) -> None:
    outputs = (HIDDEN, 1024, 1024)
    lora = factory.build(sdk.Lora, sdk.LoraSpec(HIDDEN, outputs, rank, num_slots=4))
    x, y = (factory.values(step.tokens, width) for width in (HIDDEN, sum(outputs)))
    lora(x, y, _ints(step.tokens))


def run_sampler(factory: OpFactory, step: Step, vocab_size: int) -> None:
    rows = step.sequences
    edits = step.tokens
    logits = _floats(rows, vocab_size)
    batch = sdk.SamplingBatch(
        temperature=_floats(rows),
        min_p=_floats(rows),
        top_k=_ints(rows),
        top_p=_floats(rows),
        streams=_ints(rows, 4),
        all_greedy=False,
        any_filter=True,
        masks=sdk.TokenMasks(_ints(rows), _ints(rows, (vocab_size + 31) // 32)),
        edits=sdk.LogitEdits(_ints(edits), _ints(edits), *(_floats(edits) for _ in range(3))),
    )
    for stage in (sdk.EditLogits, sdk.FilterLogits, sdk.DrawTokens):
        factory.build(stage)(logits, batch)
    factory.build(sdk.DrawTokens)(logits, replace(batch, all_greedy=True))
    factory.build(sdk.Logprobs)(logits, _ints(rows), step.num_top)


def run_penalties(factory: OpFactory, step: Step, vocab_size: int) -> None:
    rows = step.sequences
    logits = _floats(rows, vocab_size)
    penalties = sdk.Penalties(
        _ints(rows), _ints(rows, vocab_size), _floats(rows), _ints(rows), _floats(step.tokens)
    )
    for drafts in (None, _ints(rows, 3)):
        factory.build(sdk.ApplyPenalties)(logits, penalties._replace(drafts=drafts))
