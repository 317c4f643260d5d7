"""The variants of the ops that have unquantized weights, or none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.head_sizes import head_sizes
from manyrail_conformance.cases.ops.activations import (
    DEEPSEEK_SWIGLU,
    GPT_OSS_SWIGLU,
    OFFSET_SWIGLU,
    SQUARED_RELU,
    TIGHT_SWIGLU,
    UNGATED_GELU,
    MlpActivation,
    activate,
    activation_name,
    gate_up_features,
    is_gated,
)
from manyrail_conformance.cases.ops.variant import (
    NORM_SCALES,
    NormKind,
    OpSetup,
    OpVariant,
    TensorFactory,
)
from manyrail_conformance.oracle import ops as oracle

_NUM_POSITIONS = 4100
# Those that need no feature.
_ACTIVATIONS = [kind for kind in get_args(sdk.ActivationKind) if kind != "sigmoid"]
_GPT_OSS = activation_name(GPT_OSS_SWIGLU)
_TIGHT = activation_name(TIGHT_SWIGLU)
_DEEPSEEK = activation_name(DEEPSEEK_SWIGLU)
_OFFSET = activation_name(OFFSET_SWIGLU)


def variants(capabilities: sdk.Capabilities) -> dict[type[sdk.Op], list[OpVariant]]:
    sizes = head_sizes(capabilities)
    return {
        sdk.Embedding: [
            _quick("301x72", _embedding, 301, 72),
            _large("70001x100", _embedding, 70_001, 100),
        ],
        sdk.Linear: [
            _quick("131x520-bias", linear, 131, 520, bias=True),
            _quick("256x128", linear, 256, 128),
            _quick("13x7", linear, 13, 7, bias=True),
            _quick("72x100-transposed", linear, 72, 100, bias=True, transposed=True),
            _large("1536x576", linear, 1536, 576),
            _large("256x4099", linear, 256, 4099),
            _large("64x14336", linear, 64, 14_336),
            *(_large(f"{size}x1024", _narrow_linear, size, 1024) for size in (1, 4)),
        ],
        sdk.Norm: [
            _quick("rms-577", norm, "rms", 577),
            _quick("layer-100", norm, "layer", 100),
            _quick("rms-heads", norm, "rms", 3, 64),
            _large("rms-with-bias", norm, "rms", 100, bias=True),
            _large("layer-without-bias", norm, "layer", 100, bias=False),
            _large("rms-8192", norm, "rms", 8192),
            _large("layer-4096", norm, "layer", 4096),
        ],
        sdk.GatedNorm: [
            gated_norm(3, 40, "silu", norm_before_gate=True).once_in_quick(),
            gated_norm(2, 101, "silu", norm_before_gate=False).with_all_checks().once_in_quick(),
            gated_norm(5, 7, "sigmoid", norm_before_gate=True),
            gated_norm(1, 577, "sigmoid", norm_before_gate=False),
            gated_norm(32, 128, "silu", norm_before_gate=True),
            gated_norm(1, 8192, "silu", norm_before_gate=False),
        ],
        sdk.Activation: [
            *(_quick(f"{kind}-gated", activation, kind, gated=True) for kind in _ACTIVATIONS),
            *(_quick(kind, activation, kind, gated=False) for kind in _ACTIVATIONS),
            _large("silu-gated-14336", activation, "silu", gated=True, width=14_336),
            _large("sigmoid", activation, "sigmoid", gated=False),
            *(_large(f"sigmoid-{width}", _narrow_sigmoid, width) for width in (1, 4)),
            _large("sigmoid-gated", activation, "sigmoid", gated=True).with_all_checks(),
            _large(_GPT_OSS, activation, GPT_OSS_SWIGLU, gated=True).with_all_checks(),
            _large(_TIGHT, activation, TIGHT_SWIGLU, gated=True, width=2880),
            _large(_DEEPSEEK, activation, DEEPSEEK_SWIGLU, gated=True),
            _large(_OFFSET, activation, OFFSET_SWIGLU, gated=True).once_in_quick(),
            _large(f"{_TIGHT}-nan", _with_nan, activation, TIGHT_SWIGLU, True),
            _large("squared_relu", activation, SQUARED_RELU, False)
            .with_all_checks()
            .once_in_quick(),
            _large("squared_relu-nan", _with_nan, activation, SQUARED_RELU, False),
        ],
        sdk.Rope: [_quick(f"head{size}", _rope, size, qk_norm=False) for size in sizes],
        sdk.AddNorm: [
            _quick("rms-577", add_norm, "rms", 577),
            _quick("layer-100", add_norm, "layer", 100),
            _large("rms-4096", add_norm, "rms", 4096),
        ],
        sdk.QkNormRope: [_quick(f"head{size}", _rope, size, qk_norm=True) for size in sizes],
        sdk.GatedMlp: [
            *(
                _quick(f"{kind}-72x101", gated_mlp, kind, 72, 101, bias=True)
                for kind in _ACTIVATIONS
            ),
            _large("silu-576x1536", gated_mlp, "silu", 576, 1536, bias=False),
            _large("sigmoid-32x24", gated_mlp, "sigmoid", 32, 24, bias=False).once_in_quick(),
            _large("sigmoid-72x101", gated_mlp, "sigmoid", 72, 101, bias=True),
            _large(f"{_TIGHT}-72x101", gated_mlp, TIGHT_SWIGLU, 72, 101, True).with_all_checks(),
            _large(f"{_TIGHT}-64x96-nan", _with_nan, gated_mlp, TIGHT_SWIGLU, 64, 96, False),
            _large(f"{_OFFSET}-72x101", gated_mlp, OFFSET_SWIGLU, 72, 101, True),
            _large(f"{_DEEPSEEK}-64x96", gated_mlp, DEEPSEEK_SWIGLU, 64, 96, False),
            _large("squared_relu-32x24", gated_mlp, SQUARED_RELU, 32, 24, False).once_in_quick(),
            _large("squared_relu-72x101", gated_mlp, SQUARED_RELU, 72, 101, True).with_all_checks(),
            _large("squared_relu-576x1536", gated_mlp, SQUARED_RELU, 576, 1536, bias=False),
            _large("squared_relu-64x96-nan", _with_nan, gated_mlp, SQUARED_RELU, 64, 96, False),
            *(
                _large(f"ungated_{kind}-72x101", gated_mlp, sdk.Ungated(kind), 72, 101, True)
                for kind in get_args(sdk.ActivationKind)
            ),
            _large("ungated_gelu-32x24", gated_mlp, UNGATED_GELU, 32, 24, True)
            .once_in_quick()
            .with_all_checks(),
            _large("ungated_gelu-384x1536", gated_mlp, UNGATED_GELU, 384, 1536, bias=True),
        ],
        sdk.BatchedLinear: [
            _large("3x37x72", batched_linear, 3, 37, 72).once_in_quick(),
            _large("1x13x7", batched_linear, 1, 13, 7),
            _large("128x24x16", batched_linear, 128, 24, 16),
            # Latent attention's key and value projections.
            _large("4x512x128-transposed", batched_linear, 4, 512, 128, transposed=True),
            _large("5x128x512", batched_linear, 5, 128, 512),
        ],
        sdk.TiedEmbedding: [
            _quick("project", _lm_head, 301, 72),
            _quick("embed", _embedding, 301, 72, method="embed"),
        ],
    }


def exact_input_variants() -> list[OpVariant]:
    """Linear layers for `allow_bfloat16`, whose usual tolerance would hide sums in bfloat16."""
    return [
        _quick("131x521-whole", _linear_with_exact_inputs, 131, 521),
        _large("64x14336-whole", _linear_with_exact_inputs, 64, 14_336),
    ]


def int16_variants() -> dict[type[sdk.Op], list[OpVariant]]:
    """The layers for `allow_int16`."""
    return {
        sdk.Linear: [
            _large("131x520-bias", linear, 131, 520, bias=True),
            _large("13x7", linear, 13, 7, bias=True),
            _large("384x1536", linear, 384, 1536, bias=True),
            _quick("40x200-extremes", _linear_with_extreme_sums, 40, 200),
        ],
        sdk.GatedMlp: [
            _large("gelu-72x101", gated_mlp, "gelu", 72, 101, bias=True),
            _large("ungated_gelu-384x1536", gated_mlp, UNGATED_GELU, 384, 1536, bias=True),
        ],
    }


def _large(name: str, setup: Callable[..., OpSetup], *args: Any, **kwargs: Any) -> OpVariant:
    return OpVariant(name, lambda factory: setup(factory, *args, **kwargs))


def _quick(name: str, setup: Callable[..., OpSetup], *args: Any, **kwargs: Any) -> OpVariant:
    return _large(name, setup, *args, **kwargs).in_quick()


def _norm_formula(x: Tensor, weights: sdk.NormWeights) -> Tensor:
    return oracle.norm(x, weights.kind, weights.eps, weights.weight, weights.bias)


def _embedding(
    factory: TensorFactory, vocab_size: int, hidden_size: int, method: str = "__call__"
) -> OpSetup:
    table = factory.weights(vocab_size, hidden_size)
    return OpSetup(
        init_args=[table],
        make_inputs=lambda num_tokens: [factory.indices(num_tokens, vocab_size)],
        formula=lambda dtype, ids: table[ids.long()].to(dtype),
        method=method,
    )


def _lm_head(factory: TensorFactory, vocab_size: int, hidden_size: int) -> OpSetup:
    table = factory.weights(vocab_size, hidden_size)
    return OpSetup(
        init_args=[table],
        make_inputs=lambda num_tokens: [factory.activations(num_tokens, hidden_size)],
        formula=lambda _, x: factory.linear_formula(x, table),
        method="project",
    )


def linear(
    factory: TensorFactory,
    out_features: int,
    in_features: int,
    bias: bool = False,
    transposed: bool = False,
) -> OpSetup:
    layer = factory.linear_weights(out_features, in_features, bias)
    if transposed:  # as GPT-2 stores it
        layer = sdk.LinearWeights(layer.weight.T.contiguous().T, layer.bias)

    def make_inputs(num_tokens: int) -> list[Tensor]:
        return [factory.activations(num_tokens, in_features, scales=(1.0, 30.0))]

    return OpSetup(
        init_args=[layer],
        make_inputs=make_inputs,
        formula=lambda _, x: factory.linear_formula(x, layer.weight, layer.bias),
    )


def _narrow_linear(factory: TensorFactory, out_features: int, in_features: int) -> OpSetup:
    """Positive weights: a row of one sum that cancels would have no scale to measure errors by."""
    weight = factory.weights(out_features, in_features, scale=in_features**-0.5).abs()
    return OpSetup(
        init_args=[sdk.LinearWeights(weight, None)],
        make_inputs=lambda num_tokens: [factory.activations(num_tokens, in_features)],
        formula=lambda _, x: factory.linear_formula(x, weight),
    )


def _linear_with_exact_inputs(
    factory: TensorFactory, out_features: int, in_features: int
) -> OpSetup:
    """Rounding to bfloat16 leaves these inputs as they are, so the tolerance stays tight."""
    setup = linear(factory, out_features, in_features, bias=True)

    def make_inputs(num_tokens: int) -> list[Tensor]:
        return [x.bfloat16().to(x.dtype) for x in setup.make_inputs(num_tokens)]

    return replace(setup, make_inputs=make_inputs)


def _linear_with_extreme_sums(
    factory: TensorFactory, out_features: int, in_features: int
) -> OpSetup:
    """Inputs are parallel to weights, some flat and some with one spike, so integers overflow."""
    weight = factory.weights(out_features, in_features)
    weight[0::4] = weight[0::4].sign()
    weight[1::4, ::67] *= 1e4
    weight[2] = 0

    def make_inputs(num_tokens: int) -> list[Tensor]:
        tokens = torch.arange(num_tokens)
        scales = torch.tensor([1.0, -1e-8, 1e8])[tokens % 3, None]
        return [(weight[tokens % out_features] * scales).to(factory.dtype)]

    return OpSetup(
        init_args=[sdk.LinearWeights(weight, None)],
        make_inputs=make_inputs,
        formula=lambda _, x: factory.linear_formula(x, weight),
    )


def batched_linear(
    factory: TensorFactory,
    num_heads: int,
    out_features: int,
    in_features: int,
    transposed: bool = False,
) -> OpSetup:
    # Half of each head's rows, since a checkpoint stores the keys' and the values' together.
    stacked = factory.weights(num_heads, 2 * out_features, in_features, scale=in_features**-0.5)
    if transposed:
        stacked = stacked.mT.contiguous().mT
    weight = stacked[:, out_features:]

    def make_inputs(num_tokens: int) -> list[Tensor]:
        return [factory.activations(num_tokens, num_heads, in_features, scales=(1.0, 30.0))]

    def formula(_: torch.dtype, x: Tensor) -> Tensor:
        heads = [factory.linear_formula(x[:, head], weight[head]) for head in range(num_heads)]
        return torch.stack(heads, dim=1)

    return OpSetup([weight], make_inputs, formula)


def _with_nan(factory: TensorFactory, make_setup: Callable[..., OpSetup], *args: Any) -> OpSetup:
    """Puts NaN in some tokens' first or last feature. A clamp by `min` and `max` may lose it."""
    setup = make_setup(factory, *args)

    def make_inputs(num_tokens: int) -> list[Tensor]:
        (x,) = setup.make_inputs(num_tokens)
        x[1::4, 0] = torch.nan
        x[2::4, -1] = torch.nan
        return [x]

    return replace(setup, make_inputs=make_inputs)


