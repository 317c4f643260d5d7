"""The large checks of an op with a paged cache. Each docstring describes its cases in reports."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from manyrail_conformance.cases.attention.clusters import LAYOUTS, ClusteredHaystack
from manyrail_conformance.cases.attention.config import CacheConfig
from manyrail_conformance.cases.attention.handovers import HandoverHaystack
from manyrail_conformance.cases.attention.haystack import FlatHaystack, Haystack
from manyrail_conformance.cases.attention.paged_cache import Lengths
from manyrail_conformance.cases.large_caches import (
    NUM_FAR_ROWS,
    FarRows,
    check_replays,
    fit_lengths,
)
from manyrail_conformance.harness.context import CaseContext

_SHORT = [(70, 1), (300, 5), (0, 19), (33, 1)]
_FLAT_CONTEXT = 2**17  # a power of two, so that its reciprocal is exact in any dtype
_NUM_REPLAYED_STEPS = 6


def _fit_window(ctx: CaseContext, config: CacheConfig) -> CacheConfig:
    window = config.spec().sliding_window
    changes: dict[str, Any] = {"window": ctx.fit("window", window)} if window else {}
    return replace(config, **changes)


def check_large_steps(ctx: CaseContext, config: CacheConfig, steps: Sequence[Lengths]) -> None:
    """Sampled queries find needles among a step's many keys, tokens, sequences, heads or layers."""
    steps = [fit_lengths(ctx, lengths) for lengths in steps]
    haystack = Haystack(ctx, _fit_window(ctx, config), steps)
    for lengths in steps:
        haystack.run(lengths)
    haystack.contents.check("the cache after the steps")


def check_flat(ctx: CaseContext, config: CacheConfig) -> None:
    """Each of more keys than float16 can count adds its equal share."""
    context = 2 ** (ctx.fit("context", _FLAT_CONTEXT).bit_length() - 1)
    lengths = [(context - 1, 1)]
    FlatHaystack(ctx, config, [lengths]).run(lengths)


def check_long_prefix(ctx: CaseContext, config: CacheConfig, lengths: Lengths) -> None:
    """Hundreds of sequences share thousands of tokens, and then diverge."""
    lengths = fit_lengths(ctx, lengths)
    shared_tokens = min(num_cached for num_cached, _ in lengths)
    Haystack(ctx, config, [lengths]).run(lengths, shared_tokens)


def check_offsets(ctx: CaseContext, config: CacheConfig, layer_bytes: int) -> None:
    """Steps and transfers reach blocks so far into the cache that narrow integers cannot."""
    lengths = fit_lengths(ctx, _SHORT)
    haystack = Haystack(ctx, config, [lengths], layer_bytes)
    _move_needles(ctx, haystack)
    haystack.run(lengths)
    haystack.contents.check("the cache after a copy, an import and a step")


