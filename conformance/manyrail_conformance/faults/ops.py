"""Bugs in the model's ops. Each leaves the rest to the fallback."""

from dataclasses import replace

import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.faults import correct
from manyrail_conformance.faults.fault import Fault, make_caught_by

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


class WrappedLinear(sdk.Linear):
    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        self._fallback = context.fallback(sdk.Linear, weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x)


@caught_by("ops/linear/values/256x128/float32")
class Tf32(WrappedLinear):
    """A float32 product keeps only ten bits of its inputs."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x.half().to(x.dtype))


@caught_by("ops/linear/full_step")
class ShortGrid(WrappedLinear):
    """Only the first 256 tokens are computed."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x) * (torch.arange(len(x)) < 256)[:, None]


@caught_by("ops/linear/values/256x4099/bfloat16")
class NarrowSums(sdk.Linear):
    """A product's partial sums are kept in 16 bits."""

    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        self._strips = weights.weight.float().split(8, dim=1)

    def __call__(self, x: Tensor) -> Tensor:
        total = x.new_zeros(len(x), len(self._strips[0]))
        for inputs, strip in zip(x.float().split(8, dim=1), self._strips, strict=True):
            total += (inputs @ strip.T).to(x.dtype)
        return total


@caught_by("ops/linear/values/131x520-bias/bfloat16")
class NoBias(WrappedLinear):
    """The bias is left out."""

    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        super().__init__(context, replace(weights, bias=None))


@caught_by("ops/linear/values/256x128/float32")
class AssumesDense(WrappedLinear):
    """The stride between rows is ignored."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x.as_strided(x.shape, (x.shape[1], 1)))


@caught_by("ops/linear/invariance")
class SplitsSmallBatches(WrappedLinear):
    """Declared invariant, but small batches split their sums in two."""

    invariant = True

    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        self._weights = weights

    def __call__(self, x: Tensor) -> Tensor:
        weight = self._weights.weight.to(x.dtype)
        bias = self._weights.bias
        products = (x[:, None] * weight).tensor_split(2 if len(x) < 8 else 1, dim=-1)
        y = torch.stack([part.sum(-1) for part in products]).sum(0)
        return y if bias is None else y + bias.to(x.dtype)


@caught_by("ops/linear/isolation")
class SpreadsNan(WrappedLinear):
    """One token's NaN spreads through a scale that the batch shares."""

    def __call__(self, x: Tensor) -> Tensor:
        scale = x.abs().max().log2().ceil().exp2()
        return self._fallback(x / scale * scale)


class _WithLinear(correct.Float32Platform):
    linear: type[sdk.Linear]

    def kernels(self) -> sdk.KernelSet:
        return sdk.KernelSet([self.linear])


class _AlwaysRounding(WrappedLinear):
    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        super().__init__(context, weights)
        self._input_dtype = weights.weight.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x.to(self._input_dtype).to(x.dtype))


@caught_by("ops/linear/values/256x128/float32-bfloat16")
class RoundsUnasked(_WithLinear):
    """Inputs are rounded to the weights' type without permission."""

    linear = _AlwaysRounding


class _RoundingResults(WrappedLinear):
    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        super().__init__(context, weights)
        self._sum_dtype = torch.bfloat16 if context.allow_bfloat16 else context.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x).to(self._sum_dtype).to(x.dtype)


@caught_by("ops/linear/values/131x521-whole")
class RoundsSums(_WithLinear):
    """Permission to round a matmul's inputs is applied to its sums too."""

    linear = _RoundingResults


class _WrappingSums(WrappedLinear):
    """Scales by the largest value, as for int8, and sums a whole row in an int32."""

    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        super().__init__(context, weights)
        self._weights = weights if context.allow_int16 and weights.bias is None else None

    def __call__(self, x: Tensor) -> Tensor:
        if self._weights is None:
            return self._fallback(x)
        inputs, input_scales = self._round(x)
        weights, weight_scales = self._round(self._weights.weight)
        return (inputs @ weights.T).int() * input_scales * weight_scales.T

    @staticmethod
    def _round(rows: Tensor) -> tuple[Tensor, Tensor]:
        scales = rows.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 32767
        return (rows / scales).round().long(), scales


@caught_by("ops/linear/values/40x200-extremes")
class OverflowsInt32(_WithLinear):
    """Sums of 16-bit integers wrap around."""

    linear = _WrappingSums


@caught_by("ops/norm/values/rms-577/bfloat16")
class OwnEpsilon(sdk.Norm):
    """The norm uses an epsilon of its own."""

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._fallback = context.fallback(sdk.Norm, replace(weights, eps=1e-5))

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x)


