"""Bugs in the quantized ops. Most are written as a change to the weights or to the inputs."""

from dataclasses import replace

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.faults.fault import Fault, make_caught_by
from manyrail_conformance.oracle.quantized import multiply_factors

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)

_VALUES = "ops/quantized_linear/values"


def _fake_quantize(x: Tensor, group_size: int = 32, max_code: int = 127) -> Tensor:
    groups = []
    for group in x.float().split(group_size, dim=-1):
        scale = group.abs().amax(-1, keepdim=True).clamp(min=1e-30) / max_code
        groups.append((group / scale).round() * scale)
    return torch.cat(groups, dim=-1).to(x.dtype)


class Linear(sdk.QuantizedLinear):
    """Correct: it rounds its inputs where it may."""

    features = ("mxfp4", "nvfp4")

    def __init__(self, context: sdk.OpContext, weights: sdk.QuantizedWeights) -> None:
        self.weights = self.load(weights)
        self.fallback = context.fallback(sdk.QuantizedLinear, self.weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self.fallback(self.quantize_inputs(x) if self.weights.round_inputs else x)

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        return weights

    def quantize_inputs(self, x: Tensor) -> Tensor:
        return _fake_quantize(x)


@caught_by(f"{_VALUES}/int4-group32-131x544/bfloat16")
class HighNibbleFirst(Linear):
    """A byte's high nibble is read first."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        return replace(weights, codes=weights.codes << 4 | weights.codes >> 4)


@caught_by(f"{_VALUES}/int4-group32-offsets-bias-rounded-67x160/bfloat16")
class NoOffsets(Linear):
    """The integer path leaves out the offsets."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        return replace(weights, offsets=None) if weights.round_inputs else weights


@caught_by(f"{_VALUES}/int8-group16-24x64/bfloat16")
class PositiveScales(Linear):
    """Scales lose their sign."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        return replace(weights, scales=weights.scales.abs())


@caught_by(f"{_VALUES}/int8-group16-24x64/float32")
class NarrowScales(Linear):
    """Float32 scales are kept in float16."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        return replace(weights, scales=weights.scales.half())


@caught_by(f"{_VALUES}/int8-group32-rounded-37x96-whole/float32")
class SymmetricCodes(Linear):
    """The code -128 is read as -127."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        return replace(weights, codes=weights.codes.clamp(min=-127))


@caught_by(f"{_VALUES}/fp8-row-19x40/bfloat16")
class FlushesSubnormals(Linear):
    """Subnormal float8 codes are read as zero."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        codes = weights.codes.view(torch.uint8)
        return replace(weights, codes=(codes * (codes & 0x78 > 0)).view(weights.codes.dtype))


@caught_by(f"{_VALUES}/int4-group128-offsets-40x352/bfloat16")
class OnlyFullGroups(Linear):
    """A short last group is dropped."""

    def __call__(self, x: Tensor) -> Tensor:
        end = x.shape[1] - x.shape[1] % self.weights.group_size
        return super().__call__(x * (torch.arange(x.shape[1]) < end))


@caught_by(f"{_VALUES}/int8-group32-131x544/float32")
class RoundsUnasked(Linear):
    """Inputs are rounded without permission."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        return replace(weights, round_inputs=True)


@caught_by(f"{_VALUES}/int8-group32-rounded-37x96-whole/float32")
class OneScaleForAToken(Linear):
    """All of a token's inputs are rounded with one scale."""

    def quantize_inputs(self, x: Tensor) -> Tensor:
        return _fake_quantize(x, group_size=x.shape[1])


@caught_by(f"{_VALUES}/int8-group32-rounded-131x544/float32")
class FiveBitInputs(Linear):
    """Inputs are rounded to five bits."""

    def quantize_inputs(self, x: Tensor) -> Tensor:
        return _fake_quantize(x, max_code=15)


@caught_by(f"{_VALUES}/int8-group32-rounded-67x160/float32")
class DividesByZero(Linear):
    """A group of zeros is divided by its scale."""

    def quantize_inputs(self, x: Tensor) -> Tensor:
        groups = x.unflatten(1, (-1, 32))
        absmax = groups.abs().amax(-1, keepdim=True)
        return _fake_quantize((groups / absmax * absmax).flatten(1))


@caught_by(f"{_VALUES}/int8-group32-rounded-67x160-nan/float32")
class RoundsNanAway(Linear):
    """Rounding turns NaN into zero."""

    def quantize_inputs(self, x: Tensor) -> Tensor:
        return _fake_quantize(x.nan_to_num(0.0))


@caught_by("ops/quantized_linear/invariance/int8-group32-rounded-67x160/float32")
class RoundsLargeBatches(sdk.QuantizedLinear):
    """Declared invariant, but only batches of several tokens take the integer path."""

    invariant = True

    def __init__(self, context: sdk.OpContext, weights: sdk.QuantizedWeights) -> None:
        self._dense = weights.codes * weights.scales.float().repeat_interleave(32, dim=1)

    def __call__(self, x: Tensor) -> Tensor:
        return ((_fake_quantize(x) if len(x) > 4 else x)[:, None] * self._dense).sum(-1)


@caught_by(f"{_VALUES}/int8-group32-rounded-37x96-whole/float32")
class SaturatesPairs(Linear):
    """Unsigned codes times inputs are summed in pairs, in 16 bits that saturate."""

    def __call__(self, x: Tensor) -> Tensor:
        groups = x.float().unflatten(1, (-1, 32))
        scales = groups.abs().amax(-1, keepdim=True) / 127
        int8_inputs = (groups / scales).round()[:, None]  # [tokens, 1, groups, 32]
        unsigned = self.weights.codes.unflatten(1, (-1, 32)).float() + 128
        pairs = (int8_inputs * unsigned).unflatten(-1, (-1, 2)).sum(-1).clamp(-(2**15), 2**15 - 1)
        sums = pairs.sum(-1) - 128 * int8_inputs.sum(-1)
        return torch.sum(sums * self.weights.scales.float() * scales.mT, dim=-1).to(x.dtype)


@caught_by("ops/quantized_linear/memory/int8-group32-1536x576/float32")
class KeepsADenseCopy(Linear):
    """The first call decodes the weights, and keeps them in 16 bits."""

    def __call__(self, x: Tensor) -> Tensor:
        self._decoded = self.fallback(torch.eye(x.shape[1])).half()
        return super().__call__(x)


@caught_by(f"{_VALUES}/int4-group32-offsets-factored8-rounded-19x512-whole/bfloat16")
class NoCodeShift(Linear):
    """A factored offset is taken for the whole offset."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        factors = weights.factored_offsets
        if factors is None:
            return weights
        offsets = multiply_factors(factors.coarse, factors.fine, weights.group_size)
        return replace(weights, offsets=offsets.to(weights.scales.dtype))


@caught_by(f"{_VALUES}/int8-group16-factored-64levels-67x330/bfloat16")
class UnsignedFineFactors(Linear):
    """The fine factors of the scales are read as unsigned."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        factors = weights.factored_scales
        if factors is None:
            return weights
        fine = factors.fine.view(torch.uint8)
        scales = multiply_factors(factors.coarse, fine, weights.group_size)
        return replace(weights, scales=scales.to(weights.scales.dtype))


@caught_by(f"{_VALUES}/int4-group32-offsets-factored8-bias-streamed-67x330/bfloat16")
class BiasFromTheRows(Linear):
    """The bias of streamed weights is looked for in the rows that are read."""

    streams_weights = True

    def load(self, weights: sdk.QuantizedWeights | sdk.StreamedWeights) -> sdk.QuantizedWeights:
        if isinstance(weights, sdk.QuantizedWeights):
            return weights
        rows = weights.read([range(weights.output_size)])
        return replace(rows, round_inputs=weights.round_inputs)


@caught_by(f"{_VALUES}/mxfp4-group32-19x96/bfloat16")
class FlushesHalves(Linear):
    """E2M1's one subnormal, 0.5, is read as zero."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        low = weights.codes & 0x0F
        high = weights.codes & 0xF0
        return replace(weights, codes=low * (low & 0x06 > 0) | high * (high & 0x60 > 0))


@caught_by(f"{_VALUES}/mxfp4-group32-tiny-24x64/bfloat16")
class ExponentsOfFloat16(Linear):
    """MXFP4's scales are cut to float16's range."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        return replace(weights, scales=weights.scales.clamp(127 - 24, 127 + 15))


@caught_by(f"{_VALUES}/nvfp4-group16-19x96/bfloat16")
class OneGlobalScale(Linear):
    """Every NVFP4 row has the first one's row scale, as if no projections were stacked."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        assert weights.row_scales is not None
        return replace(weights, row_scales=weights.row_scales[:1].expand_as(weights.row_scales))


@caught_by(f"{_VALUES}/nvfp4-group16-19x96/bfloat16")
class FlushesSubnormalScales(Linear):
    """NVFP4's subnormal scales are read as zero."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        scales = weights.scales.view(torch.uint8)
        return replace(weights, scales=(scales * (scales & 0x78 > 0)).view(weights.scales.dtype))


@caught_by(f"{_VALUES}/nvfp4-group16-rounded-131x208-whole/bfloat16")
class OnlyPairsOfGroups(Linear):
    """NVFP4's groups are taken two at a time, and an odd last one is dropped."""

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x * (torch.arange(x.shape[1]) < x.shape[1] // 32 * 32))


@caught_by("ops/quantized_linear/memory/mxfp4-group32-768x576/float32")
class WidensToInt8(Linear):
    """MXFP4 is unpacked to int8, which is exact but twice the size."""

    def load(self, weights: sdk.QuantizedWeights) -> sdk.QuantizedWeights:
        doubled = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12], dtype=torch.int8)
        nibbles = torch.dstack([weights.codes & 15, weights.codes >> 4]).flatten(1)
        codes = torch.cat([doubled, -doubled])[nibbles.long()]
        scales = (weights.scales.float() - 128).exp2()
        return replace(weights, layout="int8", codes=codes, scales=scales)