def norm(factory: TensorFactory, kind: NormKind, *shape: int, bias: bool | None = None) -> OpSetup:
    weights = factory.norm_weights(kind, shape[-1], bias)

    def make_inputs(num_tokens: int) -> list[Tensor]:
        return [factory.activations(num_tokens, *shape, scales=NORM_SCALES)]

    return OpSetup([weights], make_inputs, lambda _, x: _norm_formula(x, weights))


def gated_norm(
    num_groups: int, group_size: int, kind: Literal["silu", "sigmoid"], norm_before_gate: bool
) -> OpVariant:
    width = num_groups * group_size

    def setup(factory: TensorFactory) -> OpSetup:
        spec = sdk.GatedNormSpec(group_size, factory.eps or 1e-5, kind, norm_before_gate)
        weight = 1 + factory.weights(width, scale=0.5)

        def make_inputs(num_tokens: int) -> list[Tensor]:
            x = factory.activations(num_tokens, width, scales=NORM_SCALES)
            return [x, factory.activations(num_tokens, width, scales=(1.0, 40.0))]

        def formula(_: torch.dtype, x: Tensor, gate: Tensor) -> Tensor:
            return oracle.gated_norm(
                x,
                gate,
                weight,
                group_size=group_size,
                eps=spec.eps,
                kind=kind,
                norm_before_gate=norm_before_gate,
            )

        return OpSetup([spec, weight], make_inputs, formula)

    order = f"norm-{kind}" if norm_before_gate else f"{kind}-norm"
    return OpVariant(f"{order}-{num_groups}x{group_size}", setup)


