"""The checks of the sampler. They see only its tokens, so they suit fused and staged ones alike.

Sampling is Gumbel-max, and the contract fixes the noise of each random stream, which is a seed, a
position and a sample index. So a case can choose a stream in which a given token would win. That
shows which tokens a filter keeps, and the value of an edit or of the noise, without statistics.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from manyrail import sdk
from manyrail_conformance.cases.sampler.rows import (
    CLEAR_LEAD,
    min_p_keeping,
    seeded_row,
    sorted_probs,
    top_p_keeping,
)
from manyrail_conformance.cases.sampler.sampler_runner import SamplerRunner
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.case import Case
from manyrail_conformance.harness.context import CaseContext
from manyrail_conformance.oracle import sampling as oracle
from manyrail_conformance.oracle.sampling import LogitEdit, SamplingRow

_VOCAB_SIZES = (301, 4099, 151_936)  # the first two end in mid-vector, and in mid-word of a mask
_NUM_LIKELY_TOKENS = 24


def cases(_capabilities: sdk.Capabilities) -> Iterator[Case]:
    checks: dict[str, tuple[type[sdk.Op], Callable[..., None]]] = {
        "greedy": (sdk.DrawTokens, _greedy),
        "temperature": (sdk.DrawTokens, _temperature),
        "stream/noise": (sdk.DrawTokens, _noise),
        "masks": (sdk.EditLogits, _masks),
        "edits": (sdk.EditLogits, _edits),
        "top_k": (sdk.FilterLogits, _top_k),
        "top_p": (sdk.FilterLogits, _top_p),
        "min_p": (sdk.FilterLogits, _min_p),
        "filter_order": (sdk.FilterLogits, _filter_order),
        "filter_ties": (sdk.FilterLogits, _filter_ties),
        "wide_support": (sdk.FilterLogits, _wide_support),
        "no_token": (sdk.Sampler, _no_token),
        "independence": (sdk.Sampler, _independence),
    }
    for name, (contract, check) in checks.items():
        for vocab_size in _VOCAB_SIZES:
            yield Case(
                f"sampler/{name}/vocab{vocab_size}",
                partial(check, vocab_size=vocab_size),
                op=contract.name,
                quick=vocab_size < _VOCAB_SIZES[-1],
                mandatory=check is _noise,
            )
    yield Case("sampler/stream/known_answer", _known_answer, sdk.DrawTokens.name, mandatory=True)
    for varied in ("seed", "position", "sample_index"):
        check = partial(_distribution, varied=varied)
        yield Case(f"sampler/distribution/{varied}", check, sdk.DrawTokens.name)


def _long_tailed_row(ctx: CaseContext, vocab_size: int, temperature: float = 0.7) -> SamplingRow:
    """A few scattered tokens that fall gently in probability, over a tail with real mass."""
    logits = -math.log(vocab_size) - ctx.rng.random(vocab_size)
    inner_ids = 1 + ctx.rng.choice(vocab_size - 2, _NUM_LIKELY_TOKENS - 2, replace=False)
    likely_ids = ctx.rng.permutation([0, vocab_size - 1, *inner_ids])
    logits[likely_ids] = np.linspace(0, -1.5, _NUM_LIKELY_TOKENS)
    return seeded_row(ctx, logits * temperature + 3, temperature=temperature)


def _check_support(sampler: SamplerRunner, label: str, row: SamplingRow) -> None:
    """Samples each likely token in a stream where it wins if, and only if, the filters keep it."""
    logits = oracle.edited_logits(row)
    likely_ids = oracle.ranking(logits)[:_NUM_LIKELY_TOKENS]
    positions = row.position + np.arange(1024)[:, None]
    noise = oracle.gumbel_noise(likely_ids, row.seed, positions, row.sample_index)
    scores = logits[likely_ids] / row.temperature + noise  # [positions, likely tokens]
    lead_over_second = scores - np.sort(scores)[:, -2:-1]
    best_positions = positions[lead_over_second.argmax(0), 0].tolist()
    rows = [replace(row, position=position) for position in best_positions]
    sampler.sample_and_check(label, rows, shared_support=oracle.support(row))


def _greedy(ctx: CaseContext, vocab_size: int) -> None:
    """The highest logit wins, by one bit if need be, and the lowest id among equals."""
    rows = []
    for winner in (0, 7, 31, 32, vocab_size // 2, vocab_size - 2, vocab_size - 1):
        for top in np.array([-50, 9], np.float32):
            logits = top - 1 - ctx.rng.random(vocab_size, np.float32)
            just_below_top = np.nextafter(top, np.float32(-np.inf))
            logits[ctx.rng.integers(vocab_size, size=9)] = just_below_top
            tied_ids = ctx.rng.integers(winner, vocab_size, size=9)
            logits[[winner, *tied_ids]] = top
            rows.append(seeded_row(ctx, logits, temperature=0))
    rows.append(seeded_row(ctx, np.zeros(vocab_size), temperature=0, top_k=5, top_p=0.5))
    sampler = SamplerRunner(ctx)
    sampler.sample_and_check("all greedy", rows)
    random_row = replace(_long_tailed_row(ctx, vocab_size), top_k=3)
    sampler.sample_and_check("beside a random row", [random_row, *rows])


def _temperature(ctx: CaseContext, vocab_size: int) -> None:
    """Each row is sampled at its own temperature, however low, and however large its logits."""
    rows = []
    for temperature in (2.0**-16, 0.25, 0.5, 1.0, 2.0, 64.0):
        for offset in (0, 0, 20, -20):
            logits = 3 * ctx.rng.standard_normal(vocab_size) + offset
            rows.append(seeded_row(ctx, logits, temperature=temperature))
    rows.append(seeded_row(ctx, np.linspace(-3e4, 3e4, vocab_size), temperature=2.0**-16))
    SamplerRunner(ctx).sample_and_check("at random", rows)


def _known_answer(ctx: CaseContext) -> None:
    """In the stream of zeros, four equal tokens rank as Philox's published test vector has it."""
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    expected = np.argsort(words).tolist()
    rows = []
    for num_banned in range(4):  # each row bans the winners of those before it
        logits = np.zeros(4)
        logits[expected[:num_banned]] = -np.inf
        rows.append(SamplingRow(logits))
    actual = SamplerRunner(ctx).sample(rows)
    expect(actual == expected, f"the tokens rank as {actual}, not {expected}")


