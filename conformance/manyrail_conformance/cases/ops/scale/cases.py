"""Which layers are tried at which sizes.

One axis is large and the others are thin, apart from a few crossings. Each size lies just beyond
the largest model's, and beyond the next power of two.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from manyrail import sdk
from manyrail.planning.resolve import widens_bfloat16
from manyrail_conformance.cases.ops import dense
from manyrail_conformance.cases.ops.activations import (
    OFFSET_SWIGLU,
    SQUARED_RELU,
    UNGATED_GELU,
    activation_name,
    is_gated,
)
from manyrail_conformance.cases.ops.quant_formats import (
    FP8,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    Q4_K,
    Q6_K,
)
from manyrail_conformance.cases.ops.scale import checks, setups
from manyrail_conformance.cases.ops.scale.setups import Layer
from manyrail_conformance.cases.ops.scale.sizes import Size
from manyrail_conformance.cases.ops.scale.variant import ScaleVariant, scale_case
from manyrail_conformance.harness.case import Case

_inputs = partial(Size, "in_features")
_outputs = partial(Size, "out_features")
_experts = partial(Size, "num_experts")
_top_k = partial(Size, "experts_per_token")
_heads = partial(Size, "num_heads")
_kv_heads = partial(Size, "num_kv_heads")
_positions = partial(Size, "position")
_base = partial(Size, "rope_base")
_rank = partial(Size, "lora_rank")
_slots = partial(Size, "num_lora_slots")

_HIDDEN = _inputs(16_416)
_WIDE = _inputs(33_024)
_INTERMEDIATE = _inputs(66_048)
_TALL = _outputs(270_001)
_VOCAB = Size("vocab_size", 270_001)
_NGRAM_VOCAB = Size("vocab_size", 2**24 + 70)  # more ids than float32 can tell apart

_AFFINE = replace(INT4, offsets=True, bias_dtype=torch.bfloat16)
_FORMATS = (_AFFINE, INT4.rounded, INT8.rounded, FP8, MXFP4, NVFP4)
_BIASED_FORMATS = [
    replace(quant, bias_dtype=torch.bfloat16)
    for quant in (_AFFINE.rounded, replace(INT8, offsets=True), FP8, MXFP4, NVFP4, Q4_K.rounded)
]
_ROPES = ((sdk.Rope, False), (sdk.QkNormRope, True))
_MOES = ((sdk.Experts, None), (sdk.QuantizedExperts, INT4.rounded))
_LOOKUPS = (setups.embedding, setups.table)
_CHEAP_OPS = (sdk.Linear, sdk.Norm, sdk.Activation, sdk.Embedding)
_THIN_LOGPROBS = ScaleVariant(sdk.Logprobs, "top3-of-12", setups.logprobs, (12, 3))


def cases(capabilities: sdk.Capabilities) -> Iterator[Case]:
    default_dtype = capabilities.dtypes[0]
    thin = _thin_layers()
    variants = [
        *(variant.busy() for variant in thin),
        *_large_matrices(),
        *_large_tables(),
        *_wide_rows(),
        *_long_contexts(),
        *_many_experts(),
        *_large_adapters(),
        *_tiny_epsilons(),
    ]
    for dtype in capabilities.dtypes:
        extreme = [] if dtype == "float16" else list(_extreme_magnitudes(thin))
        for variant in variants + extreme:
            yield variant.steps_case(variant.config(dtype), quick=dtype == default_dtype)
    for variant in _logprobs():
        yield variant.steps_case(variant.config(default_dtype), quick=True)
    yield from _thin_cases(_THIN_LOGPROBS, default_dtype)
    for variant in (*_options(), *_full_steps()):
        costly = replace(variant, on_host_reference=False)
        yield costly.steps_case(costly.config(default_dtype), quick=False)
    for variant in _huge_weights():
        yield variant.steps_case(variant.config(default_dtype), quick=False)
    if "float32" in capabilities.dtypes:
        yield from _narrow_matmul_cases(variants, widens_bfloat16(capabilities))
    for variant in thin:
        yield from _thin_cases(variant, default_dtype)


def _thin_cases(variant: ScaleVariant, dtype: str) -> Iterator[Case]:
    config = variant.config(dtype)
    is_cheap = variant.contract in _CHEAP_OPS
    repeats = partial(checks.repeats, num_calls=4200 if is_cheap else 1100)
    yield scale_case("repeats", repeats, config, quick=True)
    if variant.layer not in (*_LOOKUPS, setups.read_streams, setups.write_streams, setups.logprobs):
        yield scale_case("far_rows", checks.far_rows, config, quick=True)
    if variant.contract in (sdk.Lora, sdk.Experts, sdk.QuantizedExperts):
        yield scale_case("handovers", checks.handovers, config, quick=False)
    if variant.contract in (sdk.Linear, sdk.QuantizedLinear, sdk.Norm):
        yield scale_case("layers", checks.layers, config, quick=False)


def _narrow_matmul_cases(variants: list[ScaleVariant], widens: bool) -> Iterator[Case]:
    """Permission to round may select other kernels, and another layout of the weights."""
    for variant in variants:
        if variant.contract is sdk.Linear and variant.quick:
            config = variant.config("float32")
            yield variant.steps_case(replace(config, allow_int16=True), quick=False)
            if widens:
                rounded = replace(config, weight_dtype="bfloat16", allow_bfloat16=True)
                yield variant.steps_case(rounded, quick=False)


def _variant(contract: type[sdk.Op], name: str, layer: Layer, *args: Any) -> ScaleVariant:
    """`name` is a format string over the `args`."""
    return ScaleVariant(contract, name.format(*args), layer, args)


def _thin_layers() -> list[ScaleVariant]:
    """Every method of every op, at the least cost for each token and each call."""
    return [
        _variant(sdk.Embedding, "{}x{}", setups.embedding, 301, 16),
        _variant(sdk.Linear, "{}x{}", dense.linear, 16, 32, True),
        _variant(sdk.BatchedLinear, "{}x{}x{}", dense.batched_linear, 2, 8, 16),
        _variant(sdk.TiedEmbedding, "embed-{1}x{2}", setups.table, None, 301, 16),
        _variant(sdk.TiedEmbedding, "project-{1}x{2}", setups.lm_head, None, 24, 16),
        _variant(sdk.GatedMlp, "{}x{}", setups.gated_mlp, 16, 16),
        _variant(sdk.Norm, "{}-{}", dense.norm, "rms", 24),
        _variant(sdk.AddNorm, "{}-{}", dense.add_norm, "layer", 16),
        _variant(sdk.GatedNorm, "{}x{}", setups.gated_norm, 2, 8),
        _variant(sdk.Activation, "silu-{}", setups.swiglu, 16),
        *(_variant(op, "thin", setups.rope, norm, 4100, 10**4, 1, 1) for op, norm in _ROPES),
        _variant(sdk.QuantizedLinear, "{}", setups.linear, _AFFINE, 16, 32),
        _variant(sdk.QuantizedLinear, "{}", setups.linear, INT8.rounded, 16, 32),
        _variant(sdk.QuantizedGatedMlp, "{}", setups.quantized_mlp, INT4.rounded, 32, 32),
        _variant(sdk.QuantizedTable, "embed-{}", setups.table, INT4, 301, 32),
        _variant(sdk.QuantizedTable, "project-{}", setups.lm_head, INT8, 24, 32),
        _variant(sdk.Route, "{1}-of-{0}", setups.router, 8, 2),
        _variant(sdk.GroupedRoute, "{1}-of-{0}", setups.grouped_router, 8, 2, 2, 1),
        _variant(sdk.Experts, "{2}-of-{1}", setups.moe, None, 3, 2, 16, 8),
        _variant(sdk.QuantizedExperts, "{2}-of-{1}", setups.moe, INT4.rounded, 2, 1, 32, 32),
        _variant(sdk.Lora, "rank{2}", setups.adapted, 16, 16, 4, 2),
        _variant(sdk.HyperConnection, "read-{}", setups.read_streams, 8),
        _variant(sdk.HyperConnection, "write-{}", setups.write_streams, 8),
    ]


def _large_matrices() -> Iterator[ScaleVariant]:
    linear = partial(_variant, sdk.Linear, "{}x{}-bias", setups.biased_linear)
    yield _variant(sdk.Linear, "{}x{}-bias", dense.linear, _TALL, 8, True)
    yield _variant(sdk.Linear, "{}x{}", dense.linear, 24, _INTERMEDIATE).at(1, 19, 70)
    yield _variant(sdk.Linear, "{}x{}-bias", dense.linear, 24, _WIDE, True).at(1, 5, 19, 70)
    yield linear(_outputs(4128), _inputs(4128)).crossed(130).slow()
    yield linear(_outputs(33_000), 16).crossed(1030).slow()
    yield linear(16, _HIDDEN).crossed(1030).slow()

    quantized = partial(_variant, sdk.QuantizedLinear, "{}-{}x{}", setups.linear)
    yield quantized(_AFFINE, _TALL, 32)
    for quant in _FORMATS[1:]:
        yield quantized(quant, _outputs(66_000), 32).slow()
    for quant in (*_FORMATS, Q4_K.rounded, Q6_K):
        long = setups.long_quantized_linear
        variant = _variant(sdk.QuantizedLinear, "{}-16x{}", long, quant, _INTERMEDIATE)
        yield replace(variant, quick=quant == _AFFINE)
    yield quantized(Q4_K.rounded, _outputs(4128), _inputs(4096)).crossed(130).slow()
    yield quantized(INT8.rounded, _outputs(16_416), 32).crossed(1030).slow()

    yield _variant(sdk.GatedMlp, "{}x{}", setups.gated_mlp, 8, _INTERMEDIATE)
    yield _variant(sdk.GatedMlp, "{}x{}", setups.gated_mlp, _WIDE, 8)
    yield _variant(sdk.GatedMlp, "{}x{}", setups.gated_mlp, 16, _inputs(8224)).crossed(2060).slow()
    mlp = partial(_variant, sdk.QuantizedGatedMlp, "{}-{}x{}", setups.quantized_mlp, INT4.rounded)
    yield mlp(32, _inputs(53_280))
    yield mlp(_HIDDEN, 32)

    batched = partial(_variant, sdk.BatchedLinear, "{}x{}x{}", dense.batched_linear)
    yield batched(_heads(260), 8, 16)
    yield batched(2, _outputs(2080), 16)
    yield batched(2, 16, _inputs(8224))
    yield batched(_heads(130), 16, 16).crossed(8200).slow()

    embedding = partial(_variant, sdk.Embedding, "{}x{}", setups.embedding)
    yield embedding(_NGRAM_VOCAB, 4).at_every_edge()
    yield embedding(40, _WIDE)
    yield embedding(301, 4128).crossed(4100).slow()


def _large_tables() -> Iterator[ScaleVariant]:
    for contract, quant in ((sdk.TiedEmbedding, None), (sdk.QuantizedTable, INT4.rounded)):
        table = partial(_variant, contract, "embed-{1}x{2}", setups.table, quant)
        lm_head = partial(_variant, contract, "project-{1}x{2}", setups.lm_head, quant)
        yield table(_VOCAB, 32).at_every_edge()
        yield table(40, _HIDDEN)
        yield lm_head(_VOCAB, 32)
        yield lm_head(40, _HIDDEN)
        yield lm_head(Size("vocab_size", 66_000), 32).crossed(260).slow()


def _options() -> Iterator[ScaleVariant]:
    """Biases, offsets, clamps and the like along each large axis, where kernels split work."""
    yield from _matrix_options()
    yield from _row_options()
    yield from _expert_options()


def _matrix_options() -> Iterator[ScaleVariant]:
    quantized = partial(_variant, sdk.QuantizedLinear, "{}-{}x{}", setups.linear)
    for quant in _BIASED_FORMATS:
        long = setups.long_quantized_linear
        yield _variant(sdk.QuantizedLinear, "{}-16x{}", long, quant, _WIDE).at(1, 5, 19, distinct=4)
        yield quantized(quant, _outputs(66_000), 32)
        yield quantized(quant, 16, 32).busy()

    for kind in (OFFSET_SWIGLU, SQUARED_RELU, UNGATED_GELU):
        name = activation_name(kind)
        mlp = partial(_variant, sdk.GatedMlp, name + "-{1}x{2}", dense.gated_mlp, kind)
        yield mlp(8, _WIDE, True)
        yield mlp(_HIDDEN, 8, True)
        yield mlp(16, 16, True).busy()
    name = activation_name(OFFSET_SWIGLU) + "-{}-{}x{}"
    mlp = partial(_variant, sdk.QuantizedGatedMlp, name, setups.quantized_mlp, _AFFINE)
    yield mlp(32, _HIDDEN, OFFSET_SWIGLU)
    yield mlp(_HIDDEN, 32, OFFSET_SWIGLU)
    yield mlp(32, 32, OFFSET_SWIGLU).busy()

    for name, layer in (("embed-{}-{}x{}", setups.table), ("project-{}-{}x{}", setups.lm_head)):
        table = partial(_variant, sdk.QuantizedTable, name, layer, Q4_K)
        yield table(_VOCAB, 32)
        yield table(40, _HIDDEN)


def _row_options() -> Iterator[ScaleVariant]:
    for name, kind, bias in (("rms-with-bias", "rms", True), ("layer-no-bias", "layer", False)):
        norm = partial(_variant, sdk.Norm, name + "-{1}", partial(dense.norm, bias=bias), kind)
        yield norm(_WIDE)
        yield norm(24).busy()
    yield _variant(sdk.Norm, "{}-{}", dense.norm, "layer", 24).busy()
    yield _variant(sdk.AddNorm, "{}-{}", dense.add_norm, "rms", 24).busy()
    gated = partial(_variant, sdk.GatedNorm, "sigmoid-norm-{}x{}", setups.gate_then_norm)
    yield from (gated(1, _HIDDEN), gated(260, 128), gated(2, 8).busy())
    for spec in (OFFSET_SWIGLU, SQUARED_RELU):
        name = activation_name(spec) + "-{2}"
        activation = partial(_variant, sdk.Activation, name, dense.activation, spec, is_gated(spec))
        yield activation(_INTERMEDIATE)
        yield activation(16).busy()


def _expert_options() -> Iterator[ScaleVariant]:
    router = partial(_variant, sdk.Route, "{1}-of-{0}-renormalized", setups.router)
    yield router(_experts(2200), _top_k(40), True).at(1, 19)
    yield router(8, 2, True).busy()
    softplus = partial(setups.grouped_router, renormalize=False, score="sqrt_softplus")
    grouped = partial(_variant, sdk.GroupedRoute, "{1}-of-{0}-in-{2}-sqrt_softplus", softplus)
    yield grouped(_experts(2200), _top_k(40), 1, 1).at(1, 19)
    yield grouped(8, 2, 2, 1).busy()

    clamped = partial(setups.moe, kind=OFFSET_SWIGLU, bias="both")
    name = "{2}-of-{1}-{3}x{4}-clamped-bias"
    for contract, quant, width in ((sdk.Experts, None, 8), (sdk.QuantizedExperts, MXFP4, 32)):
        moe = partial(_variant, contract, name, clamped, quant)
        yield moe(_experts(260), _top_k(22), width, width).at(19, distinct=4)
        yield moe(2, 2, _HIDDEN, width)
        yield moe(2, 2, width, _HIDDEN)
        yield moe(3, 2, width, width).busy()


def _full_steps() -> Iterator[ScaleVariant]:
    """Past 2^24 values, which float32 cannot count, for the ops with no such crossing above."""
    real = _inputs(7168)
    for variant in (
        _variant(sdk.GatedNorm, "{}x{}", setups.gated_norm, 56, 128),
        _variant(sdk.QuantizedLinear, "{}-{}x{}", setups.linear, _AFFINE.rounded, 16, real),
        _variant(sdk.QuantizedGatedMlp, "{}-{}x{}", setups.quantized_mlp, INT4.rounded, 32, real),
        _variant(sdk.TiedEmbedding, "embed-{1}x{2}", setups.table, None, 40, real),
        _variant(sdk.QuantizedTable, "embed-{1}x{2}", setups.table, INT4, 40, real),
        _variant(sdk.Lora, "rank{2}-{1}x{0}", setups.adapted, real, _outputs(7168), 4, 2),
        *(_variant(op, "{3}x{4}", setups.moe, quant, 2, 1, real, 32) for op, quant in _MOES),
        *(
            _variant(op, "{3}-heads", setups.rope, norm, 4100, 10**4, _heads(56), 2, 128)
            for op, norm in _ROPES
        ),
    ):
        yield variant.crossed(2400)


def _huge_weights() -> Iterator[ScaleVariant]:
    for lookup in (
        _variant(sdk.Embedding, "gigabytes", setups.huge_embedding),
        _variant(sdk.QuantizedTable, "embed-gigabytes", setups.huge_table),
    ):
        yield lookup.at(16, distinct=16)
    yield _variant(sdk.Linear, "gigabytes", setups.huge_linear).at(1, distinct=1)
    yield _variant(sdk.Experts, "gigabytes", setups.huge_moe).at(13)


def _wide_rows() -> Iterator[ScaleVariant]:
    for contract, layer in ((sdk.Norm, dense.norm), (sdk.AddNorm, dense.add_norm)):
        norm = partial(_variant, contract, "{1}-{2}", setups.with_outliers, layer)
        yield norm("rms", _WIDE)
        yield norm("layer", _HIDDEN)
        yield norm("rms", _inputs(4128)).crossed(4100).slow()
    yield _variant(sdk.Norm, "{}-{}x{}", dense.norm, "rms", _heads(260), 16).crossed(260)
    gated = partial(_variant, sdk.GatedNorm, "{1}x{2}", setups.with_outliers, setups.gated_norm)
    yield gated(1, _HIDDEN)
    yield gated(260, 128)
    yield gated(130, 8).crossed(1030)
    yield _variant(sdk.Activation, "silu-{}", setups.swiglu, _INTERMEDIATE)
    yield _variant(sdk.Activation, "{0}-{2}", dense.activation, "gelu", False, _INTERMEDIATE)
    yield _variant(sdk.Activation, "silu-{}", setups.swiglu, _inputs(14_336)).crossed(1200).slow()
    for name, method in (("read-{}", setups.read_streams), ("write-{}", setups.write_streams)):
        yield _variant(sdk.HyperConnection, name, method, _HIDDEN)
        yield _variant(sdk.HyperConnection, name, method, 1040).crossed(4100).slow()


def _long_contexts() -> Iterator[ScaleVariant]:
    name = "{1}-positions-base{2}-{3}-heads"
    for contract, qk_norm in _ROPES:
        rope = partial(_variant, contract, name, setups.rope, qk_norm)
        yield rope(_positions(2**20 + 70), _base(10**6), 4, 1).at_every_edge()
        yield rope(_positions(2**25 + 70), _base(10**9), 4, 1, 64).at_every_edge()
        yield rope(_positions(2**17 + 70), _base(10**7), _heads(260), _kv_heads(130))
        yield rope(_positions(4100), _base(10**8), 8, 8, Size("head_size", 512))
        yield rope(_positions(2**18), _base(10**6), _heads(64), 8).crossed(2060).slow()


def _many_experts() -> Iterator[ScaleVariant]:
    router = partial(_variant, sdk.Route, "{1}-of-{0}", setups.router)
    grouped = partial(_variant, sdk.GroupedRoute, "{1}-of-{0}-in-{2}", setups.grouped_router)
    yield router(_experts(2200), _top_k(40)).at(1, 19)
    yield router(_experts(520), _top_k(22), True).crossed(4100, distinct=13).slow()
    yield grouped(_experts(2200), _top_k(40), 1, 1).at(1, 19)
    yield grouped(_experts(1280), _top_k(22), 64, 20).at(1, 19)
    yield grouped(_experts(384), _top_k(8), 8, 4).crossed(4100, distinct=13).slow()
    for contract, quant in _MOES:
        moe = partial(_variant, contract, "{2}-of-{1}-{3}x{4}", setups.moe, quant)
        width = 32 if quant else 8
        many = moe(_experts(540 if quant else 1100), _top_k(40), width, width).at(19)
        yield replace(many, quick=quant is None)
        yield moe(2, 2, _HIDDEN, width)
        yield moe(2, 2, width, _WIDE).slow()
        yield moe(_experts(260), _top_k(22), width, width).crossed(3000, distinct=37).slow()
        one_busy = partial(setups.moe, active=(1,))
        yield _variant(contract, "all-to-one", one_busy, quant, 3, 1, width, width).busy()


def _large_adapters() -> Iterator[ScaleVariant]:
    lora = partial(_variant, sdk.Lora, "rank{2}-{1}x{0}-{3}-slots", setups.adapted)
    yield lora(24, 24, _rank(520), 2)
    yield lora(16, 16, 2, _slots(260)).at(1, 261, distinct=261)
    yield lora(_INTERMEDIATE, 16, 4, 2)
    yield lora(16, _TALL, 2, 1).at(1, 5, distinct=2)
    yield lora(_inputs(1040), _outputs(1040), _rank(130), 3).crossed(1030).slow()
    yield lora(16, 16, _rank(72), _slots(36)).crossed(8200, distinct=37).slow()
    yield _variant(sdk.Lora, "one-adapter", setups.one_adapter, 4).busy()


def _logprobs() -> Iterator[ScaleVariant]:
    logprobs = partial(_variant, sdk.Logprobs, "top{1}-of-{0}", setups.logprobs)
    yield _THIN_LOGPROBS.busy()
    yield logprobs(_VOCAB, 20).at(3, distinct=3)
    yield logprobs(1100, 1100)
    yield logprobs(Size("vocab_size", 16_400), 0).crossed(1030, distinct=3).slow()


def _tiny_epsilons() -> Iterator[ScaleVariant]:
    for eps in (1e-12, 1e-8):
        for contract, name, layer, *args in (
            (sdk.Norm, "rms", dense.norm, "rms", 72),
            (sdk.Norm, "layer", dense.norm, "layer", 72),
            (sdk.AddNorm, "rms", dense.add_norm, "rms", 72),
            (sdk.AddNorm, "layer", dense.add_norm, "layer", 72),
            (sdk.GatedNorm, "silu", setups.gated_norm, 2, 40),
            (sdk.QkNormRope, "rms", setups.rope, True, 4100, 10**4, 2, 1),
            (sdk.HyperConnection, "read", setups.read_streams, 24),
        ):
            yield _variant(contract, name + "-eps{1}", setups.tiny_epsilon, layer, eps, *args)


def _extreme_magnitudes(thin: list[ScaleVariant]) -> Iterator[ScaleVariant]:
    """Activations beyond float16's range, as some models' residual streams are."""
    activations = [
        _variant(sdk.Activation, activation_name(kind), dense.activation, kind, False, 40)
        for kind in ("gelu", "gelu_tanh", SQUARED_RELU)
    ]
    for variant in thin + activations:
        # A grouped router's inputs are chosen so that no scores all but tie.
        if variant.layer not in (*_LOOKUPS, setups.grouped_router):
            yield variant.times("huge", 2.0**17)
            yield variant.times("tiny", 2.0**-14)
