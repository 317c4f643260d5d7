"""The checks of an op with a paged cache. Each docstring describes its cases in reports."""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from manyrail_conformance.cases.attention.config import CacheConfig
from manyrail_conformance.cases.attention.paged_cache import CacheUnderTest, Lengths, make_step
from manyrail_conformance.cases.attention.sequences import Chunk
from manyrail_conformance.harness.assertions import NotDeclared, expect
from manyrail_conformance.harness.context import CaseContext


def _check_one_step(ctx: CaseContext, config: CacheConfig, lengths: Lengths | None = None) -> None:
    cache, chunks = make_step(ctx, config, lengths)
    cache.run_and_check(chunks)


def _first_and_last_written(config: CacheConfig, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Views of the keys and the values, or of what another op caches in their place."""
    cached = chunk.span_ends(config.tokens_per_entry)
    return chunk.written[0][:, cached], chunk.written[-1][:, cached]


def check_lengths(ctx: CaseContext, config: CacheConfig, lengths: Lengths) -> None:
    """Sequences that end just before, at and just after the edge of a block or a tile."""
    _check_one_step(ctx, config, lengths)


def check_mixed(ctx: CaseContext, config: CacheConfig, lengths: Lengths | None = None) -> None:
    """Prefills, later chunks and decodes share one step, over scattered blocks."""
    _check_one_step(ctx, config, lengths)


def check_heads(ctx: CaseContext, config: CacheConfig) -> None:
    """Each group of query heads reads its own KV head."""
    _check_one_step(ctx, config)


def check_window(ctx: CaseContext, config: CacheConfig) -> None:
    """A query sees exactly the keys in its sliding window."""
    edge = min(config.spec().sliding_window or 0, 200)
    lengths = [(0, edge + 20), (edge, 1), (edge - 1, 1), (edge + 300, 1), (140, 40)]
    lengths += [(edge - 1, 2), (edge + 1, 128)]  # the last query misses one key of a tile
    _check_one_step(ctx, config, lengths)


def check_soft_cap(ctx: CaseContext, config: CacheConfig) -> None:
    """Scores are capped after they are scaled, and before they are masked."""
    _check_one_step(ctx, config)


def check_scale(ctx: CaseContext, config: CacheConfig) -> None:
    """The spec's scale is used, and scores beyond the range of `exp` do not overflow."""
    _check_one_step(ctx, config)


def check_declared(ctx: CaseContext, config: CacheConfig) -> None:
    """A head size, a block size and a cache dtype that the platform declares work together."""
    _check_one_step(ctx, config)


def check_sizes(ctx: CaseContext, config: CacheConfig, lengths: Lengths | None = None) -> None:
    """The sizes of a real model, or ones that no vector width or tile divides."""
    _check_one_step(ctx, config, lengths)


def check_spans(ctx: CaseContext, config: CacheConfig) -> None:
    """A span's last token writes its entry, in its own block, and no earlier token sees it."""
    span = config.tokens_per_entry
    lengths = [(0, 2 * span + 1), (0, span - 1), (3 * span - 2, 1), (3 * span - 1, 1)]
    cache, chunks = make_step(ctx, config, [*lengths, (7 * span - 2, 60)], poisoned=True)
    cache.run_and_check(chunks)
    cache.expected.check("the cache after a step")


def check_prior(ctx: CaseContext, config: CacheConfig) -> None:
    """A prior counts as one more entry, even if its score is beyond the range of `exp`."""
    _check_one_step(ctx, config)


def check_ties(ctx: CaseContext, config: CacheConfig) -> None:
    """Of choices with exactly the same score, an indexer takes the earliest."""
    _check_one_step(ctx, config, [(0, 40), (130, 9), (600, 4), (70, 1)])


def check_nan_queries(ctx: CaseContext, config: CacheConfig) -> None:
    """A query with NaN selects as many valid and distinct choices as any, and harms no other."""
    cache, chunks = make_step(ctx, config)
    for chunk in chunks:
        query = chunk.queries[0]
        query[:, ::3] = torch.nan
        query[:, 1::6, 0, 0] = torch.nan
    cache.run_and_check(chunks)


def check_isolation(ctx: CaseContext, config: CacheConfig) -> None:
    """NaN in every input of some sequences reaches no other sequence of the batch."""
    cache, chunks = make_step(ctx, config)
    for chunk in chunks[::2]:
        for x in (*chunk.sequence.queries, *chunk.sequence.written):
            x.fill_(torch.nan)
    cache.load([chunk.history() for chunk in chunks])
    cache.check(chunks[1::2], cache.run(chunks)[1::2])


def check_nan_in_unused_slots(ctx: CaseContext, config: CacheConfig) -> None:
    """NaN past a sequence's end, in spare blocks and in padding reaches no output."""
    cache, chunks = make_step(ctx, config, poisoned=True)
    cache.run_and_check(chunks)


def check_freed_blocks(ctx: CaseContext, config: CacheConfig) -> None:
    """Table entries that lie wholly before the window name a block of NaN, which is ignored."""
    window = config.spec().sliding_window or 0
    boundaries = (config.block_size, 3 * config.block_size, 512)
    starts = [window + boundary + offset for boundary, offset in product(boundaries, (-2, -1, 0))]
    for num_new in (1, 3, 70):
        lengths = [(start, num_new) for start in starts]
        cache, chunks = make_step(ctx, config, lengths, poisoned=True)
        cache.run_and_check(chunks)


def check_extreme_heads(ctx: CaseContext, config: CacheConfig) -> None:
    """An 8-bit cache keeps zeros and NaN, rounds tiny values, and survives huge ones."""
    lengths = [(0, num_entries * config.tokens_per_entry) for num_entries in (5, 3)]
    cache, (finite, with_nan) = make_step(ctx, config, lengths, poisoned=True)
    key, value = _first_and_last_written(config, finite)
    key[:, 1] = 0
    value[:, 2] = 0
    value[:, 0] *= 2**-8  # subnormal in float8
    value[:, 4] *= 500  # some of it beyond float8
    for query in finite.queries:  # if it is also a key, its score stays of ordinary size
        query[:, -1] *= 2**-8
    cache.run_and_check([finite])
    key, value = _first_and_last_written(config, with_nan)
    key.flatten(2)[:, 1, 3] = torch.nan
    value.flatten(2)[:, 2, -1] = torch.nan
    cache.run([with_nan])
    cache.expected.check("the cache after the steps")


def check_high_slots(ctx: CaseContext, config: CacheConfig) -> None:
    """A sequence lies beyond the slots that 16 bits can number."""
    sequence = config.make_sequence(ctx, 70)
    cache = CacheUnderTest(ctx, config, [sequence], num_skipped_blocks=2**16 // config.block_size)
    cache.load([Chunk(sequence, 0, 40)])
    cache.run_and_check([Chunk(sequence, 40, 70)])
    cache.expected.check("the sequence's blocks", cache.block_tables[sequence].tolist())


def check_saturation(ctx: CaseContext, config: CacheConfig) -> None:
    """A float16 cache holds its largest value in place of one that is too large."""
    cache, (chunk,) = make_step(ctx, config, [(0, 3 * config.tokens_per_entry)])
    key, value = _first_and_last_written(config, chunk)
    key[:, 1, ..., 0] = 1e5
    value[:, 2, ..., 1] = -1e5
    cache.run([chunk])
    cache.expected.check("the cache after a step")


def check_shared_prefix(ctx: CaseContext, config: CacheConfig) -> None:
    """Sequences whose block tables begin with the same blocks diverge after them."""
    prefix_length = 2 * config.block_size
    sequences = [config.make_sequence(ctx, prefix_length + suffix) for suffix in (1, 9, 30)]
    cache = CacheUnderTest(ctx, config, sequences)
    for other in sequences[1:]:
        cache.share_prefix(sequences[0], other, num_blocks=2)
    cache.load([Chunk(sequences[0], 0, prefix_length)])
    cache.run_and_check([Chunk(sequence, prefix_length, len(sequence)) for sequence in sequences])


class _Fork(NamedTuple):
    """A sequence that begins with the blocks of the one at index `parent`, which may be itself."""

    parent: int
    num_shared_blocks: int
    num_own_tokens: int


def check_shared_decodes(ctx: CaseContext, config: CacheConfig) -> None:
    """Decodes that share long prefixes are right; if declared invariant, each is as it is alone."""
    short = 256 // config.block_size + 1
    long = 512 // config.block_size + 1
    forks = [_Fork(0, long, 40), _Fork(1, short, 3), _Fork(2, short, 300)]
    forks += [_Fork(0, long, 1 + 13 * index % 70) for index in range(11)]
    forks += [_Fork(0, short, 1), _Fork(0, short, 290)]
    forks += [_Fork(1, short, 1), _Fork(1, short, 20), _Fork(1, 1, 5)]
    sequences = [
        config.make_sequence(ctx, fork.num_shared_blocks * config.block_size + fork.num_own_tokens)
        for fork in forks
    ]
    cache = CacheUnderTest(ctx, config, sequences, poisoned=True)
    for sequence, fork in zip(sequences, forks, strict=True):
        cache.share_prefix(sequences[fork.parent], sequence, fork.num_shared_blocks)

    chunks = [Chunk(sequence, len(sequence) - 1, len(sequence)) for sequence in sequences]
    chunks[0] = chunks[0]._replace(start=chunks[0].end - 4)  # one is not a decode
    chunks = [chunks[index] for index in ctx.rng.permutation(len(chunks))]
    cache.load([chunk.history() for chunk in chunks])
    cache.run_and_check(chunks)
    if ctx.kernels_declare("invariant"):
        for chunk, batched in zip(chunks, cache.run(chunks), strict=True):
            (alone,) = cache.run([chunk])
            ctx.expect_equal(f"{chunk.start}:{chunk.end} in a batch", batched, alone)


def check_steps(ctx: CaseContext, config: CacheConfig) -> None:
    """Each of several layers reads back what it wrote in earlier steps, in rows that move."""
    size = config.block_size
    # For each sequence, where its four chunks begin and end.
    splits = [(0, size - 1, size, size + 1, size + 2), (0, 1, 2, 40, 41), (0, 20, 21, 22, 70)]
    sequences = [config.make_sequence(ctx, bounds[-1]) for bounds in splits]
    cache = CacheUnderTest(ctx, config, sequences)
    cache.load()
    for step in range(4):
        chunks = [
            Chunk(sequence, bounds[step], bounds[step + 1])
            for sequence, bounds in zip(sequences, splits, strict=True)
        ]
        shift = step % len(chunks)
        cache.run_and_check(chunks[shift:] + chunks[:shift])


def check_writes(ctx: CaseContext, config: CacheConfig) -> None:
    """A step writes its own slots, rounded to nearest, and leaves every other as it was."""
    cache, chunks = make_step(ctx, config)
    cache.run(chunks)
    cache.expected.check("the cache after a step")


def check_export(ctx: CaseContext, config: CacheConfig) -> None:
    """Blocks are imported and exported in the order asked for, and an export is a copy."""
    cache, _ = make_step(ctx, config)
    for block_ids in ([5, 0, 3], [2], cache.block_ids):
        cache.kernel.export_blocks(block_ids).zero_()
        cache.expected.check(f"the export of {len(block_ids)} blocks", block_ids)
    cache.expected[[4, 1]] = cache.expected[[0, 6]]
    cache.expected.upload([4, 1])
    cache.expected.check("the cache after an import")


def check_copy(ctx: CaseContext, config: CacheConfig) -> None:
    """A copy reaches all of every layer in its targets, and nothing else."""
    cache, _ = make_step(ctx, config)
    cache.expected.copy(sources=[6, 1, 1], targets=[0, 7, 3])
    cache.expected.check("the cache after a copy")


def check_reallocation(ctx: CaseContext, config: CacheConfig) -> None:
    """A second `allocate` replaces the cache, and keeps all else that the kernel was given."""
    cache, chunks = make_step(ctx, config)
    cache.run(chunks)
    cache.kernel.allocate(len(cache.block_ids) + 5)
    cache.load()
    cache.run_and_check(chunks)


def check_bytes_per_block(ctx: CaseContext, config: CacheConfig) -> None:
    """The size from which core plans the cache has room for all that a block holds."""
    spec = config.spec()
    needed = math.prod(spec.block_shape) * spec.cache_dtype.itemsize
    declared = config.build(ctx).bytes_per_block
    expect(declared >= needed, f"a block of {needed} bytes is said to take {declared}")


def check_padding(ctx: CaseContext, config: CacheConfig) -> None:
    """In each bucket, padding tokens write nothing and padding sequences disturb nothing."""
    buckets = ctx.capabilities.token_buckets
    if not buckets:
        raise NotDeclared("the platform has no token buckets")
    for previous_bucket, bucket in pairwise((0, *buckets)):
        num_tokens = min(previous_bucket + 2, max(bucket - 1, 1))
        lengths = [(config.block_size, 1)]
        if num_tokens > 1:
            lengths.append((3, num_tokens - 1))
        for poisoned in (False, True):  # both, since NaN written over NaN would go unseen
            cache, chunks = make_step(ctx, config, lengths, poisoned)
            cache.runner.padded = True
            cache.run_and_check(chunks)
            cache.expected.check(f"the cache after a step padded to {bucket}")


def check_capture(ctx: CaseContext, config: CacheConfig) -> None:
    """Declared capturable: a replay follows the new plan, as lengths and sequences change."""
    size = config.block_size
    cache, chunks = make_step(ctx, config, [(2, 2), (size - 1, 2), (3 * size + 70, 2)])
    cache.runner.capture = ctx.require_capture()
    cache.runner.padded = True
    ctx.require_declared("capturable")
    for step in range(2):
        for sequence, start, _ in chunks:
            cache.run_and_check([Chunk(sequence, start + step, start + step + 1)])
    if ctx.capabilities.token_buckets[-1] >= 3:
        cache.run_and_check([Chunk(sequence, start, start + 1) for sequence, start, _ in chunks])
        cache.run_and_check([chunks[2], Chunk(chunks[0].sequence, 0, 1)])
    cache.expected.check("the cache after the replays")


def check_invariance(ctx: CaseContext, config: CacheConfig) -> None:
    """Declared invariant: the same bits whole, in chunks or decoded, alone or in a batch."""
    sequence = config.make_sequence(ctx, 600)
    other = config.make_sequence(ctx, 200)

    def run(bounds: Sequence[int], batched: bool) -> Tensor:
        cache = CacheUnderTest(ctx, config, [other, sequence])
        ctx.require_declared("invariant")
        cache.load()
        outputs = []
        for step, (start, end) in enumerate(pairwise(bounds)):
            chunks = [Chunk(sequence, start, end)]
            if batched:
                chunks.insert(0, Chunk(other, 9 * step, 9 * step + 9))
            outputs.append(cache.run(chunks)[-1])
        return torch.cat(outputs, dim=1)

    unchunked = run((0, 600), batched=False)
    bounds = (0, 1, 2, 19, 127, 128, 129, 300, 301, 304, 598, 599, 600)
    ctx.expect_equal("in chunks", run(bounds, batched=False), unchunked)
    ctx.expect_equal("in chunks and in a batch", run(bounds, batched=True), unchunked)
