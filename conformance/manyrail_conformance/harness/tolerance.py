"""How far a result may be from the oracle's. Nothing that a plugin declares can widen it.

Throughout, `exact` is the oracle's formula in float64, and `baseline` is the same formula run by
plain torch in the dtype under test. A kernel may make a few times the baseline's error.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_BASELINE_ERROR_FACTOR = 3

FLOAT32_TOLERANCE = 32 * torch.finfo(torch.float32).eps
"""Room for another order of summation, and for fast exponentials."""


class Measurement(NamedTuple):
    """A result's largest error and its tolerance, relative to the largest magnitude in its row."""

    error: float
    allowed: float
    worst_index: tuple[int, ...]


def measure(actual: Tensor, exact: Tensor, baseline: Tensor) -> Measurement:
    errors = _relative_errors(actual, exact)
    worst_index = tuple(
        int(index) for index in np.unravel_index(int(errors.argmax()), errors.shape)
    )
    return Measurement(float(errors.max()), _allowed_error(exact, baseline), worst_index)


def allowed_score_error(exact: Tensor, baseline: Tensor) -> float:
    """The absolute error allowed in scores that a kernel ranks, but does not return."""
    is_finite = exact.isfinite()
    exact = exact.where(is_finite, 0.0)
    return _allowed_error(exact, baseline.where(is_finite, 0.0)) * float(exact.abs().max())


def identical(first: Tensor, second: Tensor) -> Tensor:
    """Elementwise equality, under which NaN equals NaN."""
    return (first == second) | (first.isnan() & second.isnan())


def _allowed_error(exact: Tensor, baseline: Tensor) -> float:
    errors = _relative_errors(baseline, exact)
    # Elements where the baseline overflows are ignored, or the tolerance would be infinite.
    baseline_error = float(errors.nan_to_num(posinf=0.0).max())
    rounding_error = torch.finfo(baseline.dtype).eps
    return _BASELINE_ERROR_FACTOR * baseline_error + rounding_error + FLOAT32_TOLERANCE


def _relative_errors(actual: Tensor, exact: Tensor) -> Tensor:
    """Errors relative to each row's largest magnitude, so that a large row hides no small one's."""
    actual = actual.double()
    finite = exact.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    scale = finite.abs().amax(-1, keepdim=True)
    errors = (actual - exact).abs() / scale.masked_fill(scale == 0, 1.0)
    errors = errors.masked_fill(errors.isnan(), torch.inf)
    return errors.masked_fill(identical(actual, exact), 0.0)