@caught_by("ops/quantized_gated_mlp/values/silu-int8-group32-rounded-*-whole/float32")
class RoundsBothLayers(sdk.QuantizedGatedMlp):
    """The second layer rounds its inputs because the first may."""

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: sdk.QuantizedWeights,
        down: sdk.QuantizedWeights,
        activation: sdk.ActivationSpec,
    ) -> None:
        self._gate_up = Linear(context, gate_up)
        self._activation = context.build(sdk.Activation, activation, True)
        self._down = Linear(context, replace(down, round_inputs=gate_up.round_inputs))

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activation(self._gate_up(x)))


@caught_by("ops/quantized_table/values/embed-int4-group32-offsets-301x202/bfloat16")
class EmbedsWithoutOffsets(sdk.QuantizedTable):
    """A table's offsets are added in the head, but not in a look-up."""

    def __init__(self, context: sdk.OpContext, table: sdk.QuantizedWeights) -> None:
        self._rows = context.fallback(sdk.QuantizedTable, replace(table, offsets=None))
        self._head = Linear(context, table)

    def embed(self, ids: Tensor) -> Tensor:
        return self._rows.embed(ids)

    def project(self, x: Tensor) -> Tensor:
        return self._head(x)


@caught_by("ops/quantized_table/values/embed-nvfp4-group16-301x80/bfloat16")
class EmbedsWithoutRowScales(sdk.QuantizedTable):
    """A table's row scales are applied to the head's logits, but not in a look-up."""

    features = frozenset({"nvfp4"})

    def __init__(self, context: sdk.OpContext, table: sdk.QuantizedWeights) -> None:
        unscaled = replace(table, row_scales=torch.ones(len(table.codes)))
        self._rows = context.fallback(sdk.QuantizedTable, unscaled)
        self._head = Linear(context, table)

    def embed(self, ids: Tensor) -> Tensor:
        return self._rows.embed(ids)

    def project(self, x: Tensor) -> Tensor:
        return self._head(x)


@caught_by("engine/oracle/llama-int8/float32")
class RoundsInAFloat32Engine(RoundsUnasked):
    """An engine that was asked for float32 rounds the inputs of its layers."""
