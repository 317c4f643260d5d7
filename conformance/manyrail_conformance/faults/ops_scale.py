"""Bugs in the model's ops that only a large model, a busy step or a long run brings out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from manyrail import sdk
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.faults.fault import Fault, make_caught_by
from manyrail_conformance.faults.lora import WrappedLora
from manyrail_conformance.faults.ops import WrappedLinear

FAULTS: list[Fault] = []
caught_by = make_caught_by(FAULTS)


class _Wrapped:
    """Passes each call to the fallback of `contract`."""

    contract: ClassVar[Any]

    def __init__(self, context: sdk.OpContext, *args: Any) -> None:
        self._fallback = context.fallback(self.contract, *args)
        self._args = args

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        return self._fallback(*inputs, **named)


class _Norm(_Wrapped, sdk.Norm):
    contract = sdk.Norm


class _Embedding(_Wrapped, sdk.Embedding):
    contract = sdk.Embedding


class _Rope(_Wrapped, sdk.Rope):
    contract = sdk.Rope


class _Experts(_Wrapped, sdk.Experts):
    contract = sdk.Experts


class _QuantizedLinear(_Wrapped, sdk.QuantizedLinear):
    contract = sdk.QuantizedLinear


def _keep_first(x: Tensor, count: int, dim: int) -> Tensor:
    return x.index_fill(dim, torch.arange(x.shape[dim])[count:], 0)


# Sizes


@caught_by("ops/linear/scale/values/270001x8-bias/float32")
class DropsLateOutputs(WrappedLinear):
    """A linear layer drops its outputs past 32,768."""

    def __call__(self, x: Tensor) -> Tensor:
        return _keep_first(self._fallback(x), 2**15, dim=1)


@caught_by("ops/quantized_linear/scale/values/mxfp4-group32-16x66048/bfloat16")
class DropsLateInputs(_QuantizedLinear):
    """A quantized layer reads only its first 65,536 inputs."""

    features = frozenset({"mxfp4"})

    def __call__(self, x: Tensor) -> Any:
        return self._fallback(_keep_first(x, 2**16, dim=1))


@caught_by("ops/norm/scale/values/rms-24-70001-tokens/bfloat16")
class TokensOnSecondAxis(_Norm):
    """A norm's grid ends at 65,535 tokens."""

    def __call__(self, x: Tensor) -> Any:
        return _keep_first(self._fallback(x), 65_535, dim=0)


@caught_by("ops/linear/scale/values/33000x16-bias-1030-tokens/float32")
class SmallWorkspace(WrappedLinear):
    """A product has room for 2^24 outputs, which neither its tokens nor its width exceed alone."""

    def __call__(self, x: Tensor) -> Tensor:
        y = self._fallback(x)
        y.view(-1)[2**24 :] = 0
        return y


@caught_by("ops/norm/scale/values/rms-33024/bfloat16")
class OneBlockPerRow(sdk.Norm):
    """A norm takes its mean square from the first 16,384 features."""

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        self._weights = weights

    def __call__(self, x: Tensor) -> Tensor:
        mean_square = x[..., : 2**14].float().square().mean(-1, keepdim=True)
        return (x * (mean_square + self._weights.eps).rsqrt() * self._weights.weight).to(x.dtype)


@caught_by("ops/rope/scale/values/*-260-heads/bfloat16")
class FewHeads(_Rope):
    """Only 128 heads are rotated."""

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> Any:
        rotated, key = self._fallback(query, key, positions)
        return torch.cat([rotated[:, :128], query[:, 128:]], dim=1), key


@caught_by("ops/route/scale/values/40-of-2200/float32")
class FewCandidates(_Wrapped, sdk.Route):
    """A router sees only the first 1,024 experts."""

    contract = sdk.Route

    def __call__(self, logits: Tensor) -> Any:
        return self._fallback(logits[:, :1024])


