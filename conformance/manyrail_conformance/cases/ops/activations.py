"""The activations that the cases use, with their formulas and their names in case ids."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from manyrail import sdk
from manyrail_conformance.oracle import ops as oracle

MlpActivation = sdk.ActivationSpec | sdk.Ungated

GPT_OSS_SWIGLU = sdk.ClampedSwiglu(alpha=1.702, limit=7.0)
TIGHT_SWIGLU = sdk.ClampedSwiglu(alpha=0.75, limit=1.25)
"""Clamps even values of ordinary size, and fails a kernel that has GPT-OSS's constants built in."""
DEEPSEEK_SWIGLU = sdk.ClampedSwiglu(alpha=1.0, limit=10.0, up_offset=0.0)
OFFSET_SWIGLU = replace(TIGHT_SWIGLU, up_offset=-0.5)
"""Fails a kernel that takes the offset for a flag, or adds it before the clamp."""
SQUARED_RELU = sdk.SquaredRelu()
UNGATED_GELU = sdk.Ungated("gelu")


def activation_name(spec: MlpActivation) -> str:
    if isinstance(spec, sdk.Ungated):
        return f"ungated_{spec.kind}"
    if isinstance(spec, sdk.SquaredRelu):
        return "squared_relu"
    if isinstance(spec, sdk.ClampedSwiglu):
        offset = "" if spec.up_offset == 1 else f"_up_offset{spec.up_offset:g}"
        return f"swiglu_limit{spec.limit:g}{offset}"
    return spec


def activate(x: Tensor, spec: MlpActivation, gated: bool) -> Tensor:
    if isinstance(spec, sdk.ClampedSwiglu):
        return oracle.clamped_swiglu(x, spec.alpha, spec.limit, spec.up_offset)
    if isinstance(spec, sdk.Ungated):
        return oracle.activation(x, spec.kind)
    return oracle.activation(x, activation_name(spec), gated)


def is_gated(spec: MlpActivation) -> bool:
    """Whether an MLP with this activation has a gate."""
    return not isinstance(spec, sdk.SquaredRelu | sdk.Ungated)


def gate_up_features(spec: MlpActivation, intermediate_size: int) -> int:
    return 2 * intermediate_size if is_gated(spec) else intermediate_size


def gated_mlp(
    x: Tensor,
    gate_up: Callable[[Tensor], Tensor],
    down: Callable[[Tensor], Tensor],
    kind: MlpActivation,
) -> Tensor:
    return down(activate(gate_up(x), kind, is_gated(kind)))
