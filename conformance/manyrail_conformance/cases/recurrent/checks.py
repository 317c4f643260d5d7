"""The checks of an op with a state cache. Each docstring describes its cases in reports."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor

from manyrail.sdk import NO_STATE
from manyrail_conformance.cases.recurrent.config import StateConfig
from manyrail_conformance.cases.recurrent.state_cache import Chunk, StatesUnderTest
from manyrail_conformance.harness.assertions import expect
from manyrail_conformance.harness.context import CaseContext


def _mixed_step(cache: StatesUnderTest) -> list[Chunk]:
    """Decodes, prefills and later chunks, in place and not."""
    return [
        cache.in_place(1),
        cache.prefill(19),
        cache.chunk(1, cache.new_state(), {0: cache.new_block()}),
        cache.in_place(9),
        cache.prefill(1),
        cache.chunk(3, cache.new_state(), {0: cache.new_block(), 2: cache.new_block()}),
    ]


def check_tiny(ctx: CaseContext, config: StateConfig) -> None:
    """A decode in place, and a prefill with a snapshot, in a cache of NaN."""
    cache = StatesUnderTest(ctx, config, range(6), poisoned=True)
    decode = cache.in_place(1)
    cache.run([decode, cache.chunk(5, NO_STATE, {1: cache.new_block(), 4: cache.new_block()})])


def check_mixed(ctx: CaseContext, config: StateConfig) -> None:
    """Prefills, later chunks and decodes share one step, over scattered blocks."""
    cache = StatesUnderTest(ctx, config)
    cache.run(_mixed_step(cache))


def check_sizes(ctx: CaseContext, config: StateConfig) -> None:
    """The sizes of a real model."""
    cache = StatesUnderTest(ctx, config, range(6))
    moved = cache.chunk(1, cache.new_state(), {0: cache.new_block()})
    cache.run([moved, cache.prefill(17)])


def check_decodes(ctx: CaseContext, config: StateConfig) -> None:
    """A step of nothing but decodes, from one sequence to many."""
    for num_sequences in (1, 2, 70):
        cache = StatesUnderTest(ctx, config, range(num_sequences + 4))
        cache.run([cache.in_place(1) for _ in range(num_sequences)])


def check_lengths(ctx: CaseContext, config: StateConfig, boundary: int) -> None:
    """Chunks that end just before, at and just after the edge of a tile."""
    cache = StatesUnderTest(ctx, config)
    cache.run([cache.in_place(boundary - 1), cache.prefill(boundary), cache.in_place(boundary + 1)])


def check_long(ctx: CaseContext, config: StateConfig) -> None:
    """Errors do not build up over a long prefill, and the state stays float32 throughout."""
    cache = StatesUnderTest(ctx, config)
    cache.run([cache.prefill(2100)])


def check_nan_in_unused_blocks(ctx: CaseContext, config: StateConfig) -> None:
    """A sequence with no source starts from zeros, though its target and spare blocks hold NaN."""
    cache = StatesUnderTest(ctx, config, poisoned=True)
    cache.run([cache.prefill(num_tokens) for num_tokens in (1, 2, 12)])
    cache.run(_mixed_step(cache))


def check_shared_source(ctx: CaseContext, config: StateConfig) -> None:
    """Several sequences go on from one state, which stays as it was."""
    cache = StatesUnderTest(ctx, config)
    source = cache.new_state()
    cache.run([cache.chunk(length, source, {-1: cache.new_block()}) for length in (1, 7, 1, 2)])


def check_targets(ctx: CaseContext, config: StateConfig) -> None:
    """Any token's state can be stored: each of a draft, or some in the middle of a prefill."""
    cache = StatesUnderTest(ctx, config)
    source = cache.new_state()
    draft = cache.chunk(4, source, {index: cache.new_block() for index in range(3)} | {3: source})
    snapshots = {index: cache.new_block() for index in (0, 1, 15, 16, 36, 63, 64, 69)}
    only_in_the_middle = cache.chunk(9, cache.new_state(), {4: cache.new_block()})
    cache.run([draft, cache.chunk(70, NO_STATE, snapshots), only_in_the_middle])
    # As when all but the first token of the draft are rejected.
    cache.run([cache.in_place(2, draft.targets[0]), cache.in_place(1, snapshots[36])])


