"""Describes an activation to the kernels that apply one."""

import ctypes

from manyrail import sdk

ACTIVATION_FEATURES: tuple[sdk.Feature, ...] = (
    "sigmoid",
    "clamped_swiglu",
    "up_offset",
    "squared_relu",
)

# In the C++ order. None is the identity.
_KINDS = (None, "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "clamped_swiglu", "squared_relu")


class ActivationFunction(ctypes.Structure):
    """The C++ struct of this name, field for field: see csrc/elementwise.h."""

    _fields_ = (
        ("kind", ctypes.c_int64),
        ("alpha", ctypes.c_float),
        ("limit", ctypes.c_float),
        ("up_offset", ctypes.c_float),
    )


def activation_function(spec: sdk.ActivationSpec | sdk.Ungated | None) -> ActivationFunction:
    if isinstance(spec, sdk.Ungated):
        return activation_function(spec.kind)
    if isinstance(spec, sdk.ClampedSwiglu):
        kind = _KINDS.index("clamped_swiglu")
        return ActivationFunction(kind, spec.alpha, spec.limit, spec.up_offset)
    if isinstance(spec, sdk.SquaredRelu):
        return ActivationFunction(_KINDS.index("squared_relu"))
    return ActivationFunction(_KINDS.index(spec))
