"""The large checks of an op with a state cache. Each docstring describes its cases in reports."""

from collections.abc import Sequence

import torch

from manyrail.sdk import NO_STATE
from manyrail_conformance.cases.large_caches import (
    NUM_FAR_ROWS,
    FarRows,
    check_replays,
    fit_lengths,
    sample_indices,
)
from manyrail_conformance.cases.recurrent.config import StateConfig
from manyrail_conformance.cases.recurrent.state_cache import Chunk, StatesUnderTest
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext

_NUM_SPARE_BLOCKS = 4
_DRAFT_LENGTH = 5


def _fit(ctx: CaseContext, lengths: list[int]) -> list[int]:
    return [new for _, new in fit_lengths(ctx, [(0, length) for length in lengths])]


def _make_cache(ctx: CaseContext, config: StateConfig, num_blocks: int) -> StatesUnderTest:
    return StatesUnderTest(ctx, config, range(num_blocks + _NUM_SPARE_BLOCKS))


def _run_busy(ctx: CaseContext, cache: StatesUnderTest, chunks: Sequence[Chunk]) -> None:
    """The oracle checks a sample of the sequences. Every target must at least have changed."""
    checked = set(sample_indices(ctx, len(chunks), num_random=12).tolist())
    before = {block: cache.expected[block] for x in chunks for block in x.targets.values()}
    cache.run([x if i in checked else x._replace(excerpts=()) for i, x in enumerate(chunks)])
    for block, state in before.items():
        expect(not torch.equal(cache.expected[block], state), f"block {block} was not written")


def check_extent(ctx: CaseContext, config: StateConfig) -> None:
    """More layers, heads or features than any model has."""
    cache = StatesUnderTest(ctx, config, range(4))
    cache.run([cache.in_place(1), cache.prefill(2)])


def check_busy(ctx: CaseContext, config: StateConfig, num_seqs: int) -> None:
    """Over a thousand sequences share a step: decodes alone, and then with prefills among them."""
    num_seqs = min(num_seqs, ctx.fit("num_state_slots", 2**31) - _NUM_SPARE_BLOCKS)
    cache = _make_cache(ctx, config, num_seqs)
    blocks = cache.new_states(num_seqs)
    for longest in (1, 3):
        lengths = _fit(ctx, [longest if index % 5 == 4 else 1 for index in range(num_seqs)])
        chunks = [
            cache.chunk(length, NO_STATE if index % 10 == 4 else block, {-1: block})
            for index, (length, block) in enumerate(zip(lengths, blocks, strict=False))
        ]
        _run_busy(ctx, cache, chunks)


def check_busy_targets(ctx: CaseContext, config: StateConfig, num_seqs: int) -> None:
    """Hundreds of sequences store each token of a draft, fork from those, and take snapshots."""
    max_seqs = (ctx.fit("num_state_slots", 2**31) - _NUM_SPARE_BLOCKS) // _DRAFT_LENGTH
    num_seqs = max(1, min(num_seqs, max_seqs))
    cache = _make_cache(ctx, config, num_seqs * _DRAFT_LENGTH)
    owned = [[cache.new_block() for _ in range(_DRAFT_LENGTH)] for _ in range(num_seqs)]
    cache.write(dict(zip((x[-1] for x in owned), cache.random_state(num_seqs), strict=True)))

    drafts = [
        cache.chunk(length, blocks[-1], dict(enumerate(blocks[-length:])))
        for length, blocks in zip(_fit(ctx, [_DRAFT_LENGTH] * num_seqs), owned, strict=False)
    ]
    _run_busy(ctx, cache, drafts)

    # Two sequences go on from each draft's first token, and some store nothing.
    forks = [
        cache.chunk(1, draft.targets[0], {0: target} if ctx.rng.integers(8) else {})
        for draft, blocks in zip(drafts, owned, strict=False)
        for target in [block for block in blocks if block != draft.targets[0]][:2]
    ]
    _run_busy(ctx, cache, forks[: len(_fit(ctx, [1] * len(forks)))])

    # Prefills store only a state from their middle, and the last one stores all of its states.
    *lengths, longest = _fit(ctx, [*[2] * (num_seqs - 1), num_seqs])
    prefills = [
        cache.chunk(length, NO_STATE, {0: blocks[0]})
        for length, blocks in zip(lengths, owned, strict=False)
    ]
    snapshots = {index: blocks[1] for index, blocks in enumerate(owned[:longest])}
    last = cache.chunk(longest, NO_STATE, snapshots)
    last = cache.sampled(last, sample_indices(ctx, longest, num_random=2).tolist())
    _run_busy(ctx, cache, [*prefills, last])


def check_long_chunk(ctx: CaseContext, config: StateConfig, num_tokens: int) -> None:
    """One sequence has tens of thousands of tokens in a step, and a decode follows it."""
    cache = _make_cache(ctx, config, 3)
    length, *others = _fit(ctx, [num_tokens, 1])
    # Just past where a state that is carried in parts would be lost.
    powers = [2**exponent for exponent in range(11, 16) if 2**exponent < length]
    tokens = {*sample_indices(ctx, length, num_random=3).tolist(), *powers}
    long = cache.sampled(cache.in_place(length), tokens)
    cache.run([long, *map(cache.in_place, others)])


def check_far_rows(ctx: CaseContext, config: StateConfig) -> None:
    """The last tokens' inputs lie more than 2**31 elements after the first's."""
    cache = _make_cache(ctx, config, 3)
    cache.make_input = FarRows
    *others, last = map(cache.in_place, _fit(ctx, [NUM_FAR_ROWS, 3]))
    cache.run([*(chunk._replace(excerpts=()) for chunk in others), last])


def check_many_blocks(ctx: CaseContext, config: StateConfig, num_blocks: int) -> None:
    """Over a thousand blocks are imported, copied and exported in one call each."""
    num_sources = 16
    cache = _make_cache(ctx, config, num_sources + num_blocks)
    sources = ctx.rng.choice(cache.new_states(num_sources), num_blocks).tolist()
    targets = [cache.new_block() for _ in sources]
    cache.kernel.copy_blocks(sources, targets)
    cache.expected |= zip(targets, [cache.expected[source] for source in sources], strict=True)
    cache.check_contents("after a copy")


def check_serving(ctx: CaseContext, config: StateConfig, num_replays: int) -> None:
    """Nothing goes stale or leaks over many steps, whose lengths, sources and targets change."""
    cache = _make_cache(ctx, config, 24)
    replays = []
    for lengths in ([1, 1], [1, 1], [1, 2], [2, 1], [1], [3, 1, 1]):
        chunks = [
            cache.chunk(length, cache.new_state(), {-1: cache.new_block()})
            for length in _fit(ctx, lengths)
        ]
        cache.run(chunks)
        replays.append(cache.replay(chunks))
    check_replays(ctx, replays, num_replays)
    cache.run([cache.in_place(1, chunks[0].last_target)])