def _noise(ctx: CaseContext, vocab_size: int) -> None:
    """Two tokens whose logits all but cancel their noise: the winner flips where it should."""
    edge_seeds = [0, 1, 2**31, 2**32, 2**64 - 1]
    rows = []
    for index in range(12):
        row = seeded_row(ctx, np.full(vocab_size, -np.inf))
        if index < len(edge_seeds):
            row = replace(row, seed=edge_seeds[index])
        # The highest two of several, since the contract is exact only for noise that could win.
        token_ids = ctx.rng.choice(vocab_size, 8, replace=False)
        noise = oracle.gumbel_noise(token_ids, row.seed, row.position, row.sample_index)
        pair = noise.argsort()[-2:]
        for lead in (-CLEAR_LEAD, CLEAR_LEAD):
            logits = row.logits.copy()
            logits[token_ids[pair]] = [lead, 0] - noise[pair]
            rows.append(replace(row, logits=logits))
    SamplerRunner(ctx).sample_and_check("two tokens", rows)


def _distribution(ctx: CaseContext, varied: str) -> None:
    """Over consecutive streams, tokens are sampled as often as their probability says."""
    num_samples = 1536
    probs = np.linspace(1, 8, 12)
    probs /= probs.sum()
    row = seeded_row(ctx, np.log(probs) / 2, temperature=0.5, seed=7)
    rows = [replace(row, **{varied: value}) for value in range(num_samples)]  # type: ignore[arg-type]
    tokens = SamplerRunner(ctx).sample(rows)
    counts = np.array([tokens.count(token) for token in range(len(probs))])
    expected_counts = num_samples * probs
    chi_square = ((counts - expected_counts) ** 2 / expected_counts).sum()
    # With 11 degrees of freedom, a correct sampler exceeds 66 less than once in a billion runs.
    expect(chi_square < 66, f"the counts {counts.tolist()} have a chi-square of {chi_square:.0f}")