def check_no_targets(ctx: CaseContext, config: StateConfig) -> None:
    """A step without targets changes no block, and so can be repeated."""
    cache = StatesUnderTest(ctx, config)
    chunks = [chunk._replace(targets={}) for chunk in _mixed_step(cache)]
    for _ in range(2):
        cache.run(chunks)


def check_steps(ctx: CaseContext, config: StateConfig) -> None:
    """Each layer goes on from what it stored, in rows that move and chunks as short as one."""
    cache = StatesUnderTest(ctx, config, poisoned=True)
    prefills = [cache.prefill(num_tokens) for num_tokens in (1, 2, 3)]
    cache.run(prefills)
    blocks = [chunk.last_target for chunk in prefills]
    for lengths in ((1, 2, 3), (2, 1, 1), (1, 8, 4), (3, 1, 2)):
        blocks = [*blocks[1:], blocks[0]]
        cache.run([cache.in_place(*pair) for pair in zip(lengths, blocks, strict=True)])


def check_extremes(ctx: CaseContext, config: StateConfig) -> None:
    """Gates beyond the range of `exp` do not overflow, and nor do queries and keys of any norm."""
    cache = StatesUnderTest(ctx, config)
    chunks = _mixed_step(cache)
    for chunk in chunks:
        config.make_extreme(ctx, *config.split(chunk.inputs))
    cache.run(chunks)


def check_isolation(ctx: CaseContext, config: StateConfig) -> None:
    """NaN in the inputs of some sequences reaches no other sequence of the batch."""
    for first in range(2):
        cache = StatesUnderTest(ctx, config)
        chunks = _mixed_step(cache)
        for chunk in chunks[first::2]:
            config.make_nan(chunk.inputs)
        cache.run(chunks)


