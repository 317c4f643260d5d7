"""Rows for the sampler, and the settings at which a filter keeps a given number of tokens."""

from dataclasses import replace
from typing import Any

import numpy as np

from manyrail_conformance.cases.sampler.sampler_runner import SCORE_TOLERANCE
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.oracle import sampling as oracle
from manyrail_conformance.oracle.sampling import SamplingRow

CLEAR_LEAD = 8 * SCORE_TOLERANCE  # a difference in score that rounding cannot explain


def seeded_row(ctx: CaseContext, logits: np.ndarray, **params: Any) -> SamplingRow:
    """A row with a random stream, which uses both words of the seed."""
    seed = int(ctx.rng.integers(2**64, dtype=np.uint64))
    position, sample_index = ctx.rng.integers([2**20, 1024]).tolist()
    row = SamplingRow(
        logits.astype(np.float32), seed=seed, position=position, sample_index=sample_index
    )
    return replace(row, **params)


def sorted_probs(row: SamplingRow) -> np.ndarray:
    """The row's probabilities in descending order, divided by the highest."""
    logits = np.sort(oracle.edited_logits(row))[::-1]
    probs: np.ndarray = np.exp((logits - logits[0]) / row.temperature)
    return probs


def min_p_keeping(probs: np.ndarray, num_kept: int) -> float:
    return float(np.float32(probs[num_kept - 1 : num_kept + 1].mean()))


def top_p_keeping(probs: np.ndarray, num_kept: int, share_of_last: float = 0.5) -> float:
    """A top-p that is reached `share_of_last` of the way through the last kept token's mass."""
    mass = probs[: num_kept - 1].sum() + share_of_last * probs[num_kept - 1]
    return float(np.float32(mass / probs.sum()))
