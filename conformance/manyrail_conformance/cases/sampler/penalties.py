"""The checks of the op that applies penalties from token counts. Its results are exact."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.ops.scale.sizes import require_huge_copy, require_own_kernel
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext, torch_dtype
from manyrail_conformance.harness.guarded_input import GuardedInput
from manyrail_conformance.harness.memory import device_zeros
from manyrail_conformance.oracle.sampling import History, penalized_logits

_OP = sdk.ApplyPenalties.name
# Repetition, frequency and presence.
_COEFFICIENTS = ((1.3, 0, 0), (1, 0.1, 0), (0.7, -0.3, 1.7), (1, 0, -2), (1e6, 2, 0.6))
_GARBAGE = 2**31 - 1


def cases(_capabilities: sdk.Capabilities) -> Iterator[Case]:
    for name, check in {"values": _values, "drafts": _drafts}.items():
        for vocab_size in (301, 4099, 151_936):
            yield Case(
                f"sampler/penalties/{name}/vocab{vocab_size}",
                partial(check, vocab_size=vocab_size),
                op=_OP,
                quick=vocab_size < 10_000,
            )
    yield Case("sampler/scale/penalties/long_output", _long_output, _OP, large=True)
    yield Case("sampler/scale/penalties/many_rows", _many_rows, _OP, large=True)
    yield Case("sampler/scale/penalties/gigabytes", _gigabytes, _OP, quick=False, large=True)


def _histories(ctx: CaseContext, vocab_size: int, length: int = 40) -> list[History]:
    """One for each set of coefficients. Tokens repeat, and the first and the last id occur."""
    histories = []
    for coefficients in _COEFFICIENTS:
        token_ids = [0, vocab_size - 1, *ctx.rng.integers(vocab_size, size=length // 2)]
        prompt, output = ctx.rng.choice(token_ids, (2, length)).tolist()
        histories.append(History([*prompt, 0], [*output, vocab_size - 1], *coefficients))
    return histories


def _build_penalties(
    ctx: CaseContext,
    histories: Sequence[History],
    sequence_of_row: np.ndarray,
    vocab_size: int,
    drafts: np.ndarray | None = None,
) -> sdk.Penalties:
    """A sequence that no row names has counts that lead out of the table."""

    def upload(values: Any, dtype: Any) -> Tensor:
        return ctx.platform.upload([np.array(values, dtype)])[0]

    counts = np.full((len(histories), vocab_size), _GARBAGE)
    table: list[float] = []
    starts = []
    for sequence, history in enumerate(histories):
        if sequence in sequence_of_row:
            counts[sequence] = 2 * np.bincount(history.output, minlength=vocab_size)
            counts[sequence, np.unique(history.prompt)] += 1
        max_count = len(history.output) + (0 if drafts is None else drafts.shape[1])
        starts.append(len(table))
        table += [0, *(np.arange(1, max_count + 1) * history.frequency + history.presence)]
    return sdk.Penalties(
        sequence_of_row=upload(sequence_of_row, np.int32),
        counts=upload(counts, np.int32),
        repetition=upload([history.repetition for history in histories], np.float32),
        table_starts=upload(starts, np.int32),
        table=upload(table, np.float32),
        drafts=None if drafts is None else upload(drafts, np.int32),
    )


def _run_and_check(
    ctx: CaseContext,
    penalties: sdk.Penalties,
    histories: Sequence[History | None],
    vocab_size: int,
    picks: np.ndarray | None = None,
) -> None:
    """Row `i` has the history `histories[picks[i]]`, by default `histories[i]`."""
    picks = np.arange(len(histories)) if picks is None else picks
    # Padding to a bucket may take the rows beyond the limit.
    ctx.at_scale(vocab_size=vocab_size, num_seqs=ctx.fit("num_seqs", len(picks)))
    kernel = ctx.build_kernel(torch_dtype(ctx.capabilities.dtypes[0]), sdk.ApplyPenalties)
    distinct = ctx.randn(len(histories), vocab_size, dtype=torch.float32, scale=4).numpy()
    distinct[::2, 0] = np.resize([np.nan, np.inf, -np.inf, 0], len(distinct[::2]))
    expected = [
        row if history is None else penalized_logits(row, history)
        for row, history in zip(distinct, histories, strict=True)
    ]

    logits = GuardedInput(ctx, torch.from_numpy(distinct[picks]))
    last_counts = penalties.counts[-2:].cpu().clone()
    result = kernel(logits.view, penalties)
    actual = ctx.to_host("the result", result, torch.float32, [len(picks), vocab_size])
    ctx.expect_equal("logits", actual, torch.from_numpy(np.stack(expected)[picks]))
    ctx.expect_equal("the counts were changed", penalties.counts[-2:].cpu(), last_counts)
    logits.expect_unchanged(may_overwrite=True)
    ctx.benchmark(lambda: kernel(logits.view, penalties))


def _check_rows(
    ctx: CaseContext, histories: Sequence[History], vocab_size: int, num_rows: int
) -> None:
    """The rows take turns at the histories, from the last, and at having none."""
    distinct = [None, *histories]
    picks = np.resize(np.arange(len(distinct))[::-1], ctx.valid_num_tokens(num_rows))
    # Sequence 0 is unused, so that a kernel which takes it for -1 is caught.
    sequence_of_row = np.where(picks > 0, picks, -1)
    penalties = _build_penalties(ctx, [histories[0], *histories], sequence_of_row, vocab_size)
    _run_and_check(ctx, penalties, distinct, vocab_size, picks)


def _values(ctx: CaseContext, vocab_size: int) -> None:
    """Repetition acts on the prompt and the output, and then the table on the output alone."""
    _check_rows(ctx, _histories(ctx, vocab_size), vocab_size, num_rows=7)


def _drafts(ctx: CaseContext, vocab_size: int) -> None:
    """A row's drafts count for it alone, as often as they occur, whether seen before or not."""
    histories = _histories(ctx, vocab_size)[1:3]
    num_rows = ctx.valid_num_tokens(10)
    sequence_of_row = np.arange(num_rows) // 5 % 2
    drafts = np.full((num_rows, 4), -1)
    of_row = []
    for row, sequence in enumerate(sequence_of_row):
        history = histories[sequence]
        own = [vocab_size // 2, history.output[0], vocab_size // 2, 0][: row % 5]
        drafts[row, : len(own)] = own
        of_row.append(replace(history, output=[*history.output, *own]))
    penalties = _build_penalties(ctx, histories, sequence_of_row, vocab_size, drafts)
    _run_and_check(ctx, penalties, of_row, vocab_size)


def _long_output(ctx: CaseContext) -> None:
    """A token may be counted over 65,536 times, and an output may hold most of the vocabulary."""
    vocab_size = ctx.fit("vocab_size", 70_001)
    length = ctx.fit("context", 140_000) - 1
    one_token = History([1], [vocab_size - 2] * (length // 2), 1.1, 0.001, 0.5)
    many_tokens = replace(one_token, output=ctx.rng.integers(vocab_size, size=length).tolist())
    _check_rows(ctx, [one_token, many_tokens], vocab_size, num_rows=3)


def _many_rows(ctx: CaseContext) -> None:
    """Each row of a large step takes its own sequence's penalties."""
    num_rows = ctx.fit("num_seqs", ctx.fit("num_tokens", 4100))
    _check_rows(ctx, _histories(ctx, 40), vocab_size=40, num_rows=num_rows)


def _gigabytes(ctx: CaseContext) -> None:
    """The last sequence's counts lie beyond 2 GiB."""
    require_own_kernel(ctx, sdk.ApplyPenalties)
    vocab_size = ctx.fit("vocab_size", 270_001)
    num_sequences = ctx.fit("num_seqs", 1992)
    require_huge_copy(ctx, num_sequences * vocab_size, torch.int32.itemsize)
    history = _histories(ctx, vocab_size)[2]
    num_rows = ctx.valid_num_tokens(1)
    small = _build_penalties(ctx, [history], np.zeros(num_rows, int), vocab_size)
    counts = device_zeros(ctx, (num_sequences, vocab_size), torch.int32)
    counts[-1].copy_(small.counts[0])
    penalties = small._replace(
        sequence_of_row=small.sequence_of_row + (num_sequences - 1),
        counts=counts,
        repetition=small.repetition.repeat(num_sequences),
        table_starts=small.table_starts.repeat(num_sequences),
    )
    _run_and_check(ctx, penalties, [history], vocab_size, np.zeros(num_rows, int))
