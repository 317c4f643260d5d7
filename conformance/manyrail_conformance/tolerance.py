"""How far a result may be from the oracle's. Nothing that a plugin declares can widen it."""

from typing import NamedTuple

import torch
from torch import Tensor

_PLAIN_ERRORS = 3
_FLOAT32_STEPS = 32  # room for another order of summation, and for fast exponentials

FLOAT32_SLACK = _FLOAT32_STEPS * torch.finfo(torch.float32).eps


class Measurement(NamedTuple):
    """Both are relative to the largest magnitude in the row where they occur."""

    error: float
    allowed: float
    worst: tuple[int, ...]
    """The index of the largest error."""


def measure(found: Tensor, exact: Tensor, plain: Tensor) -> Measurement:
    """`exact` is the oracle's formula in float64, and `plain` the same in the tested dtype."""
    errors = _relative_errors(found, exact)
    worst = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
    return Measurement(float(errors.max()), allowed_error(exact, plain), worst)


def allowed_error(exact: Tensor, plain: Tensor) -> float:
    errors = _relative_errors(plain, exact)
    # Where plain torch overflows it sets no standard, and must not make the bound infinite.
    plain_error = float(errors.nan_to_num(posinf=0.0).max())
    return _PLAIN_ERRORS * plain_error + torch.finfo(plain.dtype).eps + FLOAT32_SLACK


def identical(first: Tensor, second: Tensor) -> Tensor:
    """Elementwise equality, under which NaN equals NaN."""
    return (first == second) | (first.isnan() & second.isnan())


def _relative_errors(found: Tensor, exact: Tensor) -> Tensor:
    """Each row has its own scale, so that a loud row cannot hide a quiet one's error."""
    found = found.double()
    scale = exact.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1, keepdim=True)
    errors = (found - exact).abs() / scale.masked_fill(scale == 0, 1.0)
    return errors.masked_fill(errors.isnan(), torch.inf).masked_fill(identical(found, exact), 0.0)