@caught_by("ops/experts/scale/values/22-of-260-8x8-3000-tokens/float32")
class FewChoices(_Experts):
    """Only 16 of a token's experts are summed."""

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        return self._fallback(x, ids[:, :16], weights[:, :16])


@caught_by("ops/experts/scale/values/all-to-one-70001-tokens/bfloat16")
class ExpertCapacity(_Experts):
    """An expert takes at most 65,536 tokens."""

    capacity = 2**16

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        is_chosen = torch.nn.functional.one_hot(ids)
        places = (is_chosen.sum(1).cumsum(0)[:, None] * is_chosen).sum(-1)
        return self._fallback(x, ids, weights * (places <= self.capacity))


@caught_by("ops/lora/scale/values/rank520-*/bfloat16")
class LowRanks(WrappedLora):
    """An adapter's ranks past 256 are left out."""

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        cut = [each and sdk.LoraWeights(each.a[:256], each.b[:, :256]) for each in updates]
        super().load(slot, cut)


@caught_by("ops/linear/scale/values/24x33024-bias/float32")
class BiasInEverySplit(_Wrapped, sdk.Linear):
    """Up to 16 tokens split the sum every 4,096 inputs, and each split adds the bias."""

    contract = sdk.Linear

    def __call__(self, x: Tensor) -> Any:
        (weights,) = self._args
        y = self._fallback(x)
        num_splits = ceil_div(x.shape[1], 4096) if len(x) <= 16 else 1
        return y if weights.bias is None else y + (num_splits - 1) * weights.bias


@caught_by("ops/quantized_linear/scale/values/int4-group32-offsets-bias-16x66048/float32")
class ScaleIndexWraps(_QuantizedLinear):
    """A row's scales are staged in 1,024 entries, and later groups reuse the first ones."""

    def __init__(self, context: sdk.OpContext, weights: sdk.QuantizedWeights) -> None:
        staged = torch.arange(weights.scales.shape[1]) % 1024
        super().__init__(context, replace(weights, scales=weights.scales[:, staged]))


@caught_by("ops/norm/scale/values/rms-260x16-260-tokens/float32")
class GridOfRowsIsCapped(_Norm):
    """Of a step's tokens times its heads, rows past 65,535 pass through without a norm."""

    def __call__(self, x: Tensor) -> Any:
        y = self._fallback(x).flatten(0, -2)
        y[65_535:] = x.flatten(0, -2)[65_535:]
        return y.view(x.shape)


@caught_by("ops/grouped_route/scale/values/40-of-2200-in-1/float32")
class SumsSixteenWeights(_Wrapped, sdk.GroupedRoute):
    """A router renormalizes by the sum of its first 16 weights."""

    contract = sdk.GroupedRoute

    def __call__(self, logits: Tensor) -> Any:
        spec, _ = self._args
        ids, weights = self._fallback(logits)
        if spec.renormalize and spec.top_k > 16:
            weights[:, : spec.top_k] *= spec.scale / (weights[:, :16].sum(-1, keepdim=True) + 1e-20)
        return ids, weights


@caught_by("ops/experts/scale/values/2-of-3-70001-tokens/float32")
class ExpertListFills(ExpertCapacity):
    """An expert's list holds 1,024 tokens, and later ones go without that expert."""

    capacity = 1024


# Integer widths


@caught_by("ops/activation/scale/values/silu-14336-1200-tokens/float32")
class RowByFloatDivision(_Wrapped, sdk.Activation):
    """Rows are found by a float32 division, so past 2^24 elements each may lose its last."""

    contract = sdk.Activation

    def __call__(self, x: Tensor) -> Any:
        y = self._fallback(x)
        width = y.shape[-1]
        rows = torch.arange(len(y))
        computed_rows = ((rows * width + width - 1).float() / width).long()
        y[..., -1].masked_fill_(computed_rows != rows, 0)
        return y


@caught_by("ops/rope/scale/values/1048646-positions-*/float32")
class BuiltInMaxPosition(_Rope):
    """Positions are clamped to a built-in context length of 131,072."""

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> Any:
        return self._fallback(query, key, positions.clamp(max=131_071))