def add_norm(factory: TensorFactory, kind: NormKind, hidden_size: int) -> OpSetup:
    weights = factory.norm_weights(kind, hidden_size)

    def make_inputs(num_tokens: int) -> list[Tensor]:
        x = factory.activations(num_tokens, hidden_size, scales=NORM_SCALES)
        residual = factory.activations(num_tokens, hidden_size, scales=NORM_SCALES)
        return [x, residual]

    def formula(_: torch.dtype, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return _norm_formula(x + residual, weights), x + residual

    return OpSetup([weights], make_inputs, formula, may_overwrite=True)


def activation(
    factory: TensorFactory, kind: sdk.ActivationSpec, gated: bool, width: int = 203
) -> OpSetup:
    input_width = 2 * width if gated else width

    def make_inputs(num_tokens: int) -> list[Tensor]:
        return [factory.activations(num_tokens, input_width, scales=(1.0, 4.0, 40.0))]

    sizes = {"in_features": width}
    return OpSetup([kind, gated], make_inputs, lambda _, x: activate(x, kind, gated), sizes=sizes)


def _narrow_sigmoid(factory: TensorFactory, width: int) -> OpSetup:
    """Small inputs: a row that underflows would have no scale to measure errors by."""
    setup = activation(factory, "sigmoid", gated=False)
    return replace(setup, make_inputs=lambda num_tokens: [factory.activations(num_tokens, width)])


def gated_mlp(
    factory: TensorFactory,
    kind: MlpActivation,
    hidden_size: int,
    intermediate_size: int,
    bias: bool,
) -> OpSetup:
    gate_up = factory.linear_weights(gate_up_features(kind, intermediate_size), hidden_size, bias)
    down = factory.linear_weights(hidden_size, intermediate_size, bias)

    def formula(_: torch.dtype, x: Tensor) -> Tensor:
        x = factory.linear_formula(x, gate_up.weight, gate_up.bias)
        x = activate(x, kind, is_gated(kind))
        return factory.linear_formula(x, down.weight, down.bias)

    return OpSetup(
        init_args=[gate_up, down, kind],
        make_inputs=lambda num_tokens: [factory.activations(num_tokens, hidden_size)],
        formula=formula,
    )


def _rope(factory: TensorFactory, head_size: int, qk_norm: bool) -> OpSetup:
    cos_sin = oracle.cos_sin_table(_NUM_POSITIONS, head_size)
    positions = partial(factory.indices, end=_NUM_POSITIONS)
    return rope(factory, cos_sin, factory.ctx.to_device(cos_sin), positions, qk_norm)


def rope(
    factory: TensorFactory,
    cos_sin: Tensor,
    device_table: Tensor,
    make_positions: Callable[[int], Tensor],
    qk_norm: bool,
    num_heads: int = 6,
    num_kv_heads: int = 2,
) -> OpSetup:
    num_positions, head_size = cos_sin.shape
    norms = [factory.norm_weights("rms", head_size) for _ in range(2)] if qk_norm else []

    def make_inputs(num_tokens: int) -> list[Tensor]:
        query = factory.activations(num_tokens, num_heads, head_size, scales=NORM_SCALES)
        key = factory.activations(num_tokens, num_kv_heads, head_size, scales=NORM_SCALES)
        return [query, key, make_positions(num_tokens)]

    def formula(
        _: torch.dtype, query: Tensor, key: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if qk_norm:
            query = _norm_formula(query, norms[0])
            key = _norm_formula(key, norms[1])
        return oracle.rope(query, cos_sin, positions), oracle.rope(key, cos_sin, positions)

    sizes = {"position": num_positions, "num_heads": num_heads, "num_kv_heads": num_kv_heads}
    return OpSetup([*norms, device_table], make_inputs, formula, may_overwrite=True, sizes=sizes)