def check_padding(ctx: CaseContext, config: StateConfig) -> None:
    """Padding tokens store nothing, and sequences without tokens disturb nothing."""
    for poisoned in (False, True):  # both, since NaN written over NaN would go unseen
        cache = StatesUnderTest(ctx, config, range(6), poisoned)
        cache.padded_tokens = ctx.valid_num_tokens(7)
        chunks = [cache.in_place(1), cache.prefill(2)]
        cache.run(chunks[: max(cache.padded_tokens // 2, 1)])


def check_high_blocks(ctx: CaseContext, config: StateConfig, first_block: int) -> None:
    """States lie at block ids that 16 bits cannot hold."""
    cache = StatesUnderTest(ctx, config, [*range(4), *range(first_block, first_block + 4)])
    source, target, in_place = range(first_block, first_block + 3)
    cache.write({block: cache.random_state() for block in (source, in_place)})
    cache.run([cache.chunk(2, source, {1: target}), cache.in_place(1, in_place)])
    cache.kernel.copy_blocks([target], [source])
    cache.expected[source] = cache.expected[target]
    cache.check_contents("after a copy")


def check_high_offsets(ctx: CaseContext, config: StateConfig, offset: int) -> None:
    """States lie so far into the cache that 32 bits cannot count its bytes, or its elements."""
    check_high_blocks(ctx, config, first_block=offset // config.build(ctx).bytes_per_block + 1)


def check_export(ctx: CaseContext, config: StateConfig) -> None:
    """Blocks are imported and exported in the order asked for, and an export is a copy."""
    cache = StatesUnderTest(ctx, config, range(8))
    for block_ids in ([5, 0, 3], [2], list(range(8))):
        cache.kernel.export_blocks(block_ids).zero_()
        cache.check_contents(f"in an export of {len(block_ids)}", block_ids)
    cache.write({4: cache.expected[0], 1: cache.expected[6]})
    cache.check_contents("after an import")


def check_copy(ctx: CaseContext, config: StateConfig) -> None:
    """A copy reaches all of every layer in its targets, and nothing else."""
    cache = StatesUnderTest(ctx, config, range(8))
    sources = {0: 6, 7: 1, 3: 1}
    cache.kernel.copy_blocks(list(sources.values()), list(sources))
    cache.expected |= {target: cache.expected[source] for target, source in sources.items()}
    cache.check_contents("after a copy")


def check_reallocation(ctx: CaseContext, config: StateConfig) -> None:
    """A second `allocate` replaces the cache, and keeps the weights."""
    cache = StatesUnderTest(ctx, config)
    chunks = [cache.in_place(1), cache.prefill(3)]
    cache.run(chunks)
    cache.allocate(len(cache.expected) + 5)
    cache.run(chunks)


def check_bytes_per_block(ctx: CaseContext, config: StateConfig) -> None:
    """The size from which core plans the cache has room for a float32 state in each layer."""
    needed = math.prod(config.spec.block_shape) * torch.float32.itemsize
    declared = config.build(ctx).bytes_per_block
    expect(declared >= needed, f"a block of {needed} bytes is said to take {declared}")


def check_capture(ctx: CaseContext, config: StateConfig) -> None:
    """Declared capturable: a replay follows the new plan, with its lengths, sources and targets."""
    cache = StatesUnderTest(ctx, config)
    cache.capture = ctx.require_capture()
    ctx.require_declared("capturable")
    cache.padded_tokens = ctx.bucket_for(min(4, ctx.capabilities.token_buckets[-1]))
    first, second = cache.new_state(), cache.new_state()
    steps = [
        [cache.in_place(1, first)],
        [cache.in_place(1, second)],
        [cache.prefill(1), cache.in_place(1, first), cache.in_place(1, second)],
        [cache.chunk(3, second, {0: cache.new_block(), 2: second}), cache.in_place(1, first)],
        [cache.chunk(1, first, {})],
    ]
    for chunks in steps:
        if sum(len(chunk.inputs) for chunk in chunks) <= cache.padded_tokens:
            cache.run(chunks)


def check_invariance(ctx: CaseContext, config: StateConfig) -> None:
    """Declared invariant: the same bits whole, in chunks or decoded, alone or in a batch."""
    cache = StatesUnderTest(ctx, config)
    ctx.require_declared("invariant")
    block, neighbour, snapshot = cache.new_block(), cache.new_state(), cache.new_block()
    sequence = cache.chunk(200, NO_STATE, {})

    def run(bounds: Sequence[int], source: int = NO_STATE, batched: bool = False) -> list[Tensor]:
        outputs = []
        for step, (start, end) in enumerate(pairwise(bounds)):
            others = [cache.in_place(1 + step % 2 * 8, neighbour)] if batched else []
            outputs.append(cache.run([*others, sequence.part(start, end, source, block)])[-1])
            source = block
        return [torch.cat(outputs), cache.expected[block]]

    def expect_same(label: str, output: Tensor, state: Tensor) -> None:
        ctx.expect_equal(f"the output {label}", output, whole_output[-len(output) :])
        ctx.expect_equal(f"the last state {label}", state, whole_state)

    whole_output, whole_state = run((0, 200))
    bounds = (0, 1, 2, 19, 63, 64, 65, 130, 131, 134, 198, 199, 200)
    expect_same("in chunks", *run(bounds))
    expect_same("in chunks and in a batch", *run(bounds, batched=True))
    with _torch_threads(1 if torch.get_num_threads() > 1 else 2):
        expect_same("on another number of torch's threads", *run((0, 200)))
    sequence = sequence._replace(targets={76: snapshot})
    expect_same("with a snapshot", *run((0, 200)))
    expect_same("from a snapshot", *run((77, 200), source=snapshot))


@contextmanager
def _torch_threads(num_threads: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
