"""Runs the sampler that an engine would get: a supplier's fused one, or the best of each stage."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail.utils.numbers import ceil_div
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput
from manyrail_conformance.harness.tolerance import FLOAT32_TOLERANCE
from manyrail_conformance.oracle import sampling as oracle
from manyrail_conformance.oracle.sampling import SamplingRow

SCORE_TOLERANCE = 32 * FLOAT32_TOLERANCE
"""Gumbel-max scores that can win lie within 32 of zero, so float32 may confuse two this close."""

_MAX_BATCH_SIZE = 256


class SamplerRunner:
    """Builds the platform's sampler, and turns the oracle's rows into its batches."""

    def __init__(self, ctx: CaseContext) -> None:
        self._ctx = ctx
        self._sampler = ctx.build_kernel(torch_dtype(ctx.capabilities.dtypes[0]), sdk.Sampler)

    def sample(self, rows: Sequence[SamplingRow]) -> list[int]:
        batch_size = self._ctx.fit("num_seqs", min(_MAX_BATCH_SIZE, self._ctx.max_step_tokens))
        tokens = []
        for start in range(0, len(rows), batch_size):
            tokens += self._sample_batch(rows[start : start + batch_size])
        return tokens

    def sample_and_check(
        self, label: str, rows: Sequence[SamplingRow], shared_support: np.ndarray | None = None
    ) -> list[int]:
        """Samples, and fails the case unless each token is the oracle's or all but ties with it.

        `shared_support` saves filtering each row again where only their random streams differ.
        """
        tokens = self.sample(rows)
        for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            _expect_token(f"{label}: row {index}", row, token, shared_support)
        return tokens

    def sample_and_check_copies(self, label: str, rows: Sequence[SamplingRow], count: int) -> None:
        """Like `sample_and_check`, for one step of about `count` copies of the rows."""
        picks = self.pick(len(rows), count)
        expect_tokens(label, rows, picks, self._sample_step(rows, picks))

    def pick(self, num_distinct: int, count: int) -> np.ndarray:
        """For each row of a step of about this size, which of the distinct rows it copies."""
        ctx = self._ctx
        count = ctx.valid_num_tokens(ctx.fit("num_seqs", ctx.fit("num_tokens", count)))
        return ctx.rng.permutation(np.resize(ctx.rng.permutation(num_distinct), count))

    def run(self, logits: Tensor, batch: sdk.SamplingBatch) -> Tensor:
        """The sampled tokens, on the device."""
        num_rows, vocab_size = logits.shape
        # Padding to a bucket may take the rows beyond the limit.
        self._ctx.at_scale(num_seqs=self._ctx.fit("num_seqs", num_rows), vocab_size=vocab_size)
        if batch.edits:
            self._ctx.at_scale(num_edits=len(batch.edits.rows))
        tokens: Tensor = self._sampler(logits, batch)
        return tokens

    def to_host(self, tokens: Tensor, num_rows: int) -> np.ndarray:
        ctx = self._ctx
        return ctx.to_host("the sampler's result", tokens, ctx.index_dtype, [num_rows]).numpy()

    def build_batch(self, rows: Sequence[SamplingRow], picks: np.ndarray) -> sdk.SamplingBatch:
        """The batch whose row `i` is `rows[picks[i]]`."""

        def upload(values: Sequence[Any], dtype: Any) -> Tensor:
            return self._upload(np.array(values, dtype)[picks], dtype)

        streams = [
            (row.seed % 2**32, row.seed >> 32, row.position, row.sample_index) for row in rows
        ]
        picked = [rows[index] for index in np.unique(picks)]
        return sdk.SamplingBatch(
            temperature=upload([row.temperature for row in rows], np.float32),
            min_p=upload([row.min_p for row in rows], np.float32),
            top_k=upload([row.top_k for row in rows], np.int32),
            top_p=upload([row.top_p for row in rows], np.float32),
            streams=self._upload(np.array(streams, np.uint32).view(np.int32)[picks], np.int32),
            all_greedy=not any(row.temperature for row in picked),
            any_filter=any(row.is_filtered for row in picked),
            masks=self._build_masks(rows, picks),
            edits=self._build_edits(rows, picks),
        )

    def _sample_batch(self, rows: Sequence[SamplingRow]) -> list[int]:
        padding_row = SamplingRow(np.zeros_like(rows[0].logits), temperature=0)
        picks = np.arange(self._ctx.valid_num_tokens(len(rows))).clip(max=len(rows))
        tokens: list[int] = self._sample_step([*rows, padding_row], picks, timed=True).tolist()
        return tokens[: len(rows)]

    def _sample_step(
        self, rows: Sequence[SamplingRow], picks: np.ndarray, timed: bool = False
    ) -> np.ndarray:
        ctx = self._ctx
        logits = GuardedInput(ctx, host_logits(rows, picks), strided=False)
        batch = self.build_batch(rows, picks)
        tokens = self.to_host(self.run(logits.view, batch), len(picks))
        logits.expect_unchanged()
        if timed:
            ctx.benchmark(lambda: self._sampler(logits.view, batch))
        return tokens

    def _build_masks(self, rows: Sequence[SamplingRow], picks: np.ndarray) -> sdk.TokenMasks | None:
        has_mask = np.array([row.allowed is not None for row in rows])
        # In reverse, so that a kernel which takes a row's index for its mask's is caught.
        masked_rows = np.flatnonzero(has_mask[picks])[::-1]
        if not len(masked_rows):
            return None
        mask_of_row = np.full(len(picks), -1)
        mask_of_row[masked_rows] = np.arange(len(masked_rows))
        is_allowed = np.zeros((len(rows), 32 * ceil_div(len(rows[0].logits), 32)), bool)
        for row, flags in zip(rows, is_allowed, strict=True):
            flags[list(row.allowed or ())] = True
        bitmasks = np.packbits(is_allowed, axis=1, bitorder="little").view("<i4")
        return sdk.TokenMasks(
            self._upload(mask_of_row, np.int32),
            self._upload(bitmasks[picks[masked_rows]], np.int32),
        )

    def _build_edits(self, rows: Sequence[SamplingRow], picks: np.ndarray) -> sdk.LogitEdits | None:
        counts = np.array([len(row.edits) for row in rows])[picks]
        if not counts.any():
            return None
        tables = [
            np.array([(token, *edit) for token, edit in row.edits.items()]).reshape(-1, 4)
            for row in rows
        ]
        token_ids, bias, repetition, penalty = np.vstack([tables[index] for index in picks]).T
        return sdk.LogitEdits(
            rows=self._upload(np.arange(len(picks)).repeat(counts), np.int32),
            token_ids=self._upload(token_ids, np.int32),
            bias=self._upload(bias, np.float32),
            repetition=self._upload(repetition, np.float32),
            penalty=self._upload(penalty, np.float32),
        )

    def _upload(self, values: Any, dtype: Any) -> Tensor:
        return self._ctx.platform.upload([np.array(values, dtype)])[0]


def host_logits(rows: Sequence[SamplingRow], picks: np.ndarray) -> Tensor:
    return torch.from_numpy(np.stack([row.logits for row in rows]).astype(np.float32)[picks])


def expect_tokens(
    label: str, rows: Sequence[SamplingRow], picks: np.ndarray, tokens: np.ndarray
) -> None:
    """Checks that each `tokens[i]` is right for `rows[picks[i]]`."""
    _, first_of_each_kind = np.unique(tokens.astype(int) * len(rows) + picks, return_index=True)
    for index in np.sort(first_of_each_kind):
        _expect_token(f"{label}: row {index}", rows[picks[index]], int(tokens[index]))


def _expect_token(
    label: str, row: SamplingRow, token: int, known_support: np.ndarray | None = None
) -> None:
    scores = oracle.gumbel_scores(row, known_support)
    expected = int(scores.argmax()) if scores.max() > -np.inf else sdk.NO_TOKEN
    in_support = 0 <= token < len(scores) and scores[token] > -np.inf
    is_near_tie = in_support and scores[token] >= scores.max() - SCORE_TOLERANCE
    remark = "" if in_support else ", outside its support"
    expect(
        token == expected or is_near_tie,
        f"{label} drew {token}{remark}, not {expected} ({_describe(row)})",
    )


def _describe(row: SamplingRow) -> str:
    names = ("temperature", "min_p", "top_k", "top_p", "seed", "position", "sample_index")
    return ", ".join(f"{name}={getattr(row, name)}" for name in names)
