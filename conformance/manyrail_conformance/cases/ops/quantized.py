"""The variants of the ops that have quantized weights."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, get_args

import torch

from manyrail import sdk
from manyrail_conformance.cases.ops.activations import (
    DEEPSEEK_SWIGLU,
    GPT_OSS_SWIGLU,
    OFFSET_SWIGLU,
    SQUARED_RELU,
    TIGHT_SWIGLU,
    UNGATED_GELU,
    MlpActivation,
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
    NONLINEAR_LEVELS,
    NVFP4,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    InputGenerator,
    QuantFormat,
    exact_inputs,
    inputs_with_nan,
    random_inputs,
)
from manyrail_conformance.cases.ops.variant import (
    OpSetup,
    OpVariant,
    TensorFactory,
)

_float32_scales = partial(QuantFormat, scale_dtype=torch.float32)
_streamed = partial(replace, streamed=True)


def linear(
    quant: QuantFormat,
    out_features: int,
    in_features: int,
    inputs: InputGenerator = random_inputs,
    method: str = "__call__",
) -> OpVariant:
    def setup(factory: TensorFactory) -> OpSetup:
        layer = quant.random_layer(factory, out_features, in_features)
        return OpSetup(
            init_args=[layer.weights],
            make_inputs=lambda num_tokens: [inputs(factory, num_tokens, in_features)],
            formula=lambda _, x: layer(x),
            method=method,
        )

    return OpVariant(f"{quant}-{out_features}x{in_features}{ID_SUFFIXES[inputs]}", setup)


def _lm_head(
    quant: QuantFormat, vocab_size: int, hidden_size: int, inputs: InputGenerator = random_inputs
) -> OpVariant:
    variant = linear(quant, vocab_size, hidden_size, inputs, method="project")
    return replace(variant, name=f"project-{variant.name}")


def _embedding(quant: QuantFormat, vocab_size: int, hidden_size: int) -> OpVariant:
    def setup(factory: TensorFactory) -> OpSetup:
        table = quant.random_layer(factory, vocab_size, hidden_size)
        return OpSetup(
            init_args=[table.weights],
            make_inputs=lambda num_tokens: [factory.indices(num_tokens, vocab_size)],
            formula=lambda dtype, ids: table.dequantized[ids.long()].to(dtype),
            method="embed",
        )

    return OpVariant(f"embed-{quant}-{vocab_size}x{hidden_size}", setup)


def mlp(
    gate_up_quant: QuantFormat,
    down_quant: QuantFormat,
    hidden_size: int,
    intermediate_size: int,
    kind: MlpActivation = "silu",
    inputs: InputGenerator = random_inputs,
) -> OpVariant:
    def setup(factory: TensorFactory) -> OpSetup:
        gate_up_size = gate_up_features(kind, intermediate_size)
        gate_up = gate_up_quant.random_layer(factory, gate_up_size, hidden_size)
        down = down_quant.random_layer(factory, hidden_size, intermediate_size)
        return OpSetup(
            init_args=[gate_up.weights, down.weights, kind],
            make_inputs=lambda num_tokens: [inputs(factory, num_tokens, hidden_size)],
            formula=lambda _, x: gated_mlp(x, gate_up, down, kind),
        )

    shape = f"{hidden_size}x{intermediate_size}"
    name = f"{activation_name(kind)}-{gate_up_quant}-{down_quant}-{shape}{ID_SUFFIXES[inputs]}"
    return OpVariant(name, setup)


class _LinearConfig(NamedTuple):
    quant: QuantFormat
    out_features: int
    in_features: int


def _linear_configs() -> list[_LinearConfig]:
    """For each layout that has a choice: every group size and option, and short last groups."""
    configs = []
    for layout in ("int4", "int8", "fp8"):
        offsets = layout != "fp8"
        packed = layout == "int4"  # two codes to a byte, so a row's length must be even
        with_bias = _float32_scales(layout, 64, offsets=offsets, bias_dtype=torch.float32)
        configs += [
            _LinearConfig(QuantFormat(layout, 16, offsets=offsets), 67, 272),
            _LinearConfig(_float32_scales(layout, 16), 24, 64),
            _LinearConfig(QuantFormat(layout, 32), 131, 544),
            _LinearConfig(with_bias, 64, 256),
            _LinearConfig(QuantFormat(layout, 128, offsets=offsets), 40, 352),  # a short last group
            _LinearConfig(_float32_scales(layout, None, bias_dtype=torch.float16), 48, 320),
            # No vector width divides the rows of these three.
            _LinearConfig(QuantFormat(layout, 32, offsets=offsets), 37, 202),
            _LinearConfig(_float32_scales(layout, None), 13, 6 if packed else 7),
            _LinearConfig(QuantFormat(layout, None, offsets=offsets), 35, 202 if packed else 203),
            _LinearConfig(_float32_scales(layout, 128), 32, 14_336),
        ]
    # With one scale for a long row, a kernel may overflow by summing it in integers or in 16 bits.
    configs.append(_LinearConfig(_float32_scales("int8", None), 32, 14_336))
    return configs


def _linear_variants() -> list[OpVariant]:
    int4_affine = replace(INT4, offsets=True, bias_dtype=torch.bfloat16)
    result = [
        linear(int4_affine, 37, 96).with_all_checks().in_quick(),
        linear(INT8.rounded, 37, 96, exact_inputs).in_quick(),
        linear(FP8, 19, 40).in_quick(),
    ]
    for quant in (FP8, INT8, INT8.rounded, int4_affine.rounded):
        result.append(linear(quant, 67, 160).with_all_checks())
    for quant in (INT8.rounded, INT4.rounded):
        result.append(linear(quant, 67, 160, inputs_with_nan))
    for quant in (INT4, INT8, FP8, INT4.rounded, INT8.rounded):
        result.append(linear(quant, 1536, 576).with_memory_check())

    configs = _linear_configs()
    result += [linear(*config) for config in configs]
    for quant, out_features, in_features in configs:
        if quant.layout != "fp8" or quant.group_size == 32:
            result.append(linear(quant.rounded, out_features, in_features, random_inputs))
            result.append(linear(quant.rounded, out_features, in_features, exact_inputs))
    return result


def _low_bit_variants() -> list[OpVariant]:
    """int8 weights with few distinct codes, as GGUF's 5-bit, 6-bit and non-linear types load.

    Each is followed by one with a code too many to be packed in as few bits.
    """
    formats = [
        QuantFormat("int8", 32, offsets=True, levels=tuple(range(-16, 16))),
        QuantFormat("int8", 32, levels=tuple(range(-16, 17))),
        QuantFormat("int8", 16, levels=tuple(range(-32, 32))),
        QuantFormat("int8", 16, levels=tuple(range(-33, 32))),
        QuantFormat("int8", 32, levels=NONLINEAR_LEVELS),
        QuantFormat("int8", 32, levels=(*NONLINEAR_LEVELS, 127)),
        QuantFormat("int8", 64, levels=(-1, 0, 1)),
    ]
    return [
        *(linear(quant, 67, 202) for quant in formats),
        *(linear(quant.rounded, 131, 544, exact_inputs) for quant in formats),
        *(linear(quant.rounded, 67, 202).with_all_checks() for quant in formats[:6:2]),
    ]


def _factored_variants() -> list[OpVariant]:
    """Weights whose scales come with their factors, as GGUF's K-quants load."""
    common = [Q4_K, Q5_K, Q6_K, IQ4_XS]
    # float32 scales let the coarse factors use all their bits.
    full_int8 = _float32_scales("int8", 32, offsets=True, factored=True)
    full_int4 = _float32_scales("int4", 32, offsets=True, factored=True, code_shift=4)
    others = [Q2_K, Q3_K, full_int8, full_int4]
    return [
        linear(Q4_K.rounded, 19, 512, exact_inputs).once_in_quick(),
        # 544 and 330 inputs end in a short super-block, and 330 also in a short group.
        *(linear(quant, 67, 330) for quant in common + others),
        *(linear(quant.rounded, 131, 544, exact_inputs) for quant in common + others),
        *(linear(quant.rounded, 67, 512).with_all_checks() for quant in common),
        linear(Q4_K.rounded, 67, 330, exact_inputs),
        linear(Q6_K.rounded, 32, 14_336, exact_inputs),
    ]


