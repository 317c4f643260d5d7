"""Greedy sampling in one pass over the logits, where the reference takes five."""

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk


class Sampler(sdk.Sampler):
    """Leaves any step that is not plainly greedy to the reference."""

    def __init__(self, context: sdk.OpContext) -> None:
        super().__init__(context)
        self._reference = context.fallback(sdk.Sampler)

    def __call__(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        if not batch.all_greedy or batch.masks is not None or batch.edits is not None:
            return self._reference(logits, batch)
        rows = logits.numpy()
        token_ids = rows.argmax(1)  # a NaN counts as the largest
        is_valid = np.isfinite(rows[np.arange(len(rows)), token_ids])
        return torch.from_numpy(np.where(is_valid, token_ids, sdk.NO_TOKEN).astype(np.int32))
