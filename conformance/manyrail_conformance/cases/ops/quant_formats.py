"""Random weights in each quantized format, and inputs for them.

As in `sdk.QuantizedWeights`, a code is a stored 4-bit or 8-bit value, before its scale is applied.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.checkpoints.quantized.factors import replace_options
from manyrail.checkpoints.quantized.streaming import range_by_range
from manyrail.checkpoints.rows import select_rows
from manyrail.sdk.quantized import Layout
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.cases.ops.variant import TensorFactory
from manyrail_conformance.oracle import ops as oracle
from manyrail_conformance.oracle.quantized import dequantize, fake_quantize_inputs, multiply_factors

InputGenerator = Callable[[TensorFactory, int, int], Tensor]
"""Makes activations, given the number of tokens and their width."""


class _CodeType(NamedTuple):
    """How a layout stores its codes."""

    dtype: torch.dtype
    codes_per_byte: int
    extreme_bytes: tuple[int, int]
    """The byte that holds only the lowest code, and the one that holds only the highest."""
    std: float
    """The standard deviation of random codes, by which the scales bring the outputs near 1."""


_E2M1 = _CodeType(torch.uint8, 2, (0xFF, 0x77), 2.9)
_CODE_TYPES: dict[Layout, _CodeType] = {
    "int4": _CodeType(torch.uint8, 2, (0x00, 0xFF), 4.6),
    "int8": _CodeType(torch.int8, 1, (0x80, 0x7F), 74.0),
    "fp8": _CodeType(torch.float8_e4m3fn, 1, (0xFE, 0x7E), 100.0),
    "mxfp4": _E2M1,
    "nvfp4": _E2M1,
}
_FP8_SUBNORMAL_STD = 0.008
_FP8_MAX = 448
_SIGNIFICANT_BITS = {torch.float16: 3, torch.float32: 11}
"""What a coarse factor may have, if scales and offsets of this dtype are to be exact."""


class QuantizedLayer:
    """Quantized weights. Calling it applies the oracle's linear layer with them."""

    def __init__(self, weights: sdk.QuantizedWeights, streamed: bool = False) -> None:
        self.weights = _stream(weights) if streamed else weights
        self.dequantized = dequantize(
            weights.layout,
            weights.codes,
            weights.group_size,
            weights.scales,
            weights.offsets,
            weights.row_scales,
        )

    def __call__(self, x: Tensor) -> Tensor:
        # The exact result never rounds. The baseline does where a kernel may, to set the tolerance.
        if self.weights.round_inputs and x.dtype != torch.float64:
            x = fake_quantize_inputs(x)
        return oracle.linear(x, self.dequantized, self.weights.bias)


def _stream(weights: sdk.QuantizedWeights) -> sdk.StreamedWeights:
    matrix = replace_options(weights, bias=None, round_inputs=False)
    return sdk.StreamedWeights(
        output_size=len(matrix.codes),
        read=range_by_range(lambda rows: select_rows(matrix, torch.tensor(rows))),
        template=select_rows(matrix, slice(1)),  # which has only the lowest code
        code_values=np.unique(matrix.codes.view(torch.int8)).tolist(),
        bias=weights.bias,
        round_inputs=weights.round_inputs,
    )