def _streamed_variants() -> list[OpVariant]:
    with_bias = replace(Q4_K, bias_dtype=torch.float32)
    return [
        *(linear(_streamed(quant), 67, 330) for quant in (with_bias, Q5_K, Q6_K, IQ4_XS, INT8)),
        linear(_streamed(NVFP4), 67, 80),
        # Large enough that a kernel would read them in several parts.
        linear(_streamed(with_bias.rounded), 150, 14_336, exact_inputs),
        linear(_streamed(QuantFormat("int8", None)), 150, 14_336),
    ]


def _fp4_variants(quant: QuantFormat) -> list[OpVariant]:
    with_bias = replace(quant, bias_dtype=torch.bfloat16)
    odd_width = 13 * (quant.group_size or 1)  # an odd number of groups
    return [
        linear(quant, 19, 96).once_in_quick(),
        linear(with_bias, 67, odd_width).with_all_checks(),
        linear(with_bias.rounded, 67, odd_width).with_all_checks(),
        linear(quant.rounded, 131, odd_width, exact_inputs),
        linear(quant.rounded, 67, 160, inputs_with_nan),
        linear(quant, 13, 32),
        linear(quant, 32, 14_336),
        linear(quant.rounded, 32, 14_336, exact_inputs),
        # Scales that float16 cannot hold.
        linear(replace(quant, exponent=-40), 24, 64),
        linear(replace(quant.rounded, exponent=40), 24, 64, exact_inputs),
        linear(quant, 768, 576).with_memory_check(),
        linear(quant.rounded, 768, 576).with_memory_check(),
    ]