@caught_by("ops/norm/values/rms-577/float32")
class NormInPlace(sdk.Norm):
    """The norm overwrites its input."""

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._fallback = context.fallback(sdk.Norm, weights)

    def __call__(self, x: Tensor) -> Tensor:
        return x.copy_(self._fallback(x))


class _GatedNorm(sdk.GatedNorm):
    def __init__(self, context: sdk.OpContext, spec: sdk.GatedNormSpec, weight: Tensor) -> None:
        self._fallback = context.fallback(sdk.GatedNorm, spec, weight)

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._fallback(x, gate)


@caught_by("ops/gated_norm/values/silu-norm-2x101/bfloat16")
class AlwaysNormsFirst(_GatedNorm):
    """The gate always follows the norm."""

    def __init__(self, context: sdk.OpContext, spec: sdk.GatedNormSpec, weight: Tensor) -> None:
        super().__init__(context, replace(spec, norm_before_gate=True), weight)


@caught_by("ops/gated_norm/values/norm-silu-3x40/bfloat16")
class NormsWholeRows(_GatedNorm):
    """A gated norm's groups are normalized together."""

    def __init__(self, context: sdk.OpContext, spec: sdk.GatedNormSpec, weight: Tensor) -> None:
        super().__init__(context, replace(spec, group_size=len(weight)), weight)


class _SquaredRelu(sdk.Activation):
    features = frozenset({"squared_relu"})

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationSpec, gated: bool) -> None:
        if not isinstance(kind, sdk.SquaredRelu):
            raise sdk.Unsupported("only a squared ReLU")


@caught_by("ops/*/values/*squared_relu-72x101*/bfloat16")
class SquaresFirst(_SquaredRelu):
    """The square is taken before the ReLU."""

    def __call__(self, x: Tensor) -> Tensor:
        return x.square().relu()


@caught_by("ops/activation/values/squared_relu-nan/float32")
class ReluDropsNan(_SquaredRelu):
    """A squared ReLU turns NaN into zero, as C's `fmax` does."""

    def __call__(self, x: Tensor) -> Tensor:
        return x.fmax(x.new_zeros(())).square()


@caught_by("ops/activation/values/gelu/float32")
class ApproximateGelu(sdk.Activation):
    """The exact GELU is replaced by its approximation."""

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationSpec, gated: bool) -> None:
        approximate = "gelu_tanh" if kind == "gelu" else kind
        self._fallback = context.fallback(sdk.Activation, approximate, gated)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x)


@caught_by("ops/activation/values/sigmoid-gated/bfloat16")
class SigmoidAsSilu(sdk.Activation):
    """The sigmoid is declared, but takes SiLU's branch."""

    features = frozenset({"sigmoid"})

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationSpec, gated: bool) -> None:
        branch = "silu" if kind == "sigmoid" else kind
        self._fallback = context.fallback(sdk.Activation, branch, gated)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x)


class _ClampedSwiglu(sdk.Activation):
    features = frozenset({"clamped_swiglu"})

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationSpec, gated: bool) -> None:
        if not isinstance(kind, sdk.ClampedSwiglu):
            raise sdk.Unsupported("only a clamped SwiGLU")
        self.alpha = kind.alpha
        self.limit = kind.limit

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self.clamp(*x.float().chunk(2, dim=-1))
        return (gate * torch.sigmoid(self.alpha * gate) * (up + 1)).to(x.dtype)

    def clamp(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)


@caught_by("ops/activation/values/swiglu_limit1.25/bfloat16")
class BuiltInAlpha(_ClampedSwiglu):
    """A clamped SwiGLU always has GPT-OSS's alpha."""

    def __init__(self, context: sdk.OpContext, kind: sdk.ActivationSpec, gated: bool) -> None:
        super().__init__(context, kind, gated)
        self.alpha = 1.702


