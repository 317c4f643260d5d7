"""How a test of an op is described: its weights, its inputs and its expected result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.oracle import ops as oracle

NormKind = Literal["rms", "layer"]

NORM_SCALES = (1.0, 3e-3, 300.0)
"""Of rows so small that epsilon matters, and so large that their squares overflow float16."""

_MAX_TERMS = 14_336
"""In one sum. Beyond it, float32 that is added up in order may exceed the tolerance."""


@dataclass(frozen=True)
class OpSetup:
    """All that is needed to build a kernel, to call it, and to check its result."""

    init_args: Sequence[Any]
    """The arguments of the kernel's constructor."""
    make_inputs: Callable[[int], Sequence[Tensor]]
    """Makes the host tensors for a number of tokens."""
    formula: Callable[..., Tensor | tuple[Tensor, ...]]
    """The expected result. Takes the dtype to compute in, and then the inputs in that dtype."""
    method: str = "__call__"
    may_overwrite: bool = False
    """Whether the kernel may write to its inputs."""
    contiguous_inputs: Sequence[int] = ()
    """The indices of the inputs that are never strided."""
    after_build: Callable[[Any], None] = lambda _: None
    """Called with the kernel, before its first use."""
    call_args: Sequence[Any] = ()
    """The arguments that follow the inputs in each call."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes that `init_args` do not show, by the axes of `sdk.Limits`."""

    def may_be_strided(self, index: int, x: Tensor) -> bool:
        return x.is_floating_point() and index not in self.contiguous_inputs


@dataclass(frozen=True)
class TensorFactory:
    """Makes a case's random weights and activations."""

    ctx: CaseContext
    dtype: torch.dtype
    weight_dtype: torch.dtype
    allow_bfloat16: bool = False
    allow_int16: bool = False
    eps: float | None = None
    """Replaces the usual epsilon of every norm."""

    def linear_formula(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A linear layer. Except in float64, its operands are first rounded as is permitted."""
        if self.allow_int16 and x.dtype != torch.float64:
            x = oracle.round_to_int16(x)
            weight = oracle.round_to_int16(weight.to(x.dtype))
        return oracle.linear(oracle.round_to_bfloat16(x, self.allow_bfloat16), weight, bias)

    def weights(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.ctx.randn(*shape, dtype=self.weight_dtype, scale=scale)

    def thinned(self, rows: Tensor) -> Tensor:
        """Zeroes most of a very long row, so that a sum over it rounds as a shorter one does."""
        if rows.shape[-1] <= _MAX_TERMS:
            return rows
        share = _MAX_TERMS / 2 / rows.shape[-1]
        return rows * torch.from_numpy(self.ctx.rng.random(rows.shape, np.float32) < share)

    def linear_weights(self, out_features: int, in_features: int, bias: bool) -> sdk.LinearWeights:
        weight = self.thinned(self.weights(out_features, in_features, scale=in_features**-0.5))
        return sdk.LinearWeights(weight, self.weights(out_features) if bias else None)

    def norm_weights(self, kind: NormKind, width: int, bias: bool | None = None) -> sdk.NormWeights:
        """By default a layer norm has a bias, and an RMS norm has none."""
        if bias is None:
            bias = kind == "layer"
        bias_values = self.weights(width, scale=0.5) if bias else None
        eps = self.eps or (1e-5 if kind == "layer" else 1e-6)
        return sdk.NormWeights(kind, eps, 1 + self.weights(width, scale=0.5), bias_values)

    def activations(self, *shape: int, scales: Sequence[float] = (1.0,)) -> Tensor:
        """Rows with a nonzero mean, which are multiplied by the `scales` in turn."""
        x = self.ctx.randn(*shape, dtype=torch.float32) + 0.3
        for index, scale in enumerate(scales):
            x[index :: len(scales)] *= scale
        return x.to(self.dtype)

    def indices(self, count: int, end: int) -> Tensor:
        """Random indices below `end`, beginning with the highest and the lowest."""
        values = self.ctx.rng.integers(end, size=count)
        values[:2] = [end - 1, 0][:count]
        return torch.from_numpy(values).to(self.ctx.index_dtype)


@dataclass(frozen=True)
class OpVariant:
    """One shape and configuration of an op. Its name is part of the ids of its cases."""

    name: str
    setup: Callable[[TensorFactory], OpSetup]
    quick: bool = False
    """Whether `--quick` runs it."""
    quick_once: bool = False
    """Whether `--quick` runs a single case of it: its values, in the platform's default dtype."""
    all_checks: bool = False
    """Also check a full step, isolation, invariance and capture, as for each op's first variant."""
    memory_check: bool = False
    """Also check the memory that the kernel keeps. That needs weights of a realistic size."""

    def in_quick(self) -> "OpVariant":
        return replace(self, quick=True)

    def once_in_quick(self) -> "OpVariant":
        return replace(self, quick_once=True)

    def with_all_checks(self) -> "OpVariant":
        return replace(self, all_checks=True)

    def with_memory_check(self) -> "OpVariant":
        return replace(self, memory_check=True)
