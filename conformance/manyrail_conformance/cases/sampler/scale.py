"""The sampler with the largest vocabularies, the busiest steps and the longest generations.

A large step is made of copies of a few distinct rows, so the oracle's work stays small.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, product

import numpy as np
import torch
from torch import Tensor

from manyrail import sdk
from manyrail_conformance.cases.ops.scale.sizes import (
    edge_indices,
    require_huge_copy,
    require_own_kernel,
    skip_host_reference,
)
from manyrail_conformance.cases.sampler.rows import (
    CLEAR_LEAD,
    min_p_keeping,
    seeded_row,
    sorted_probs,
    top_p_keeping,
)
from manyrail_conformance.cases.sampler.sampler_runner import (
    SamplerRunner,
    expect_tokens,
    host_logits,
)
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.harness.leaks import expect_no_leak
from manyrail_conformance.harness.memory import device_zeros
from manyrail_conformance.oracle import sampling as oracle
from manyrail_conformance.oracle.sampling import LogitEdit, SamplingRow

_CONTRACTS = (sdk.Sampler, sdk.EditLogits, sdk.FilterLogits, sdk.DrawTokens)
_VOCAB_SIZE = 270_001
_NUM_RIVALS = 64
_NUM_CALLS = 1100
_LONG_STAY = 520
_MASS_SLACK = 1e-3  # the share of a nucleus's tokens that rounding may move across its edge


def cases(_capabilities: sdk.Capabilities) -> Iterator[Case]:
    quick: dict[str, tuple[type[sdk.Op], Callable[[CaseContext], None]]] = {
        "high_ids": (sdk.Sampler, _high_ids),
        "extreme_noise": (sdk.DrawTokens, _extreme_noise),
        "late_streams": (sdk.DrawTokens, _late_streams),
        "large_supports": (sdk.FilterLogits, _large_supports),
        "long_history": (sdk.EditLogits, _long_history),
        "many_edits": (sdk.EditLogits, _many_edits),
        "rows/66000x40": (sdk.Sampler, partial(_many_rows, num_rows=66_000, vocab_size=40)),
        "changing_steps": (sdk.Sampler, _changing_steps),
        "repeats": (sdk.Sampler, _repeats),
    }
    slow: dict[str, tuple[type[sdk.Op], Callable[[CaseContext], None]]] = {
        "rows/1030x4100": (sdk.Sampler, partial(_many_rows, num_rows=1030, vocab_size=4100)),
        "busy_server/draws": (sdk.DrawTokens, partial(_busy_server, filtered=False)),
        "busy_server/filters": (sdk.FilterLogits, partial(_busy_server, filtered=True)),
        "handovers": (sdk.Sampler, _handovers),
        "gigabytes": (sdk.Sampler, _gigabytes),
    }
    for name, (contract, check) in (quick | slow).items():
        yield Case(f"sampler/scale/{name}", check, contract.name, quick=name in quick, large=True)


def _noise_of(row: SamplingRow) -> np.ndarray:
    return oracle.gumbel_noise(np.arange(len(row.logits)), row.seed, row.position, row.sample_index)


def _mixed_rows(ctx: CaseContext, descending: np.ndarray, count: int) -> list[SamplingRow]:
    """Rows with every kind of setting, each of which changes the likely winners."""
    vocab_size = len(descending)
    rows = []
    for index in range(count):
        logits = ctx.rng.permutation(descending)
        row = seeded_row(ctx, logits, temperature=(0, 0.5, 1, 2, 1.5)[index % 5])
        if index % 3:
            row = replace(row, allowed=ctx.rng.permutation(vocab_size)[: vocab_size // 2].tolist())
        if index % 2:
            likeliest = oracle.ranking(oracle.edited_logits(row))[:3].tolist()
            row = replace(row, edits=dict.fromkeys(likeliest, LogitEdit(-1, 1.5, 2)))
        if row.temperature:
            probs = sorted_probs(row)
            filters = [{}, {"top_k": 4}, {"min_p": min_p_keeping(probs, 5)}]
            filters.append({"top_p": top_p_keeping(probs, 6)})
            row = replace(row, **filters[index // 2 % 4])  # type: ignore[arg-type]
        rows.append(row)
    return rows


def _high_ids(ctx: CaseContext) -> None:
    """A token past each power of two can win: outright, by a mask, or by a bias."""
    vocab_size = ctx.fit("vocab_size", _VOCAB_SIZE)
    noise = ctx.rng.random(vocab_size)
    rows = []
    for token in {min(id_, vocab_size - 1) for id_ in (2**16 + 1, 2**17 + 1, _VOCAB_SIZE)}:
        logits = noise.copy()
        logits[[token, -1]] = 2
        rows.append(seeded_row(ctx, logits, temperature=0))
        rows.append(seeded_row(ctx, noise, temperature=0, allowed=[token]))
        rows.append(seeded_row(ctx, noise, temperature=0, edits={token: LogitEdit(bias=2)}))
    logits = noise.copy()
    logits[-1] = np.nan
    rows.append(seeded_row(ctx, logits, temperature=0))
    SamplerRunner(ctx).sample_and_check("greedy", rows)


def _extreme_noise(ctx: CaseContext) -> None:
    """The luckiest token of a large vocabulary, however unlikely, wins just where it should."""
    vocab_size = ctx.fit("vocab_size", _VOCAB_SIZE)
    rows = []
    for _ in range(2):
        row = seeded_row(ctx, np.full(vocab_size, -np.inf))
        noise = _noise_of(row)
        last_ids = np.arange(vocab_size - 8, vocab_size)
        pair = [noise[:-8].argmax(), last_ids[noise[last_ids].argmax()]]
        for lead in (-CLEAR_LEAD, CLEAR_LEAD):
            logits = row.logits.copy()
            logits[pair] = [lead, 0] - noise[pair]
            rows.append(replace(row, logits=logits))
    SamplerRunner(ctx).sample_and_check("two tokens", rows)


def _late_streams(ctx: CaseContext) -> None:
    """Every bit of a stream's seed, position and sample index counts."""
    flat = partial(seeded_row, ctx, np.zeros(301))
    rows = [flat(seed=2**bit + 1) for bit in range(64)]
    rows += [flat(position=2**bit + 1) for bit in range(31)]
    rows += [flat(sample_index=2**bit + 1) for bit in range(31)]
    rows.append(flat(position=2**31 - 1, sample_index=2**31 - 1))
    SamplerRunner(ctx).sample_and_check("at random", rows)