def _mlp_variants() -> list[OpVariant]:
    gate_up = QuantFormat("int4", 128, offsets=True, bias_dtype=torch.float32)
    down = _float32_scales("int8", 16, bias_dtype=torch.float32)
    return [
        mlp(INT4, INT8, 32, 64).with_all_checks().in_quick(),
        mlp(INT4.rounded, INT8.rounded, 96, 160).with_all_checks(),
        *(mlp(gate_up, down, 202, 101, kind) for kind in get_args(sdk.ActivationKind)),
        mlp(gate_up.rounded, down.rounded, 202, 101, "gelu_tanh"),
        mlp(INT8.rounded, INT4, 96, 160, inputs=exact_inputs),
        mlp(gate_up.rounded, FP8, 256, 72, inputs=exact_inputs),
        mlp(FP8, INT4.rounded, 96, 160),
        mlp(FP8, _float32_scales("fp8", 128), 96, 160),
        mlp(INT4.rounded, INT4.rounded, 576, 1536).with_memory_check(),
        mlp(gate_up, down, 202, 101, TIGHT_SWIGLU),
        mlp(gate_up, down, 202, 101, OFFSET_SWIGLU),
        mlp(FP8, _float32_scales("fp8", 128), 96, 160, DEEPSEEK_SWIGLU),
        mlp(INT4.rounded, INT8.rounded, 96, 160, TIGHT_SWIGLU, inputs_with_nan),
        mlp(gate_up, down, 202, 101, SQUARED_RELU).with_all_checks(),
        mlp(INT4.rounded, INT8.rounded, 96, 160, SQUARED_RELU, exact_inputs),
        mlp(NVFP4, FP8, 80, 112, SQUARED_RELU),
        mlp(gate_up, down, 202, 101, UNGATED_GELU).with_all_checks(),
        mlp(INT4.rounded, INT8.rounded, 96, 160, sdk.Ungated("gelu_tanh")),
        mlp(Q4_K.rounded, Q6_K.rounded, 512, 256).with_all_checks(),
        mlp(Q5_K.rounded, IQ4_XS, 288, 330, inputs=exact_inputs),
        mlp(Q6_K, Q4_K, 330, 288),
        mlp(_streamed(gate_up), _streamed(Q6_K), 8192, 150),
        mlp(_streamed(FP8), INT8, 8192, 150),
        mlp(MXFP4, MXFP4, 96, 160, GPT_OSS_SWIGLU).with_all_checks(),
        mlp(NVFP4, NVFP4, 80, 112),
        mlp(NVFP4.rounded, INT8, 80, 101, inputs=exact_inputs),
        mlp(FP8, MXFP4.rounded, 72, 96),
        mlp(MXFP4.rounded, MXFP4.rounded, 512, 256).with_memory_check(),
        mlp(NVFP4.rounded, NVFP4.rounded, 512, 256).with_memory_check(),
    ]


def _table_variants() -> list[OpVariant]:
    # Each format, with a hidden size.
    integer_tables = [
        (QuantFormat("int4", 32, offsets=True), 202),
        (QuantFormat("int4", 128), 320),
        (_float32_scales("int8", 16, offsets=True), 96),
        (QuantFormat("int8", None), 203),
        (Q4_K, 330),
        (Q6_K, 512),
    ]
    tables = [*integer_tables, (FP8, 72), (_float32_scales("fp8", 128), 200)]
    tables += [(MXFP4, 96), (NVFP4, 80), (Q5_K, 288), (IQ4_XS, 288), (_streamed(Q6_K), 256)]
    return [
        _lm_head(INT8, 45, 64).with_all_checks().in_quick(),
        _embedding(INT4, 45, 64).with_all_checks().in_quick(),
        _lm_head(INT4.rounded, 301, 96).with_all_checks(),
        _embedding(INT8.rounded, 70_001, 32),
        _lm_head(INT4.rounded, 1000, 512).with_memory_check(),
        _lm_head(MXFP4.rounded, 500, 512).with_memory_check(),
        _lm_head(NVFP4.rounded, 500, 512).with_memory_check(),
        _embedding(MXFP4.rounded, 500, 512).with_memory_check(),
        _embedding(NVFP4.rounded, 500, 512).with_memory_check(),
        *(_embedding(quant, 301, size) for quant, size in tables),
        *(_lm_head(quant, 301, size) for quant, size in tables),
        *(_lm_head(quant.rounded, 301, size, exact_inputs) for quant, size in integer_tables),
    ]


def variants() -> dict[type[sdk.Op], list[OpVariant]]:
    return {
        sdk.QuantizedLinear: [
            *_linear_variants(),
            *_low_bit_variants(),
            *_factored_variants(),
            *_streamed_variants(),
            *_fp4_variants(MXFP4),
            *_fp4_variants(NVFP4),
        ],
        sdk.QuantizedGatedMlp: _mlp_variants(),
        sdk.QuantizedTable: _table_variants(),
    }