def check_far_rows(ctx: CaseContext, config: CacheConfig) -> None:
    """The last tokens' inputs lie more than 2**31 elements after the first's."""
    lengths = fit_lengths(ctx, [(9, NUM_FAR_ROWS // 10)] * 10)
    haystack = Haystack(ctx, config, [lengths])
    haystack.runner.make_input = FarRows
    haystack.run(lengths)
    haystack.contents.check("the cache after a step")


def check_many_blocks(ctx: CaseContext, config: CacheConfig, num_blocks: int) -> None:
    """Thousands of blocks are imported, copied and exported in one call each."""
    num_blocks = min(num_blocks, ctx.fit("num_blocks", 4 * num_blocks) // 4)
    num_sources = num_blocks // 8  # so that they recur
    haystack = Haystack(ctx, config, [[(0, 1)]], num_kept=num_sources + num_blocks)
    blocks = ctx.rng.permutation(haystack.written_blocks)
    sources = ctx.rng.choice(blocks[:num_sources], num_blocks)
    haystack.contents.copy(sources.tolist(), blocks[num_sources:].tolist())
    haystack.contents.check("the cache after a copy")


def check_serving(ctx: CaseContext, config: CacheConfig, num_steps: int, num_replays: int) -> None:
    """Nothing goes stale or leaks over many steps, as batches grow and shrink and blocks move."""
    steps = [fit_lengths(ctx, lengths) for lengths in _changing_steps(ctx, num_steps)]
    haystack = Haystack(ctx, config, steps, num_kept=_NUM_REPLAYED_STEPS)
    for lengths in steps[:-_NUM_REPLAYED_STEPS]:
        haystack.run(lengths)
        _move_needles(ctx, haystack)
    replays = [haystack.replay(haystack.run(lengths)) for lengths in steps[-_NUM_REPLAYED_STEPS:]]
    check_replays(ctx, replays, num_replays)
    haystack.contents.check("the cache after the steps")


def check_handovers(ctx: CaseContext, config: CacheConfig, lengths: Lengths) -> None:
    """Long block tables pass to sequences with their prefix, change in part, move or shrink."""
    HandoverHaystack(ctx, _fit_window(ctx, config), fit_lengths(ctx, lengths)).run_handovers()


def check_clusters(ctx: CaseContext, config: CacheConfig, lengths: Lengths) -> None:
    """A query's best keys all lie together, at either end or between, or at a regular stride."""
    lengths = fit_lengths(ctx, lengths)
    haystack = ClusteredHaystack(ctx, config, lengths)
    for layout in LAYOUTS:
        haystack.layout = layout
        haystack.run(lengths)


def check_long_capture(ctx: CaseContext, config: CacheConfig) -> None:
    """Declared capturable: a graph recorded on short sequences serves long ones, and many."""
    capture = ctx.require_capture()
    bucket = ctx.capabilities.token_buckets[-1]
    decodes = [(7 * index % 90, 1) for index in range(bucket)]
    steps: list[Lengths] = [[(3, 1)], [(2**17 + 40, 1)], [(5, 1)], [(0, bucket)], decodes]
    steps += [[*decodes[1:], (2**15 + 40, 1)], [(2**11, bucket)]]
    steps = [fit_lengths(ctx, lengths) for lengths in steps]
    haystack = Haystack(ctx, config, steps)
    ctx.require_declared("capturable")
    haystack.runner.capture = capture
    haystack.runner.padded = True
    for lengths in steps:
        haystack.run(lengths)


def check_large_invariance(ctx: CaseContext, config: CacheConfig, lengths: Lengths) -> None:
    """Declared invariant: a long sequence has the same bits in a crowd and decoded alone."""
    lengths = fit_lengths(ctx, lengths)
    haystack = Haystack(ctx, config, [lengths])
    ctx.require_declared("invariant")
    crowded = haystack.run(lengths)
    alone = haystack.runner.run(haystack.runner.prepare(crowded.inputs.last_decode()))
    ctx.expect_equal("the step's last token", crowded.output[:, -1:], alone)


def _move_needles(ctx: CaseContext, haystack: Haystack) -> None:
    """Replaces a quarter of the needles by a copy, and another quarter by an import."""
    count = len(haystack.needle_blocks) // 4
    blocks = ctx.rng.permutation(haystack.needle_blocks)[: 4 * count].reshape(4, count).tolist()
    haystack.contents.copy(blocks[0], blocks[1])
    haystack.contents[blocks[3]] = haystack.contents[blocks[2]]
    haystack.contents.upload(blocks[3])


def _changing_steps(ctx: CaseContext, num_steps: int) -> Iterator[Lengths]:
    """Steps that a kernel could mistake for the one before, though their blocks always differ."""
    rng = ctx.rng
    lengths: Lengths = []
    for step in range(num_steps):
        match step % 6:
            case 0:  # scratch space grows
                crowd = [(int(cached), 1) for cached in rng.integers(300, size=rng.integers(3))]
                lengths = [(int(rng.integers(1100, 1800)), int(rng.integers(1, 9))), *crowd]
            case 1:  # the same shapes, if there are several sequences
                lengths = lengths[::-1]
            case 2:  # and shrinks
                lengths = [(int(cached), 1) for cached in rng.integers(200, size=2)]
            case 3:  # the same lengths
                pass
            case 4:  # the next decodes
                lengths = [(cached + new, 1) for cached, new in lengths]
            case 5:  # the same contexts, with other queries
                lengths = [(0, 3), (max(lengths[1][0] - 1, 0), 2)]
        yield lengths