def _masks(ctx: CaseContext, vocab_size: int) -> None:
    """A mask allows exactly its own bits, in the rows that name it."""
    rows = []
    for token in (0, 1, 30, 31, 32, 63, 64, vocab_size - 2, vocab_size - 1):
        logits = ctx.rng.random(vocab_size)
        logits[token] = -5
        rows.append(seeded_row(ctx, logits, allowed=[token], temperature=token % 2))
        rows.append(seeded_row(ctx, logits))
        logits[token] = 50
        others = [other for other in range(token % 32, vocab_size, 3) if other != token]
        rows.append(seeded_row(ctx, logits, allowed=others, edits={token: LogitEdit(bias=100)}))
    SamplerRunner(ctx).sample_and_check("masked", rows)


def _edits(ctx: CaseContext, vocab_size: int) -> None:
    """Bias, repetition and penalty apply in that order, to logits of either sign."""
    edits = [
        LogitEdit(bias=1.5),
        LogitEdit(repetition=1.3),
        LogitEdit(penalty=0.7),
        LogitEdit(bias=-3, repetition=2, penalty=0.5),
        LogitEdit(bias=3, repetition=0.5, penalty=-1),
        LogitEdit(bias=-math.inf, repetition=1.5),
    ]
    rows = []
    for edit in edits:
        for logit in (2.0, -2.0):
            token, rival, *others = ctx.rng.choice(vocab_size, 9, replace=False).tolist()
            row_edits = dict.fromkeys(others, LogitEdit(repetition=1.1)) | {token: edit}
            for lead in (-CLEAR_LEAD, CLEAR_LEAD):
                logits = np.full(vocab_size, -40.0)
                logits[token] = logit
                logits[rival] = max(edit.apply(logit), -20) + lead
                rows.append(seeded_row(ctx, logits, temperature=0, edits=row_edits))
        rows.append(seeded_row(ctx, ctx.rng.random(vocab_size), temperature=0))
    SamplerRunner(ctx).sample_and_check("against a close rival", rows)


def _top_k(ctx: CaseContext, vocab_size: int) -> None:
    """Top-k keeps exactly the `k` likeliest tokens."""
    sampler = SamplerRunner(ctx)
    for top_k in (1, 2, 17, vocab_size - 1):
        _check_support(sampler, "top-k", replace(_long_tailed_row(ctx, vocab_size), top_k=top_k))


def _top_p(ctx: CaseContext, vocab_size: int) -> None:
    """Top-p keeps the fewest tokens that reach `p`, the one that crosses it included."""
    sampler = SamplerRunner(ctx)
    for num_kept, share_of_last in ((1, 1e-6), (2, 0.02), (9, 0.98), (20, 0.5)):
        row = _long_tailed_row(ctx, vocab_size)
        top_p = top_p_keeping(sorted_probs(row), num_kept, share_of_last)
        _check_support(sampler, f"top-p keeping {num_kept}", replace(row, top_p=top_p))


def _min_p(ctx: CaseContext, vocab_size: int) -> None:
    """Min-p keeps the tokens within a factor of the likeliest, after the temperature."""
    sampler = SamplerRunner(ctx)
    for num_kept, temperature in ((1, 1.0), (6, 0.5), (19, 2.0)):
        row = _long_tailed_row(ctx, vocab_size, temperature)
        min_p = min_p_keeping(sorted_probs(row), num_kept)
        _check_support(sampler, f"min-p keeping {num_kept}", replace(row, min_p=min_p))