@caught_by("ops/gated_mlp/values/swiglu_limit1.25-72x101/bfloat16")
class ClampsGateBelow(_ClampedSwiglu):
    """The gate is clamped from below too."""

    def clamp(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return super().clamp(gate.clamp(min=-self.limit), up)


@caught_by("ops/quantized_experts/values/4-of-8-swiglu_limit7-*/bfloat16")
class ClampsUpOnlyAbove(_ClampedSwiglu):
    """The up projection is clamped only from above."""

    def clamp(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return gate.clamp(max=self.limit), up.clamp(max=self.limit)


@caught_by("ops/activation/values/swiglu_limit1.25-nan/float32")
class ClampsNanAway(_ClampedSwiglu):
    """The clamp turns a gate of NaN into the limit, as C's `fmin` does."""

    def clamp(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return super().clamp(gate.fmin(torch.tensor(self.limit)), up)


@caught_by("ops/*/values/*up_offset0*/bfloat16")
class BuiltInUpOffset(_ClampedSwiglu):
    """An offset for the up projection is declared, but is always 1."""

    features = frozenset({"clamped_swiglu", "up_offset"})


class _BatchedLinear(sdk.BatchedLinear):
    def __init__(self, context: sdk.OpContext, weight: Tensor) -> None:
        self._fallback = context.fallback(sdk.BatchedLinear, weight)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x)


@caught_by("ops/batched_linear/values/3x37x72/bfloat16")
class HeadsFirst(_BatchedLinear):
    """A batched product's result is left with its heads before its tokens."""

    def __call__(self, x: Tensor) -> Tensor:
        y = self._fallback(x)
        return y.transpose(0, 1).reshape(y.shape)


@caught_by("ops/batched_linear/values/4x512x128-transposed/bfloat16")
class AssumesRowMajor(_BatchedLinear):
    """The strides within each head's weight are ignored."""

    def __init__(self, context: sdk.OpContext, weight: Tensor) -> None:
        weight = weight.clone()  # keeps the order of the strides, without the gaps
        strides = weight.contiguous().stride()
        super().__init__(context, weight.as_strided(weight.shape, strides))


@caught_by("ops/rope/values")
class NarrowPositions(sdk.Rope):
    """Positions pass through float16."""

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._fallback = context.fallback(sdk.Rope, table)

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._fallback(query, key, positions.half().long().minimum(positions))


@caught_by("ops/qk_norm_rope/values")
class OneNormForBoth(sdk.QkNormRope):
    """Keys get the queries' norm."""

    def __init__(
        self,
        context: sdk.OpContext,
        query_norm: sdk.NormWeights,
        key_norm: sdk.NormWeights,
        table: Tensor,
    ) -> None:
        self._fallback = context.fallback(sdk.QkNormRope, query_norm, query_norm, table)

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._fallback(query, key, positions)


@caught_by("ops/add_norm/values")
class OldResidual(sdk.AddNorm):
    """The residual is returned as it came."""

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._norm = context.build(sdk.Norm, weights)

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return self._norm(x + residual), residual


@caught_by("ops/gated_mlp/values")
class SwappedHalves(sdk.GatedMlp):
    """The gate and the up projection change places."""

    def __init__(
        self,
        context: sdk.OpContext,
        gate_up: sdk.LinearWeights,
        down: sdk.LinearWeights,
        activation: sdk.ActivationSpec,
    ) -> None:
        swapped = replace(gate_up, weight=gate_up.weight.roll(len(gate_up.weight) // 2, 0))
        self._fallback = context.fallback(sdk.GatedMlp, swapped, down, activation)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x)


@caught_by("ops/gated_mlp/values/ungated_gelu-72x101/bfloat16")
class GatesItself(sdk.GatedMlp):
    """An MLP with no gate runs as a gated one, whose gate is its up projection."""

    features = frozenset({"ungated"})

    def __init__(
        self,
        context: sdk.OpContext,
        up: sdk.LinearWeights,
        down: sdk.LinearWeights,
        activation: sdk.ActivationSpec | sdk.Ungated,
    ) -> None:
        if not isinstance(activation, sdk.Ungated) or up.bias is None:
            raise sdk.Unsupported("only an MLP with biases and no gate")
        twice = sdk.LinearWeights(up.weight.repeat(2, 1), up.bias.repeat(2))
        self._fallback = context.fallback(sdk.GatedMlp, twice, down, activation.kind)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x)


@caught_by("ops/embedding/values/70001x100")
class ShortIds(sdk.Embedding):
    """Token ids are cut to 16 bits."""

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._fallback = context.fallback(sdk.Embedding, table)

    def __call__(self, ids: Tensor) -> Tensor:
        return self._fallback(ids & 0xFFFF)


@caught_by("ops/tied_embedding/values/project")
class DropsLastTokens(sdk.TiedEmbedding):
    """The head leaves out the tokens after its last full tile."""

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._fallback = context.fallback(sdk.TiedEmbedding, table)

    def embed(self, ids: Tensor) -> Tensor:
        return self._fallback.embed(ids)

    def project(self, x: Tensor) -> Tensor:
        logits = self._fallback.project(x)
        logits[:, logits.shape[1] // 4 * 4 :] = 0
        return logits


@caught_by("ops/linear/values/256x128/float32")
class ColumnMajorResult(WrappedLinear):
    """A linear layer returns a transposed view, whose rows are not contiguous."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x).T.contiguous().T