@dataclass(frozen=True)
class QuantFormat:
    """A quantization scheme, which can make random weights. `str` gives its name in case ids."""

    layout: Layout
    group_size: int | None
    """None is one group for each output channel."""
    scale_dtype: torch.dtype = torch.float16
    """Ignored by the 4-bit floats, whose layouts fix it."""
    offsets: bool = False
    bias_dtype: torch.dtype | None = None
    round_inputs: bool = False
    levels: tuple[int, ...] = ()
    """The only int8 codes that occur, ascending. A kernel may find that, and store fewer bits."""
    exponent: int = 0
    """Multiplies the weights by this power of two, except in float16, which would overflow."""
    factored: bool = False
    """Whether the scales and offsets come with factors. Both give exactly the same weights."""
    code_shift: int = 0
    streamed: bool = False
    """Whether a kernel that sets `streams_weights` gets them as `StreamedWeights`."""

    def __str__(self) -> str:
        parts = [self.layout, f"group{self.group_size}" if self.group_size else "row"]
        if self.offsets:
            parts.append("offsets")
        if self.factored:
            parts.append(f"factored{self.code_shift or ''}")
        if self.bias_dtype:
            parts.append("bias")
        if self.round_inputs:
            parts.append("rounded")
        if self.levels:
            parts.append(f"{len(self.levels)}levels")
        if self.exponent:
            parts.append("huge" if self.exponent > 0 else "tiny")
        if self.streamed:
            parts.append("streamed")
        return "-".join(parts)

    @property
    def rounded(self) -> "QuantFormat":
        """The same format, for which a kernel may also quantize its inputs to int8."""
        return replace(self, round_inputs=True)

    def random_layer(
        self, factory: TensorFactory, out_features: int, in_features: int
    ) -> QuantizedLayer:
        """Its first rows have extreme codes and scales. All rows give outputs of about one size."""
        ctx = factory.ctx
        group_size = self.group_size or in_features
        scale_shape = (out_features, ceil_div(in_features, group_size))
        weight_std = in_features**-0.5
        if factory.dtype != torch.float16:
            weight_std *= 2.0**self.exponent
        code_type = _CODE_TYPES[self.layout]
        code_std = np.std(self.levels) if self.levels else code_type.std
        scales = ctx.rng.uniform(0.5, 1.5, scale_shape) * ctx.rng.choice([-1, 1], scale_shape)
        scales *= weight_std / code_std

        codes = self._random_bytes(ctx.rng, out_features, in_features)
        if self.layout == "fp8":
            # Rows of subnormals alone: beside larger codes they would go unnoticed.
            codes[5::6] &= 0x87
            scales[5::6] *= code_type.std / _FP8_SUBNORMAL_STD
        stored_scales, row_scales = self._encode_scales(ctx.rng, scales)

        offsets = None
        if self.offsets:
            offsets = ctx.randn(*scale_shape, dtype=self.scale_dtype, scale=weight_std / 2)
        bias = ctx.randn(out_features, dtype=self.bias_dtype) if self.bias_dtype else None
        weights = sdk.QuantizedWeights(
            self.layout,
            torch.from_numpy(codes).view(code_type.dtype),
            group_size,
            stored_scales,
            offsets,
            bias,
            self.round_inputs,
            row_scales,
        )
        if self.factored:
            weights = self._with_random_factors(ctx.rng, weights, weight_std / code_std)
        return QuantizedLayer(weights, self.streamed)

    def _with_random_factors(
        self, rng: np.random.Generator, weights: sdk.QuantizedWeights, typical_scale: float
    ) -> sdk.QuantizedWeights:
        """Replaces the scales and offsets with the products of random factors."""
        out_features, in_features = weights.shape
        shape = (out_features, ceil_div(in_features, sdk.SuperBlocks.SIZE))
        limit = 2 ** _SIGNIFICANT_BITS[self.scale_dtype]
        # A super-block's coarse factors are multiples of one unit, so that their sums stay exact.
        typical_unit = typical_scale / limit / _CODE_TYPES["int8"].std
        unit = 2 ** (np.log2(typical_unit).round() + rng.integers(-1, 2, shape))

        def random_factors(unit: np.ndarray) -> tuple[sdk.SuperBlocks, Tensor]:
            multiples = rng.integers(limit // 2, limit, shape) * rng.choice([-1, 1], shape)
            coarse = torch.from_numpy(multiples * unit).half()
            fine = torch.from_numpy(rng.integers(-128, 128, weights.scales.shape, dtype=np.int8))
            fine[0] = -128
            fine[1] = 127
            fine[3, 0] = 0
            return sdk.SuperBlocks(coarse, fine), multiply_factors(coarse, fine, weights.group_size)

        factored_scales, scales = random_factors(unit)
        weights = replace(weights, scales=scales.to(self.scale_dtype))
        if not self.offsets:
            return weights.with_factors(factored_scales)
        factored_offsets, minimums = random_factors(unit * (self.code_shift or 4))
        offsets = minimums + self.code_shift * scales
        weights = replace(weights, offsets=offsets.to(self.scale_dtype))
        return weights.with_factors(factored_scales, factored_offsets, self.code_shift)

    def _encode_scales(
        self, rng: np.random.Generator, scales: np.ndarray
    ) -> tuple[Tensor, Tensor | None]:
        """Stored `scales` and `row_scales` of about these sizes, with a few extreme values."""
        if self.layout == "mxfp4":
            exponents = np.log2(np.abs(scales)).round() + rng.integers(-1, 2, scales.shape)
            exponents[3:5, 0] = [-127, -126]  # the first is subnormal in float32
            return torch.from_numpy(exponents + 127).to(torch.uint8), None
        if self.layout == "nvfp4":
            # Each row uses its own part of float8's range, and its row scale makes up for that.
            row_peaks = 2 ** rng.uniform(-5, 8, len(scales))
            row_peaks[0::6] = _FP8_MAX
            row_peaks[5::6] = 7 * 2**-9  # the largest subnormal
            row_scales = np.abs(scales).max(1) / row_peaks
            group_scales = torch.from_numpy(scales / row_scales[:, None]).float()
            group_scales[3, 0] = 0
            return group_scales.to(torch.float8_e4m3fn), torch.from_numpy(row_scales).float()
        scales[3:5, 0] = [0.0, 3 * 2**-16]  # the second is subnormal in float16
        return torch.from_numpy(scales).to(self.scale_dtype), None

    def _random_bytes(
        self, rng: np.random.Generator, out_features: int, in_features: int
    ) -> np.ndarray:
        """Packed codes. Row 0 has only the lowest code, and row 1 only the highest."""
        code_type = _CODE_TYPES[self.layout]
        bytes_per_row = in_features // code_type.codes_per_byte
        if self.levels:
            values = rng.choice(self.levels, (out_features, bytes_per_row))
            values[0] = self.levels[0]
            values[1] = self.levels[-1]
            return values.astype(np.int8).view(np.uint8)
        codes = rng.integers(256, size=(out_features, bytes_per_row), dtype=np.uint8)
        if self.layout == "fp8":
            codes[codes & 0x7F == 0x7F] -= 1  # from NaN to 448
        lowest, highest = code_type.extreme_bytes
        codes[0] = lowest
        codes[1] = highest
        codes[2] = rng.choice((lowest, highest), bytes_per_row)
        return codes


def random_inputs(factory: TensorFactory, num_tokens: int, width: int) -> Tensor:
    """Small and large tokens. Some groups are all zeros, so their int8 scale is zero."""
    x = factory.activations(num_tokens, width, scales=(1.0, 8.0))
    x[1::5, 32:64] = 0
    x[4::9] = 0
    return x


def exact_inputs(factory: TensorFactory, num_tokens: int, width: int) -> Tensor:
    """Inputs that int8 quantization leaves as they are, so that the tolerance stays tight.

    They are integers times a power of two for each group of 32, and each group of 16 reaches 127.
    Tokens of only 127 or -127 meet the extreme codes, which overflows any 16-bit sum of products.
    """
    rng = factory.ctx.rng
    integers = rng.integers(-127, 128, (num_tokens, width))
    starts = np.arange(0, width, 16)
    peaks = starts + rng.integers(np.minimum(16, width - starts), size=(num_tokens, len(starts)))
    np.put_along_axis(integers, peaks, rng.choice([-127, 127], peaks.shape), axis=1)
    integers[1::7] = -127
    integers[2::7] = 127
    exponents = rng.integers(-9, -4, (num_tokens, ceil_div(width, 32))).repeat(32, axis=1)
    return torch.from_numpy(np.ldexp(integers, exponents[:, :width])).to(factory.dtype)


def inputs_with_nan(factory: TensorFactory, num_tokens: int, width: int) -> Tensor:
    """Quantization must not turn NaN into a number: it is how an engine learns of an overflow."""
    x = random_inputs(factory, num_tokens, width)
    x[1::4, 0] = torch.nan
    x[2::4, -1] = torch.nan
    return x


ID_SUFFIXES: dict[InputGenerator, str] = {
    random_inputs: "",
    exact_inputs: "-whole",
    inputs_with_nan: "-nan",
}
INT4 = QuantFormat("int4", 32)
INT8 = QuantFormat("int8", 32)
FP8 = QuantFormat("fp8", None, torch.float32)
MXFP4 = QuantFormat("mxfp4", 32)
NVFP4 = QuantFormat("nvfp4", 16)

NONLINEAR_LEVELS = tuple(index**2 - 128 for index in range(16))

# As the GGUF types of these names load.
Q2_K = QuantFormat("int4", 16, offsets=True, factored=True, code_shift=2)
Q3_K = QuantFormat("int4", 16, factored=True)
Q4_K = QuantFormat("int4", 32, offsets=True, factored=True, code_shift=8)
Q5_K = replace(Q4_K, layout="int8", levels=tuple(range(-16, 16)), code_shift=16)
Q6_K = QuantFormat("int8", 16, levels=tuple(range(-32, 32)), factored=True)
IQ4_XS = QuantFormat("int8", 32, levels=NONLINEAR_LEVELS, factored=True)