def _filter_order(ctx: CaseContext, vocab_size: int) -> None:
    """Filters see the edited logits, and top-p counts only what min-p and top-k have left."""
    sampler = SamplerRunner(ctx)
    for num_kept_by_min_p, top_k in ((20, 12), (12, 20)):
        row = _long_tailed_row(ctx, vocab_size)
        row = replace(row, edits={int(row.logits.argmax()): LogitEdit(penalty=0.52)})
        probs = sorted_probs(row)
        min_p = min_p_keeping(probs, num_kept_by_min_p)
        top_p = top_p_keeping(probs[:12], 7)
        row = replace(row, min_p=min_p, top_k=top_k, top_p=top_p)
        _check_support(sampler, "all filters, keeping 7", row)


def _filter_ties(ctx: CaseContext, vocab_size: int) -> None:
    """Among equal tokens a filter keeps the lowest ids, and a bound that is met exactly counts."""
    logits = np.full(vocab_size, -np.inf)
    logits[ctx.rng.choice(vocab_size, 16, replace=False)] = 1.25
    row = seeded_row(ctx, logits)
    sampler = SamplerRunner(ctx)
    _check_support(sampler, "top-k within a tie", replace(row, top_k=5))
    _check_support(sampler, "top-k beyond the finite tokens", replace(row, top_k=20))
    _check_support(sampler, "top-p within a tie", replace(row, top_p=0.4))
    _check_support(sampler, "top-p met exactly", replace(row, top_p=0.5))
    _check_support(sampler, "min-p met exactly", replace(row, min_p=1.0))


def _wide_support(ctx: CaseContext, vocab_size: int) -> None:
    """Each filter can keep a large part of the vocabulary, and no more than it should."""
    logits = ctx.rng.permutation(np.linspace(0, -1, vocab_size))
    probs = sorted_probs(seeded_row(ctx, logits))
    num_kept = vocab_size // 2
    filters = {
        "top_k": num_kept,
        "min_p": min_p_keeping(probs, num_kept),
        "top_p": top_p_keeping(probs, num_kept),
    }
    sampler = SamplerRunner(ctx)
    for name, value in filters.items():
        rows = [seeded_row(ctx, logits, **{name: value}) for _ in range(12)]
        sampler.sample_and_check(f"keeping {num_kept}", rows, oracle.support(rows[0]))


def _no_token(ctx: CaseContext, vocab_size: int) -> None:
    """A row with NaN or +inf, or with nothing to choose, gives `NO_TOKEN`; the others go on."""
    bad_values = ((0, np.nan), (vocab_size - 1, np.nan), (70, np.inf), (slice(None), -np.inf))
    rows = []
    for params in ({"temperature": 0}, {}, {"top_k": 5, "top_p": 0.9}):
        for index, value in bad_values:
            logits = ctx.rng.random(vocab_size)
            logits[index] = value
            rows.append(seeded_row(ctx, logits, **params))
        finite = np.arange(vocab_size) % 7 * 1.0
        rows.append(seeded_row(ctx, finite, allowed=[], **params))
        rows.append(seeded_row(ctx, finite, allowed=[3], edits={3: LogitEdit(-math.inf)}, **params))
        rows.append(seeded_row(ctx, finite, allowed=[3], **params))
    SamplerRunner(ctx).sample_and_check("unusable rows", rows)


def _independence(ctx: CaseContext, vocab_size: int) -> None:
    """A row gives the same token alone, and at any place among rows with other settings."""
    rows = []
    for _ in range(4):
        row = _long_tailed_row(ctx, vocab_size)
        probs = sorted_probs(row)
        rows += [
            replace(row, temperature=0),
            replace(row, top_k=9),
            replace(row, top_p=top_p_keeping(probs, 15)),
            replace(row, min_p=min_p_keeping(probs, 11)),
            replace(row, edits={int(row.logits.argmin()): LogitEdit(bias=12)}),
            row,
        ]
    sampler = SamplerRunner(ctx)
    alone = [sampler.sample_and_check("alone", [row])[0] for row in rows]
    order = ctx.rng.permutation(len(rows)).tolist()
    batched = sampler.sample_and_check("in a batch", [rows[index] for index in order])
    if ctx.kernels_declare("invariant"):
        expected = [alone[index] for index in order]
        expect(batched == expected, "a near tie went another way in a batch")
