"""Sends many arrays to the device in one transfer."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from manyrail import sdk


def upload_together(
    platform: sdk.Platform, groups: Sequence[list[np.ndarray]]
) -> list[list[Tensor]]:
    """Calls `Platform.upload` once, and returns the tensors in the arrays' groups."""
    arrays: list[np.ndarray] = []
    spans = []
    for group in groups:
        spans.append(slice(len(arrays), len(arrays) + len(group)))
        arrays += group
    tensors = platform.upload(arrays)
    return [tensors[span] for span in spans]
