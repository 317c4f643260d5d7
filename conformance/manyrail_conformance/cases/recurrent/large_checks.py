"""The large checks of an op with a state cache. Each docstring describes its cases in reports."""

from manyrail.sdk import NO_STATE
from manyrail_conformance.cases.large_caches import (
    NUM_FAR_ROWS,
    FarRows,
    check_replays,
    fit_lengths,
    sample_indices,
)
from manyrail_conformance.cases.recurrent.config import StateConfig
from manyrail_conformance.cases.recurrent.state_cache import StatesUnderTest
from manyrail_conformance.harness.context import CaseContext

_NUM_SPARE_BLOCKS = 4


def _fit(ctx: CaseContext, lengths: list[int]) -> list[int]:
    return [new for _, new in fit_lengths(ctx, [(0, length) for length in lengths])]


def _make_cache(ctx: CaseContext, config: StateConfig, num_blocks: int) -> StatesUnderTest:
    return StatesUnderTest(ctx, config, range(num_blocks + _NUM_SPARE_BLOCKS))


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
        checked = set(sample_indices(ctx, len(lengths), num_random=12).tolist())
        chunks = []
        for index, (length, block) in enumerate(zip(lengths, blocks, strict=False)):
            chunk = cache.chunk(length, NO_STATE if index % 10 == 4 else block, {-1: block})
            chunks.append(chunk if index in checked else chunk._replace(excerpts=()))
        cache.run(chunks)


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