def _large_supports(ctx: CaseContext) -> None:
    """A filter that keeps thousands of tokens, or nearly all, keeps its last and drops the next."""
    vocab_size = ctx.fit("vocab_size", _VOCAB_SIZE)
    flat = seeded_row(ctx, np.zeros(vocab_size))
    luckiest_first = oracle.ranking(_noise_of(flat))
    rivals = luckiest_first[2:_NUM_RIVALS]
    others = ctx.rng.permutation(luckiest_first[_NUM_RIVALS:])
    descending = np.linspace(0, -0.25, vocab_size, dtype=np.float32)

    def row_keeping(num_kept: int, slack: int) -> SamplingRow:
        """The luckiest token is just outside the support, and the second luckiest just inside."""
        order = np.insert(others, num_kept - 1 - slack, luckiest_first[1])
        order = np.insert(order, num_kept + slack, luckiest_first[0])
        logits = np.empty_like(descending)
        logits[np.concatenate([order, rivals])] = descending
        return replace(flat, logits=logits)

    few = vocab_size // 100
    most = vocab_size * 99 // 100
    slack = int(_MASS_SLACK * most)
    probs = sorted_probs(replace(flat, logits=descending))
    rows = [replace(row_keeping(top_k, 0), top_k=top_k) for top_k in (few, most)]
    rows.append(replace(row_keeping(most, slack), top_p=top_p_keeping(probs, most)))
    rows.append(replace(row_keeping(most, slack), min_p=min_p_keeping(probs, most)))
    # In one long tie, the lowest ids are kept.
    luckiest = int(luckiest_first[0])
    rows += [replace(flat, top_k=(luckiest + extra) % vocab_size) for extra in (0, 1)]
    SamplerRunner(ctx).sample_and_check("at the edge of the support", rows)


