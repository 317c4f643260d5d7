"""Sends many arrays to the device in one transfer."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
from torch import Tensor

from manyrail import sdk


def upload_together(
    platform: sdk.Platform, groups: Sequence[list[np.ndarray]]
) -> list[list[Tensor]]:
    """Calls `Platform.upload` once, and returns the tensors in the arrays' groups."""
    tensors = iter(platform.upload([array for group in groups for array in group]))
    return [list(islice(tensors, len(group))) if group else [] for group in groups]