@caught_by("ops/lora/scale/values/*-260-slots/float32")
class ByteSlots(WrappedLora):
    """An adapter's slot is kept in a signed byte."""

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        return self._fallback(x, y, slots.to(torch.int8).to(slots.dtype))


@caught_by("ops/embedding/scale/values/16777286x4/bfloat16")
class FloatIds(_Embedding):
    """Token ids pass through float32."""

    def __call__(self, ids: Tensor) -> Any:
        return self._fallback(ids.float().to(ids.dtype).minimum(ids))


@caught_by("ops/rope/scale/values/1048646-positions-*/float32")
class ShortPositions(_Rope):
    """Positions wrap at 2^20."""

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> Any:
        return self._fallback(query, key, positions % 2**20)


@caught_by("ops/rope/scale/values/33554502-positions-*/float32")
class Int32TableOffsets(_Rope):
    """An offset into the table of cosines and sines wraps at 2^31 elements."""

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> Any:
        return self._fallback(query, key, positions % (2**31 // query.shape[2]))


@caught_by("ops/linear/scale/far_rows")
class Int32RowOffsets(WrappedLinear):
    """The offset of an input's row wraps at 2^31 elements."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x[torch.arange(len(x)) % (2**31 // x.stride(0))])


@caught_by("ops/embedding/scale/values/gigabytes")
class Int32ByteOffsets(sdk.Embedding):
    """The offset of a table's row wraps at 2^31 bytes."""

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        self._table = table

    def __call__(self, ids: Tensor) -> Tensor:
        return self._table[ids % (2**31 // self._table[0].nbytes)]


# Values


@caught_by("ops/norm/scale/values/layer-eps1e-12/bfloat16")
class SmallestEpsilon(_Norm):
    """An epsilon is raised to at least 1e-9."""

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        super().__init__(context, replace(weights, eps=max(weights.eps, 1e-9)))


@caught_by("ops/norm/scale/values/layer-16416/float32")
class OnePassVariance(_Norm):
    """A layer norm's variance is the mean square less the squared mean."""

    def __call__(self, x: Tensor) -> Any:
        (weights,) = self._args
        mean = x.mean(-1, keepdim=True)
        variance = x.square().mean(-1, keepdim=True) - mean.square()
        return (x - mean) * (variance + weights.eps).rsqrt() * weights.weight + weights.bias


@caught_by("ops/linear/scale/values/16x32-huge/bfloat16")
class SaturatesInputs(WrappedLinear):
    """Inputs are clamped to float16's range."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._fallback(x.clamp(-65_504, 65_504))


@caught_by("ops/rope/scale/values/4100-positions-*/bfloat16")
class BuiltInBase(sdk.Rope):
    """The angles are computed from a base of 10,000, and the table is ignored."""

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        half = table.shape[1] // 2
        angles = torch.arange(len(table))[:, None] / 10_000 ** (torch.arange(half) / half)
        own_table = torch.hstack([angles.cos(), angles.sin()]) * table[0, 0]
        self._fallback = context.fallback(sdk.Rope, own_table)

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._fallback(query, key, positions)


# State


@caught_by("ops/linear/scale/repeats")
class ReusesOutputs(WrappedLinear):
    """Results come from a ring of 16 buffers, so a later call overwrites one."""

    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        super().__init__(context, weights)
        self._ring = list(torch.zeros(16, 128, len(weights.weight), dtype=context.dtype))

    def __call__(self, x: Tensor) -> Tensor:
        self._ring.append(self._ring.pop(0))
        out: Tensor = self._ring[-1][: len(x)]
        return out.copy_(self._fallback(x))


@caught_by("ops/linear/scale/repeats")
class ClearsByProduct(WrappedLinear):
    """An accumulator is cleared by a product with zero, so an earlier call's NaN stays."""

    _stale = torch.zeros(())

    def __call__(self, x: Tensor) -> Tensor:
        y = self._fallback(x) + 0 * self._stale
        self._stale = y[-1, -1].clone()
        return y


@caught_by("ops/rope/scale/repeats")
class RemembersPositions(_Rope):
    """Positions are read again only if their tensor is another."""

    _source: Tensor | None = None

    def __call__(self, query: Tensor, key: Tensor, positions: Tensor) -> Any:
        if positions is not self._source:
            self._source = positions
            self._positions = positions.clone()
        return self._fallback(query, key, self._positions)


@caught_by("ops/rope/scale/repeats")
class OneTablePerShape(_Rope):
    """Layers whose tables have one shape share the first of them."""

    _tables: ClassVar[dict[torch.Size, Tensor]] = {}

    def __init__(self, context: sdk.OpContext, table: Tensor) -> None:
        super().__init__(context, self._tables.setdefault(table.shape, table))


@caught_by("ops/linear/scale/repeats")
class PacksByAddress(WrappedLinear):
    """Packed weights are looked up by the address that they were loaded at."""

    _packed: ClassVar[dict[int, tuple[Tensor, sdk.Linear]]] = {}

    def __init__(self, context: sdk.OpContext, weights: sdk.LinearWeights) -> None:
        entry = (weights.weight, context.fallback(sdk.Linear, weights))
        _, self._fallback = self._packed.setdefault(weights.weight.data_ptr(), entry)


@caught_by("ops/norm/scale/repeats")
class CounterWraps(_Norm):
    """Every 4,096th call takes an old signal for its own, and returns before it has computed."""

    _num_calls = 0

    def __call__(self, x: Tensor) -> Any:
        self._num_calls += 1
        return self._fallback(x) if self._num_calls % 4096 else torch.zeros_like(x)


@caught_by("ops/norm/scale/layers")
class FewHandles(_Norm):
    """There are handles for 256 layers, and a later layer takes over an earlier one's."""

    _handles: ClassVar[dict[int, Any]] = {}
    _num_built = 0

    def __init__(self, context: sdk.OpContext, weights: sdk.NormWeights) -> None:
        FewHandles._num_built += 1
        self._handle = FewHandles._num_built % 256
        self._handles[self._handle] = context.fallback(sdk.Norm, weights)

    def __call__(self, x: Tensor) -> Any:
        return self._handles[self._handle](x)


@caught_by("ops/experts/scale/repeats")
class KeepsWorkspaces(_Experts):
    """Each call's workspace is never freed."""

    _workspaces: tuple[Tensor, ...] = ()

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
        self._workspaces += (torch.empty_like(x),)
        return self._fallback(x, ids, weights)


@caught_by("ops/lora/scale/handovers")
class SlotStampWraps(WrappedLora):
    """A row's adapter expires by an 8-bit step stamp, and so comes back every 256 steps."""

    _stamp = 0
    _stamps = torch.tensor(-1)
    _slots = torch.tensor(-1)

    def __call__(self, x: Tensor, y: Tensor, slots: Tensor) -> Tensor:
        self._stamp = (self._stamp + 1) % 256
        self._stamps = self._stamps.where(slots < 0, self._stamp)
        self._slots = self._slots.where(slots < 0, slots)
        return self._fallback(x, y, self._slots.where(self._stamps == self._stamp, -1))


@caught_by("ops/lora/scale/loads")
class LoadsLeakHandles(WrappedLora):
    """Each load leaks one of 256 transfer handles, and without one a slot keeps its old adapter."""

    _num_free_handles = 256

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        if self._num_free_handles:
            self._num_free_handles -= 1
            super().load(slot, updates)


@caught_by("ops/lora/scale/loads")
class KeepsAdapters(WrappedLora):
    """An adapter that was replaced is never freed."""

    _replaced: tuple[object, ...] = ()

    def load(self, slot: int, updates: Sequence[sdk.LoraWeights | None]) -> None:
        self._replaced += (self._adapters.get(slot),)
        super().load(slot, updates)