def _penalized_row(ctx: CaseContext, vocab_size: int, num_edits: int) -> SamplingRow:
    """Any edit that is lost changes the winner, as does a clamped penalty."""
    logits = ctx.rng.random(vocab_size)
    token_ids = ctx.rng.permutation(vocab_size)[:num_edits]
    logits[token_ids] = 2
    kinds = [LogitEdit(bias=-3), LogitEdit(repetition=4), LogitEdit(penalty=3)]
    edits = dict(zip(token_ids.tolist(), cycle(kinds)))
    logits[token_ids[0]] = 2e5
    edits[int(token_ids[0])] = LogitEdit(penalty=3e5)
    return seeded_row(ctx, logits, temperature=0, edits=edits)


def _long_history(ctx: CaseContext) -> None:
    """Every edit counts in a row that has more than 65,536 of them."""
    vocab_size = ctx.fit("vocab_size", 70_000)
    row = _penalized_row(ctx, vocab_size, ctx.fit("num_edits", vocab_size * 19 // 20))
    SamplerRunner(ctx).sample_and_check("penalized", [row])


def _many_edits(ctx: CaseContext) -> None:
    """Every edit counts in a step that has over a million of them."""
    sampler = SamplerRunner(ctx)
    num_rows = len(sampler.pick(1, 1030))
    edits_per_row = max(1, ctx.fit("num_edits", 1030 * num_rows) // num_rows)
    rows = [_penalized_row(ctx, 2100, edits_per_row) for _ in range(7)]
    sampler.sample_and_check_copies("penalized", rows, num_rows)


def _many_rows(ctx: CaseContext, num_rows: int, vocab_size: int) -> None:
    """Each row of a large step is sampled by its own settings, mask, edits and stream."""
    sampler = SamplerRunner(ctx)
    rows = _mixed_rows(ctx, np.linspace(0, -3, vocab_size), 41)
    for count in (3, min(num_rows, ctx.fit("num_edits", 3 * num_rows) // 3), 5):
        sampler.sample_and_check_copies(f"about {count} rows", rows, count)


def _busy_server(ctx: CaseContext, filtered: bool) -> None:
    """Rows past 2^24 logits of a real vocabulary have their own noise, masks, edits and filters."""
    skip_host_reference(ctx, *_CONTRACTS)
    vocab_size = ctx.fit("vocab_size", 151_936)
    # A few tokens stand out, so that rounding cannot move the edge of a filter.
    descending = np.interp(np.arange(vocab_size), [0, 99, 100], [0, -3, -10])
    rows = _mixed_rows(ctx, descending, 7)
    if not filtered:
        rows = [replace(row, top_k=0, top_p=1, min_p=0) for row in rows]
    SamplerRunner(ctx).sample_and_check_copies("a busy step", rows, 124)


def _gigabytes(ctx: CaseContext) -> None:
    """The last rows of a step's logits lie beyond 2 GiB."""
    require_own_kernel(ctx, *_CONTRACTS)
    sampler = SamplerRunner(ctx)
    vocab_size = ctx.fit("vocab_size", _VOCAB_SIZE)
    num_rows = len(sampler.pick(1, 1992))
    require_huge_copy(ctx, num_rows * vocab_size, torch.float32.itemsize)
    # In most rows all tokens tie. In these, a token leads, and every other one's edit bans it.
    marked_rows = edge_indices(num_rows)
    leaders = ctx.rng.integers(2, vocab_size, size=len(marked_rows)).tolist()
    plain = SamplingRow(np.zeros(1), temperature=0)
    rows = [plain] * num_rows
    logits = device_zeros(ctx, (num_rows, vocab_size), torch.float32)
    expected = torch.zeros(num_rows, dtype=ctx.index_dtype)
    for index, (row, leader) in enumerate(zip(marked_rows[::-1], leaders, strict=True)):
        logits[row, leader - 1].fill_(1)
        logits[row, leader].fill_(2)
        expected[row] = leader - index % 2
        if index % 2:
            rows[row] = replace(plain, edits={leader: LogitEdit(-np.inf)})
    tokens = sampler.run(logits, sampler.build_batch(rows, np.arange(num_rows)))
    ctx.expect_equal("tokens", torch.from_numpy(sampler.to_host(tokens, num_rows)), expected)


class _Step:
    """A batch on the device, and the tokens that each of its runs returned."""

    def __init__(
        self,
        ctx: CaseContext,
        sampler: SamplerRunner,
        rows: Sequence[SamplingRow],
        picks: np.ndarray,
    ) -> None:
        self.sampler = sampler
        self._rows = rows
        self._picks = picks
        self.logits = ctx.to_device(host_logits(rows, self._picks))
        self.batch = sampler.build_batch(rows, self._picks)
        self.results: list[Tensor] = []

    def run(self) -> None:
        self.results.append(self.sampler.run(self.logits, self.batch))

    def tensors(self) -> list[Tensor]:
        batch = self.batch
        settings = (batch.temperature, batch.min_p, batch.top_k, batch.top_p, batch.streams)
        return [self.logits, *settings, *(batch.masks or ()), *(batch.edits or ())]

    def check(self, label: str) -> None:
        picks = np.tile(self._picks, len(self.results))
        tokens = self.sampler.to_host(torch.cat(self.results), len(picks))
        expect_tokens(label, self._rows, picks, tokens)


def _changing_steps(ctx: CaseContext) -> None:
    """Two samplers take turns at steps of changing shapes. No call changes an earlier result."""
    samplers = [SamplerRunner(ctx), SamplerRunner(ctx)]
    pools = [_mixed_rows(ctx, np.linspace(0, -3, vocab_size), 13) for vocab_size in (40, 70)]
    steps = [
        _Step(ctx, sampler, rows, sampler.pick(len(rows), count))
        for sampler, rows, count in product(samplers, pools, (1, 1, 1, 2, 5, 5, 33))
    ]
    for index in ctx.rng.permutation(6 * len(steps)) % len(steps):
        steps[index].run()
    for step in steps:
        step.check("results that were kept during later calls")


def _handovers(ctx: CaseContext) -> None:
    """A finished request's mask, edits and filters never come back to the row that it left."""
    sampler = SamplerRunner(ctx)
    logits = np.linspace(0, -1, 40)
    # Any one of these settings would give a later request another token.
    finished = seeded_row(ctx, logits, temperature=0.01, top_k=1, top_p=0.01, min_p=1)
    finished = replace(finished, allowed=[39], edits={39: LogitEdit(bias=50)})
    greedy = seeded_row(ctx, logits, temperature=0)
    drawn = seeded_row(ctx, logits)
    while oracle.gumbel_scores(drawn).argmax() in (0, 39):
        drawn = seeded_row(ctx, logits)
    each_setting = [
        drawn,
        greedy,
        replace(drawn, allowed=range(39)),
        replace(drawn, edits={0: LogitEdit(penalty=1)}),
        replace(drawn, top_k=39),
        replace(drawn, top_p=0.99),
        replace(drawn, min_p=0.01),
    ]
    places = np.arange(len(sampler.pick(1, len(each_setting))))
    # A step in which no row has a setting may take another path than one in which some do.
    for successors in ([greedy], each_setting):
        before = _Step(ctx, sampler, [finished], np.zeros_like(places))
        after = _Step(ctx, sampler, successors, places % len(successors))
        for step in (before, *[after] * _LONG_STAY, before):
            step.run()
        after.check(f"{_LONG_STAY} calls after rows changed hands")
        before.check("when rows changed hands again")


def _repeats(ctx: CaseContext) -> None:
    """In a long decode, the same tensors hold other values in each call. No call leaks memory."""
    sampler = SamplerRunner(ctx)
    rows = [
        replace(row, temperature=1, top_k=9, allowed=range(index % 3, 40, 3))
        for index, row in enumerate(_penalized_row(ctx, 40, 5) for _ in range(13))
    ]
    buffers, *steps = [_Step(ctx, sampler, rows, sampler.pick(len(rows), 2)) for _ in range(8)]
    for index in ctx.rng.integers(len(steps), size=_NUM_CALLS):
        for buffer, values in zip(buffers.tensors(), steps[index].tensors(), strict=True):
            buffer.copy_(values)
        steps[index].results.append(sampler.run(buffers.logits, buffers.batch).clone())
    for step in steps:
        step.check(f"{_NUM_CALLS} calls on the same buffers")

    def run_new_step() -> None:
        _Step(ctx, sampler, rows, sampler.pick(len(rows), 33)).run()

    expect_no_leak(ctx, run_new_step)
